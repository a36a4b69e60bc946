"""Finds a layer that lets the examples of a batch see each other, before any training is spent on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.func import functional_call

from ..models.answer_head import VQAForAnswering
from ..models.modeling_vqa import OPENVQA_WORDS, VQAModel
from ..support.errors import InputError

EXAMPLES = 3
WATCHED = 1  # the middle example, since a recurrent or causal layer reads in one direction only
WORDS = OPENVQA_WORDS  # which suits the models that pad to it, too
REGIONS = 10
TOLERANCE = 1e-4  # as a share of the largest output


def check_examples_are_independent(model: VQAForAnswering) -> None:
    """Refuse a model whose output for one example changes with the other examples of its batch."""
    trunk = model.model
    generator = torch.Generator().manual_seed(0)
    first = _random_batch(trunk, generator)
    second = _random_batch(trunk, generator)
    for name, values in first.items():
        second[name][WATCHED] = values[WATCHED]
    with _under_test(trunk):
        # A branch that starts at zero would hide what it does once it is trained.
        weights = {
            name: 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
            for name, weight in trunk.named_parameters()
            if not weight.any()
        }
        outputs = [functional_call(trunk, weights, kwargs=batch | {"return_dict": True}) for batch in (first, second)]
    before, after = (output.pooler_output[WATCHED].float() for output in outputs)
    if (before - after).abs().max() > TOLERANCE * before.abs().max():
        raise InputError(
            f"{type(trunk).__name__} lets the examples of a batch see each other, so its answers and scores would "
            "depend on the batch. Its states are packed as (rows, width), with the rows of all examples together. "
            "Give a layer that works across rows, such as `nn.MultiheadAttention` with `batch_first=True`, the padded "
            "`rows.pad(states)` and `rows.mask`, and `rows.pack` its result. `rows` is `inputs.words` or "
            "`inputs.regions`."
        )


def _random_batch(trunk: VQAModel, generator: torch.Generator) -> dict[str, Tensor]:
    config = trunk.config
    corners = torch.rand(EXAMPLES, REGIONS, 2, generator=generator) / 2
    batch = {
        "input_ids": torch.randint(config.vocab_size or WORDS, (EXAMPLES, WORDS), generator=generator),
        "text_feats": torch.randn(EXAMPLES, WORDS, config.word_dim, generator=generator),
        "attention_mask": torch.ones(EXAMPLES, WORDS, dtype=torch.long),
        "visual_feats": torch.randn(EXAMPLES, REGIONS, config.visual_feat_dim, generator=generator),
        "visual_pos": torch.cat([corners, corners + 0.5], -1),
    }
    return {name: values.to(trunk.device) for name, values in batch.items()}


@contextmanager
def _under_test(trunk: VQAModel) -> Iterator[None]:
    """With no dropout, and without any pretrained image blocks, whose input the config does not describe."""
    modes = {module: module.training for module in trunk.modules()}
    image_blocks = trunk.image_blocks
    gpus = [trunk.device] if trunk.device.type == "cuda" else []
    trunk.image_blocks = None
    trunk.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        trunk.image_blocks = image_blocks
        for module, was_training in modes.items():
            module.training = was_training
