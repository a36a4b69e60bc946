"""A model whose examples see each other is refused before it is trained."""

import pytest
import torch
from helpers import QUICK, VARIANTS, feature_task, tiny_model
from torch import nn

import hf_mcan


class AcrossRows(nn.Module):
    """Attends over all the packed rows. Its gate hides that until it is trained."""

    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, states):
        return self.gate * self.attention(states, states, states)[0]


class MixingLayer(hf_mcan.MCANLayer):
    def __init__(self, config, self_attention, guided):
        super().__init__(config, self_attention, guided)
        self.mlp = AcrossRows(config.hidden_size)


def test_a_layer_that_mixes_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_mcan.MCANModel, "layer_class", MixingLayer)
    with pytest.raises(hf_mcan.InputError, match=r"see each other.*rows\.pad"):
        hf_mcan.train(**feature_task(tmp_path) | QUICK, output=tmp_path / "model")


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_passes_and_is_left_as_it_was(name):
    from hf_mcan.building.independence import check_examples_are_independent

    model = tiny_model(name).train()
    modes = [module.training for module in model.modules()]
    random_state = torch.get_rng_state()
    check_examples_are_independent(model)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
