"""Answers as text: when two are the same, the rows of unlisted ones, and the choices that a question offers."""

import copy
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BatchFeature, PreTrainedModel, ProcessorMixin
from transformers.utils import ModelOutput

from .abstention import Ranked, unfamiliar_inputs
from .layers import ModelInputError, unit_length

_INVISIBLE = dict.fromkeys(map(ord, "\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"))
_NEEDLESS_END = re.compile(r"^(-?\d+)\.0+\.?$|(?<=[^.\s])\.$")
_ARTICLE = re.compile(r"^(a|an|the) (?=\w\w|\d)")

SHARPNESS = 20  # of the likeness between answers, as a multiple of their cosine
BATCH_SIZE = 256
MOST_CHARACTERS = 200
MOST_TOKENS = 32
CHOICE_BIAS = 2.0  # an unlisted answer was distilled as a rare one, and one that is offered is far likelier

VectorsOf = Callable[[Sequence[str]], Tensor | None]  # from answers to their text vectors, if there are any

NOT_OFFERED = -3e4  # a logit; it fits in fp16
MOST_CHOICES = 1000
LONGEST_CHOICE = 10_000

Choices = Sequence[Sequence[str] | None]  # each question's, or None for an open one


def label_key(answer: str) -> str:
    """Ignores what a reader cannot see or would not count: letter case, spacing, Unicode's equivalent forms, a final
    full stop, and a whole number's `.0`.
    """
    if not answer.isascii():
        answer = unicodedata.normalize("NFC", unicodedata.normalize("NFD", answer.translate(_INVISIBLE)).casefold())
    key = " ".join(answer.casefold().split())
    return _NEEDLESS_END.sub(r"\1", key) if "." in key else key


def plain_text(answer: str) -> str:
    """What an answer says: its key, with spaces for underscores and no leading article."""
    return _ARTICLE.sub("", label_key(answer.replace("_", " ")))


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
    """For a model in which an answer's text vector serves as its row. It holds their scale."""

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
    model: PreTrainedModel,
    processor: ProcessorMixin,
    names: Sequence[str],
    vectors_of: VectorsOf | None = None,
    for_training: bool = False,
) -> AnswerRows:
    """A model with `text_rows` takes each answer's text vector. Any other averages the rows of like answers, or,
    `for_training`, starts a new answer as a rare one.
    """
    names = list(names)
    vectors_of = vectors_of or processor.answer_vectors
    weight = model.classifier.weight.detach()
    bias = model.classifier.bias.detach()
    if model.text_rows is not None:
        return _text_rows(model, names, processor.token_vectors(names), 0 if for_training else CHOICE_BIAS)

    vectors = tokens = None
    if model.answer_text is not None:
        vectors = model.answer_text.placed(vectors_of(names), len(names))
        tokens = model.answer_text.tokens_of(processor.answer_tokens(names))
    if for_training:
        rare = weight.mean(0).expand(len(names), -1), bias.min().expand(len(names))
        return AnswerRows(names, *rare, vectors, tokens)
    shares = _likeness(model, processor, names, vectors).to(weight)
    return AnswerRows(names, shares @ weight, shares @ bias, vectors, tokens)


def _text_rows(model: PreTrainedModel, names: list[str], vectors: Tensor, start: float) -> AnswerRows:
    weight = model.text_rows.scale * vectors.to(model.classifier.weight)
    bias = (start * model.text_rows.scale).to(weight).repeat(len(names))
    listed = {plain_text(name): row for row, name in reversed(list(enumerate(model.config.answers)))}
    for row, name in enumerate(names):
        twin = listed.get(plain_text(name))
        if twin is not None:  # "a truck" starts with all that "truck" has learnt
            weight[row] = model.classifier.weight[twin]
            bias[row] = model.classifier.bias[twin]
    return AnswerRows(names, weight, bias)


def _likeness(
    model: PreTrainedModel, processor: ProcessorMixin, names: Sequence[str], vectors: Tensor | None
) -> Tensor:
    """(names, known answers), with rows that sum to 1."""
    if vectors is not None and vectors.any():
        known = model.answer_text.vectors.float()
        new = vectors.float()
    else:
        known = _as_words(model, processor, model.config.answers)
        new = _as_words(model, processor, names) - known.mean(0)
        known = known - known.mean(0)
    return (SHARPNESS * unit_length(new) @ unit_length(known).T).softmax(1)


def _as_words(model: PreTrainedModel, processor: ProcessorMixin, texts: Sequence[str]) -> Tensor:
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
        model: PreTrainedModel,
        processor: ProcessorMixin,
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
        unlisted = sorted({label_key(text) for text in texts if self.masks.find(text) is None})
        if unlisted:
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

    def encode(self, regions: Sequence, questions: Sequence[str], choices: Choices, **options: object) -> BatchFeature:
        """The batch for these questions. Every way of asking a model makes it here. `options` are the processor's."""
        offered = self.masks(choices) if any(choices) else None
        batch = self.processor(
            regions=regions, text=questions, share_images=len(questions) > 1, choice_mask=offered, **options
        )
        batch.pop("choice_mask", None)
        return batch

    def run(self, batch: Mapping[str, Tensor], choices: Choices, **options: bool) -> ModelOutput:
        """Call the model. A question's choices compete with every answer that the model lists."""
        inputs = {name: value.to(self.model.device) for name, value in batch.items()}
        if self.extra is not None or self.barred:
            allowed = (torch.arange(len(self.names)) < self.model.config.num_labels).repeat(len(choices), 1)
            allowed[:, self.barred] = False
            for row, own in zip(allowed, choices, strict=True):
                row[self.masks.indices(own or ())] = True
            inputs["choice_mask"] = allowed.to(self.model.device)
        return self.model(**inputs, **options, extra_answers=self.extra, output_familiarity=True, return_dict=True)

    def rank(self, output: Mapping[str, Tensor], choices: Choices, top_k: int | None = None) -> list[list[Ranked]]:
        """For each question, its best answers or choices. Choices keep their spelling."""
        logits = output["logits"].float().cpu()
        scores = self.model.scores(logits)
        ranked = best_answers(logits, scores, self.names, top_k or len(self.names))
        for row, own in enumerate(choices):
            if own:
                ranked[row] = self._rank_choices(logits[row], scores[row], own)[:top_k]
        if "unfamiliarity" not in output:
            return ranked
        pairs = zip(ranked, unfamiliar_inputs(output["unfamiliarity"]), strict=True)
        return [[one._replace(unfamiliar=which) for one in answers] for answers, which in pairs]

    def _rank_choices(self, logits: Tensor, scores: Tensor, choices: Sequence[str]) -> list[Ranked]:
        # Sorted, so that not even the rounding depends on their order.
        texts = [text for _, text in sorted({label_key(text): text for text in choices}.items())]
        indices = self.masks.indices(texts)
        own = F.logsigmoid(logits[indices]) if self.model.gives_log_odds else logits[indices]
        ranked = list(map(Ranked, texts, own.softmax(0).tolist(), scores[indices].tolist()))
        return [ranked[place] for place in own.argsort(descending=True, stable=True).tolist()]


def checked(choices: str | Iterable[str] | None) -> list[str] | None:
    if choices is None:
        return None
    choices = [one.strip() for one in choices.split(",")] if isinstance(choices, str) else list(choices)
    if not 0 < len(choices) <= MOST_CHOICES or not all(isinstance(one, str) and one.strip() for one in choices):
        raise ModelInputError(f"Choices are a list of 1 to {MOST_CHOICES:,} texts, none of them empty.")
    if any(len(one) > LONGEST_CHOICE for one in choices):
        raise ModelInputError(f"A choice is over the limit of {LONGEST_CHOICE:,} characters.")
    return choices
