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
LONGEST_CHOICE = 10_000

Vectors = Callable[[Sequence[str]], Tensor | None]
Choices = Sequence[Sequence[str] | None]  # each question's, or None for an open one


def add_answers(
    model: Any, processor: Any, wanted: Sequence[str], vectors_of: Vectors, by_likeness: bool = False
) -> None:
    """In place. `by_likeness`, a new answer starts from the known ones that read like it, and not as a rare one.

    Otherwise they are to be trained, so the network gets a say in any that were left to the grounder.
    """
    places = {label_key(one): index for index, one in enumerate(model.config.answers)}
    if names := list({label_key(one): one for one in wanted if label_key(one) not in places}.values()):
        _grow(model, processor, names, vectors_of, by_likeness)
    if model.mix is not None and not by_likeness:
        places |= {label_key(one): index for index, one in enumerate(names, model.config.num_labels - len(names))}
        weights = model.mix.network_weights
        weights[[places[label_key(one)] for one in wanted]] = weights.max()


def _grow(model: Any, processor: Any, names: list[str], vectors_of: Vectors, by_likeness: bool) -> None:
    is_scored = not by_likeness or model.mix is None or bool(model.mix.new_weight)  # or it is left to the grounder
    vectors = vectors_of(names) if model.answer_text is not None and is_scored else None
    likeness = _likeness(model, processor, names, vectors) if by_likeness and is_scored else None
    model.grow_head(names, vectors, processor.answer_tokens(names), likeness)
    processor.answers = model.config.answers


@torch.no_grad()
def _likeness(model: Any, processor: Any, names: Sequence[str], vectors: Tensor | None) -> Tensor:
    """(names, known answers), with rows that sum to 1."""
    if vectors is not None:
        known = model.answer_text.vectors.float()
        new = model.answer_text.centred(vectors.to(known))
    else:
        known, new = (_as_words(model, processor, texts) for texts in (model.config.answers, names))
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


def with_own_head(model: Any) -> Any:
    """A copy that shares all but its last layers."""
    copied = copy.copy(model)
    with torch.inference_mode(False):
        shared = {id(one): one for one in (model.model, model.probe)}
        copied.config, copied._modules = copy.deepcopy((model.config, model._modules), shared)
    for wrapper in ("forward", "_original_forward"):  # Accelerate's are bound to the original
        vars(copied).pop(wrapper, None)
    return copied


def offering(model: Any, processor: Any, choices: Choices, vectors_of: Vectors | None = None) -> tuple[Any, Any]:
    """The model and its processor or, if they lack some of these choices, copies that have them."""
    known = set(map(label_key, model.config.answers)) if any(choices) else set()
    if new := {label_key(one): one for own in choices for one in own or () if label_key(one) not in known}:
        model, processor = with_own_head(model), copy.copy(processor)
        with torch.inference_mode(False):
            add_answers(model, processor, sorted(new), vectors_of or processor.answer_vectors, by_likeness=True)
    return model, processor


class ChoiceMasks:
    """Makes the `choice_mask` of a model that has all the choices.

    An open question gets the first `open_answers`, less those that are `barred`.
    """

    def __init__(self, answers: Sequence[str], open_answers: int | None = None, barred: Sequence[int] = ()) -> None:
        self.indices = {label_key(answers[index]): index for index in reversed(range(len(answers)))}
        self.open = torch.arange(len(answers)) < (open_answers or len(answers))
        self.open[list(barred)] = False

    def __call__(self, choices: Choices) -> Tensor:
        mask = self.open & torch.tensor([not own for own in choices])[:, None]
        for row, own in zip(mask, choices, strict=True):
            if unknown := [one for one in own or () if label_key(one) not in self.indices]:
                raise ModelInputError(f"The choice {unknown[0][:80]!r} is not among the config's answers.")
            row[[self.indices[label_key(one)] for one in own or ()]] = True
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
    if any(len(one) > LONGEST_CHOICE for one in choices):
        raise ModelInputError(f"A choice is over the limit of {LONGEST_CHOICE:,} characters.")
    return choices


def batch_for(model: Any, processor: Any, regions: Any, questions: Sequence[str], choices: Choices) -> tuple[Any, Any]:
    """The model to answer these questions with, and its inputs."""
    grown, processor = offering(model, processor, choices)
    mask = ChoiceMasks(grown.config.answers, model.config.num_labels)(choices) if any(choices) else None
    return grown, processor(regions=regions, text=questions, share_images=len(questions) > 1, choice_mask=mask)
