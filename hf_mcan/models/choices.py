"""Answers that a model was not trained with, and questions that offer their own choices."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .labels import label_key
from .layers import unit_length
from .refusals import ModelInputError

NOT_OFFERED = -3e4  # a logit; it fits in fp16
SHARPNESS = 20  # of the likeness between answers, as a multiple of their cosine
MOST_CHOICES, MOST_TOKENS, BATCH_SIZE = 1000, 32, 256

Vectors = Callable[[Sequence[str]], Tensor | None]
Choices = Sequence[Sequence[str] | None]  # each question's, or None for an open one


def add_answers(
    model: Any, processor: Any, names: Sequence[str], vectors_of: Vectors, by_likeness: bool = False
) -> None:
    """Add answers in place. `by_likeness`, each starts from the known ones that read like it, not as a rare one."""
    vectors = vectors_of(names) if model.answer_text is not None else None
    likeness = _likeness(model, processor, names, vectors) if by_likeness else None
    model.add_answers(names, vectors, processor.answer_tokens(names), likeness)
    if model.grounded_prior is not None:
        model.grounded_prior.add_answers(processor.grounder.answer_table(names))


@torch.no_grad()
def _likeness(model: Any, processor: Any, names: Sequence[str], vectors: Tensor | None) -> Tensor:
    """(names, known answers), with rows that sum to 1."""
    if vectors is not None:
        known = model.answer_text.vectors.float()
        new = model.answer_text.centred(vectors.to(known))
    else:
        known, new = (_as_words(model, processor, texts) for texts in (_names(model), names))
        known, new = unit_length(known - known.mean(0)), unit_length(new - known.mean(0))
    return (SHARPNESS * new @ known.T).softmax(1)


def _as_words(model: Any, processor: Any, texts: Sequence[str]) -> Tensor:
    """The mean of each text's word vectors, as the model reads a question."""
    means = []
    for start in range(0, len(texts), BATCH_SIZE):
        tokens = processor.tokenize([text[:200] for text in texts[start : start + BATCH_SIZE]], MOST_TOKENS)
        ids, mask = (torch.as_tensor(tokens[name], device=model.device) for name in ("input_ids", "attention_mask"))
        states = model.model.words(ids, mask) if model.config.text_encoder_config else model.model.words(ids)
        means.append((states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))
    return torch.cat(means)


def _names(model: Any) -> list[str]:
    return [model.config.id2label[index] for index in range(model.config.num_labels)]


def offering(model: Any, processor: Any, choices: Choices, vectors_of: Vectors | None = None) -> Any:
    """The model or, if it lacks some of these choices, a copy that has them and shares all but its last layers."""
    known = set(map(label_key, _names(model))) if any(choices) else set()
    new = {label_key(one): one for own in choices for one in own or () if label_key(one) not in known}
    if not new:
        return model
    grown = copy.copy(model)
    grown.config, grown._modules = copy.deepcopy((model.config, model._modules), {id(model.model): model.model})
    for wrapper in ("forward", "_original_forward"):  # Accelerate's are bound to the original
        vars(grown).pop(wrapper, None)
    with torch.inference_mode(False):
        add_answers(grown, processor, sorted(new), vectors_of or processor.answer_vectors, by_likeness=True)
    return grown


class ChoiceMasks:
    """Makes the `choice_mask` of a model that has all the choices. An open question gets the first `open_answers`."""

    def __init__(self, config: Any, open_answers: int | None = None) -> None:
        self.answers, self.open_answers = config.num_labels, open_answers
        self.indices = {label_key(config.id2label[index]): index for index in reversed(range(self.answers))}

    def __call__(self, choices: Choices) -> Tensor:
        mask = torch.zeros(len(choices), self.answers, dtype=torch.bool)
        for row, own in zip(mask, choices, strict=True):
            if unknown := [one for one in own or () if label_key(one) not in self.indices]:
                raise ModelInputError(f"The choice {unknown[0][:80]!r} is not among the config's answers.")
            row[[self.indices[label_key(one)] for one in own] if own else slice(self.open_answers)] = True
        return mask


def as_offered(ranked: list[dict[str, Any]], choices: Sequence[str] | None) -> list[dict[str, Any]]:
    """The answers, spelt as the choices are."""
    spellings = {label_key(one): one for one in choices or ()}
    return [one | {"answer": spellings.get(label_key(one["answer"]), one["answer"])} for one in ranked]


def checked(choices: Any) -> list[str] | None:
    if choices is None:
        return None
    choices = [one.strip() for one in choices.split(",")] if isinstance(choices, str) else list(choices)
    if not 0 < len(choices) <= MOST_CHOICES or not all(isinstance(one, str) and one.strip() for one in choices):
        raise ModelInputError(f"Choices are a list of 1 to {MOST_CHOICES:,} texts, none of them empty.")
    return choices


def choosing(model: Any, processor: Any, choices: Choices) -> tuple[Any, dict[str, Tensor]]:
    """The model to answer one batch with, and its further inputs."""
    if not any(choices):
        return model, {}
    grown = offering(model, processor, choices)
    return grown, {"choice_mask": ChoiceMasks(grown.config, model.config.num_labels)(choices).to(model.device)}
