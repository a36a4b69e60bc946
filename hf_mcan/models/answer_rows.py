"""Rows of the last layer for answers that a model does not list. They come from the answers' text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .labels import plain_text
from .layers import unit_length
from .mentions import token_table

SHARPNESS = 20  # of the likeness between answers, as a multiple of their cosine
BATCH_SIZE = 256
MOST_CHARACTERS = 200
MOST_TOKENS = 32

VectorsOf = Callable[[Sequence[str]], Tensor | None]  # from answers to their text vectors, if there are any


@dataclass
class AnswerRows:
    names: list[str]
    weight: Tensor  # (answers, fused width)
    bias: Tensor  # (answers,)
    vectors: Tensor | None = None  # these two are for `AnswerText`
    tokens: Tensor | None = None

    def logits(self, fused: Tensor) -> Tensor:
        return F.linear(fused, self.weight.to(fused), self.bias.to(fused))


class TextRows(nn.Module):
    """For a model that was pretrained so that an answer's text vector serves as its row. It holds their scale."""

    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.empty(()))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.scale)

    def rescale(self, scale: float) -> None:
        self.scale *= scale


@torch.no_grad()
@torch.inference_mode(False)
def rows_for(
    model: Any, processor: Any, names: Sequence[str], vectors_of: VectorsOf | None = None, for_training: bool = False
) -> AnswerRows:
    """A model with `text_rows` takes each answer's text vector. Any other averages the rows of like answers, or,
    `for_training`, starts a new answer as a rare one.
    """
    names = list(names)
    vectors_of = vectors_of or processor.answer_vectors
    weight, bias = model.classifier.weight.detach(), model.classifier.bias.detach()
    if model.text_rows is not None:
        return _text_rows(model, names, vectors_of(names))

    vectors = tokens = None
    if model.answer_text is not None:
        vectors = model.answer_text.placed(vectors_of(names), len(names))
        tokens = token_table(processor.answer_tokens(names)).to(weight.device)
    if for_training:
        rare = weight.mean(0).expand(len(names), -1), bias.min().expand(len(names))
        return AnswerRows(names, *rare, vectors, tokens)
    shares = _likeness(model, processor, names, vectors).to(weight)
    return AnswerRows(names, shares @ weight, shares @ bias, vectors, tokens)


def _text_rows(model: Any, names: list[str], vectors: Any) -> AnswerRows:
    weight = model.text_rows.scale * vectors.to(model.classifier.weight)
    bias = weight.new_zeros(len(names))
    listed = {plain_text(name): row for row, name in reversed(list(enumerate(model.config.answers)))}
    for row, name in enumerate(names):
        if (twin := listed.get(plain_text(name))) is not None:  # "a truck" starts with all that "truck" has learnt
            weight[row] = model.classifier.weight[twin]
            bias[row] = model.classifier.bias[twin]
    return AnswerRows(names, weight, bias)


def _likeness(model: Any, processor: Any, names: Sequence[str], vectors: Tensor | None) -> Tensor:
    """(names, known answers), with rows that sum to 1."""
    if vectors is not None and vectors.any():
        known, new = model.answer_text.vectors.float(), vectors.float()
    else:
        known = _as_words(model, processor, model.config.answers)
        new = _as_words(model, processor, names) - known.mean(0)
        known = known - known.mean(0)
    return (SHARPNESS * unit_length(new) @ unit_length(known).T).softmax(1)


def _as_words(model: Any, processor: Any, texts: Sequence[str]) -> Tensor:
    """The mean of each text's word vectors, as the model reads a question."""
    if model.model.words is None:
        return processor.answer_vectors(texts).to(model.device)
    means = []
    for start in range(0, len(texts), BATCH_SIZE):
        batch = [text[:MOST_CHARACTERS] for text in texts[start : start + BATCH_SIZE]]
        tokens = processor.tokenize(batch, max_length=MOST_TOKENS)
        ids, mask = (torch.as_tensor(tokens[name], device=model.device) for name in ("input_ids", "attention_mask"))
        states = model.model.words(ids, mask) if model.config.text_encoder_config else model.model.words(ids)
        means.append((states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))
    return torch.cat(means)
