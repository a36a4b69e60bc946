"""Questions that offer their own choices, and the ranking of answers."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .answer_rows import AnswerRows, VectorsOf, rows_for
from .labels import label_key, plain_text
from .refusals import ModelInputError

NOT_OFFERED = -3e4  # a logit; it fits in fp16
MOST_CHOICES = 1000
LONGEST_CHOICE = 10_000

Choices = Sequence[Sequence[str] | None]  # each question's, or None for an open one


class Ranked(NamedTuple):
    answer: str
    score: float  # a question's choices share 1
    confidence: float  # the score against every answer that the model knows, which is low if no choice fits

    def as_dict(self) -> dict[str, Any]:
        return {"score": self.score, "answer": self.answer}


def above(ranked: Sequence[Ranked], threshold: float | None) -> list[dict[str, Any]]:
    return [one.as_dict() for one in ranked if not one.confidence < (threshold or 0)]


def best_answers(logits: Tensor, scores: Tensor, names: Sequence[str], top_k: int) -> list[list[Ranked]]:
    """Of open questions."""
    best = logits.topk(min(top_k, logits.shape[1]))  # on logits, because saturated scores tie
    columns = (best.indices, scores.gather(1, best.indices), best.values > NOT_OFFERED / 2)
    return [
        [Ranked(names[index], score, score) for index, score, is_allowed in zip(*row, strict=True) if is_allowed]
        for row in zip(*(column.tolist() for column in columns), strict=True)
    ]


class ChoiceMasks:
    """Finds choices in a list of answers. "A truck" is found as "truck", unless it is listed itself."""

    def __init__(self, answers: Sequence[str]) -> None:
        self.count = len(answers)
        first_wins = list(enumerate(answers))[::-1]
        self.exact = {label_key(name): index for index, name in first_wins}
        self.plain = {plain_text(name): index for index, name in first_wins}

    def find(self, choice: str) -> int | None:
        return self.exact.get(label_key(choice), self.plain.get(plain_text(choice)))

    def indices(self, choices: Sequence[str]) -> list[int]:
        found = [self.find(choice) for choice in choices]
        if None in found:
            raise ModelInputError(f"The choice {choices[found.index(None)][:80]!r} is not among the config's answers.")
        return [index for index in found if index is not None]

    def __call__(self, choices: Choices) -> Tensor:
        """(questions, answers): each question's choices or, for an open one, every answer."""
        mask = torch.tensor([not own for own in choices])[:, None].repeat(1, self.count)
        for row, own in zip(mask, choices, strict=True):
            row[self.indices(own or ())] = True
        return mask


class Offer:
    """A model's answers and, after them, those of some questions' choices that it does not list.

    Such a choice is an extra row for one call of the model, which does not change.

    Args:
        barred: The indices of answers that may not be given to an open question.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        choices: Choices,
        vectors_of: VectorsOf | None = None,
        barred: Sequence[int] = (),
    ) -> None:
        self.model = model
        self.processor = processor
        self.names = model.config.answers
        self.barred = list(barred)
        self.extra: AnswerRows | None = None
        self.masks = ChoiceMasks(self.names if any(choices) else ())
        texts = dict.fromkeys(choice for own in choices for choice in own or ())
        if unlisted := sorted({label_key(text) for text in texts if self.masks.find(text) is None}):
            processor.check_readable(unlisted)
            self.extra = rows_for(model, processor, unlisted, vectors_of)
            self.names = self.names + unlisted
            self.masks = ChoiceMasks(self.names)
            self.processor = copy.copy(processor)  # a stored ensemble's grounder scores its processor's answers
            self.processor.answers = self.names
            for own in dict.fromkeys(tuple(own) for own in choices if own):
                self._check_distinct(self.extra, own)

    def _check_distinct(self, extra: AnswerRows, choices: Sequence[str]) -> None:
        rows = [index - self.model.config.num_labels for index in dict.fromkeys(self.masks.indices(choices))]
        if len(rows) < 2 or min(rows) < 0 or self.model.config.has_grounder:
            return
        parts = [part[rows] for part in (extra.weight, extra.vectors) if part is not None]
        if len(set(map(plain_text, choices))) > 1 and all(torch.allclose(part, part[:1]) for part in parts):
            raise ModelInputError(
                f"The model cannot tell the choices {choices[0][:80]!r} and {choices[1][:80]!r} apart by their text. "
                "Word them in another way, or train it on examples of them."
            )

    def inputs(self, choices: Choices) -> dict[str, Any]:
        """The keywords of `forward`. A question's choices compete with every answer that the model lists."""
        if self.extra is None and not self.barred:
            return {}
        allowed = (torch.arange(len(self.names)) < self.model.config.num_labels).repeat(len(choices), 1)
        allowed[:, self.barred] = False
        for row, own in zip(allowed, choices, strict=True):
            row[self.masks.indices(own or ())] = True
        return {"choice_mask": allowed} | ({} if self.extra is None else {"extra_answers": self.extra})

    def batch(self, regions: Sequence[Any], questions: Sequence[str], choices: Choices) -> dict[str, Any]:
        """All that `forward` takes for these questions, on the model's device."""
        offered = self.masks(choices) if any(choices) else None
        inputs = self.processor(regions=regions, text=questions, share_images=len(questions) > 1, choice_mask=offered)
        inputs.pop("choice_mask", None)
        return dict(inputs.to(self.model.device)) | self.inputs(choices)

    def rank(self, logits: Tensor, choices: Choices, top_k: int | None = None) -> list[list[Ranked]]:
        """For each question, its best answers or choices. Choices keep their spelling."""
        logits = logits.float().cpu()
        scores = self.model.scores(logits)
        ranked = best_answers(logits, scores, self.names, top_k or len(self.names))
        for row, own in enumerate(choices):
            if own:
                ranked[row] = self._rank_choices(logits[row], scores[row], own)[:top_k]
        return ranked

    def _rank_choices(self, logits: Tensor, scores: Tensor, choices: Sequence[str]) -> list[Ranked]:
        # Sorted, so that not even the rounding depends on their order.
        texts = [text for _, text in sorted({label_key(text): text for text in choices}.items())]
        indices = self.masks.indices(texts)
        own = F.logsigmoid(logits[indices]) if self.model.gives_log_odds else logits[indices]
        ranked = list(map(Ranked, texts, own.softmax(0).tolist(), scores[indices].tolist()))
        return [ranked[place] for place in own.argsort(descending=True, stable=True).tolist()]


def checked(choices: Any) -> list[str] | None:
    if choices is None:
        return None
    choices = [one.strip() for one in choices.split(",")] if isinstance(choices, str) else list(choices)
    if not 0 < len(choices) <= MOST_CHOICES or not all(isinstance(one, str) and one.strip() for one in choices):
        raise ModelInputError(f"Choices are a list of 1 to {MOST_CHOICES:,} texts, none of them empty.")
    if any(len(one) > LONGEST_CHOICE for one in choices):
        raise ModelInputError(f"A choice is over the limit of {LONGEST_CHOICE:,} characters.")
    return choices
