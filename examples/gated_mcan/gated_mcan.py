"""MCAN with a gate on each feed-forward step. Once it is installed, every command knows it:

pip install examples/gated_mcan
hf-mcan compare train.csv --eval test.csv --from my-model --model mcan --model gated-mcan --output comparison
"""

from dataclasses import replace

from huggingface_hub.dataclasses import strict

import hf_mcan
from hf_mcan.models.layers import MLP, ZeroLinear


@strict
class GatedMCANConfig(hf_mcan.MCANConfig):
    model_type = "gated_mcan"


class GatedMLP(MLP):
    """The gate starts at 1, so that a trained MCAN's weights give its logits."""

    def __init__(self, width, hidden, dropout):
        super().__init__(width, hidden, width, dropout)
        self.gate = ZeroLinear(width, width, bias=False)

    def forward(self, states):
        return 2 * self.gate(states).sigmoid() * super().forward(states)


class GatedLayer(hf_mcan.MCANLayer):
    def __init__(self, config, self_attention, guided):
        super().__init__(config, self_attention, guided)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.dropout)


class GatedMCANModel(hf_mcan.MCANModel):
    config_class = GatedMCANConfig
    layer_class = GatedLayer


class GatedMCANForVisualQuestionAnswering(hf_mcan.VQAForAnswering):
    config_class = GatedMCANConfig
    base_class = GatedMCANModel


hf_mcan.register_family(
    "gated-mcan", replace(hf_mcan.FAMILIES["mcan"], model_class=GatedMCANForVisualQuestionAnswering)
)
