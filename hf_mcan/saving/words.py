"""A word list in order of first use spells out the first questions, so one that is handed on is sorted."""

import copy

import torch
from torch import Tensor

from ..models.answer_head import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..processing.tokenizer import has_authors_rule, sort_tokenizer

WORD_TABLE = "words.weight"
TOKEN_TABLE = "mentions.tokens"


def with_sorted_words(
    model: VQAForAnswering, processor: MCANProcessor, is_trained: bool
) -> tuple[dict[str, Tensor], MCANProcessor]:
    """Weights and a processor that give the same answers. A converted model keeps its order until it `is_trained`."""
    weights = model.state_dict()
    old = processor.tokenizer
    is_learnt = model.config.learns_words and len(old) <= model.config.vocab_size
    if not is_learnt or (new := sort_tokenizer(old)) is None or (has_authors_rule(old) and not is_trained):
        return weights, processor
    old_ids = torch.arange(model.config.vocab_size)
    old_ids[: len(new)] = torch.tensor(old.convert_tokens_to_ids(new.convert_ids_to_tokens(list(range(len(new))))))
    for name, value in weights.items():
        if name.endswith(WORD_TABLE):
            weights[name] = value[old_ids]
        elif name.endswith(TOKEN_TABLE):
            weights[name] = old_ids.argsort().to(value.device)[value].where(value >= 0, value)
    processor = copy.copy(processor)
    processor.tokenizer = new
    return weights, processor


def sort_words(model: VQAForAnswering, processor: MCANProcessor, is_trained: bool = True) -> MCANProcessor:
    """In the model itself. Returns the processor that goes with it."""
    weights, processor = with_sorted_words(model, processor, is_trained)
    model.load_state_dict(weights)
    return processor
