"""The rule that mixes the network with a pretrained expert, and its fit by likelihood on held-out pictures."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from ..answering.answerer import Answerer
from ..features.grounding import grounder_scores, score_keys
from ..features.joining import Questions
from ..models.choices import NOT_OFFERED, ChoiceMasks, with_own_head
from ..models.labels import label_key
from ..models.mix import FLOOR, Mix
from ..processing.grounder import Grounder
from ..questions.answer_list import AnswerList, common_answers
from ..questions.references import have_one_answer

EVEN_AT = 500  # the labels at which the prior is half way from the grounder alone to both experts


class HeldOut(NamedTuple):
    """Both experts on questions that the network was not trained on. The first four are (questions, answers)."""

    network: Tensor
    grounder: Tensor | None
    allowed: Tensor
    targets: Tensor
    is_open: Tensor  # a question with choices has no "none of these"
    counts: Tensor  # (answers,), of the labels that the network was trained on


@dataclass(frozen=True)
class Calibration:
    """A temperature and a shift, after any mix that the model has. They never change an answer."""

    answers: list[str]
    is_exclusive: bool  # each question has one answer
    is_softmax: bool  # the network's own scores are a softmax, with no "none of these"
    start: Mix

    @classmethod
    def of(cls, model: Any, training: Questions) -> Self:
        config, start = model.config, copy.deepcopy(model.mix or Mix(model.config.num_labels, False)).cpu()
        is_exclusive = config.mix == "softmax" if config.mix else have_one_answer(training.columns["answers"])
        return cls(config.answers, is_exclusive, config.loss != "bce", start)

    def adapted_to(self, parts: Sequence[HeldOut]) -> Self:
        return self

    def baselines(self) -> dict[str, Tensor]:
        """Other weights, whose accuracy is reported under these keys."""
        return {}

    def prior(self, labels: float) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the weights that come before those two."""
        return torch.zeros(0), torch.zeros(0)

    def uncalibrated(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        return self.start.state_dict()

    def state(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """The buffers of a `Mix`."""
        old, (log_scale, shift) = self.uncalibrated(weights[:-2], counts), weights[-2:]
        new = {name: value * log_scale.exp() for name, value in old.items()} | {"softcap": old["softcap"]}
        return new | {name: new[name] + shift for name in ("bias", "new_bias")}

    def with_head(self, fit: Answerer) -> Answerer:
        """A copy that has the rule's answers, and whose head may be changed."""
        return replace(fit, model=with_own_head(fit.model))

    def mixed(self, fit: Answerer, weights: Tensor, counts: Tensor) -> Answerer:
        model = (fit := self.with_head(fit)).model
        model.mix = copy.deepcopy(self.start).to(model.device)
        model.mix.load_state_dict(self.state(weights, counts))
        model.config.mix = "softmax" if self.is_exclusive else "sigmoid"
        model.config.has_grounder = model.mix.has_grounder
        return fit

    def counts(self, training: Questions) -> Tensor:
        return torch.tensor(AnswerList(self.answers).counts(training.columns["answers"]))

    def held_out(self, fit: Answerer, counts: Tensor, questions: Questions) -> HeldOut | None:
        """Less any question that offers a choice from outside the list."""
        fit, answers, known = self.with_head(fit), AnswerList(self.answers), set(map(label_key, self.answers))
        rows = [row for row, own in enumerate(questions.choices) if known.issuperset(map(label_key, own or ()))]
        if not (questions := questions.select(rows)):
            return None
        scores = grounder_scores(fit.processor, questions)
        keys = score_keys(questions)
        targets = torch.zeros(len(questions), len(self.answers))
        for row, references in zip(targets, questions.columns["answers"], strict=True):
            own = answers.targets(references, shares=self.is_exclusive or self.is_softmax)
            row[list(own)] = torch.tensor(list(own.values()), dtype=row.dtype)
        allowed = ChoiceMasks(self.answers, barred=fit.barred)(questions.choices)
        fit.model.mix = fit.model.config.mix = None
        return HeldOut(
            torch.stack(fit.logits(questions)),
            None if scores is None else torch.cat([torch.tensor(scores[key]) for key in keys]).float(),
            allowed,
            targets * allowed,
            torch.tensor([not own for own in questions.choices]),
            counts,
        )

    def fit(self, held: Sequence[HeldOut | None], labels: float) -> Tensor:
        """The weights that make the labels likeliest, calibrated so that the best score says how often it is right.

        With no held-out questions, they are the prior's mean.
        """
        parts = [one for one in held if one]

        def label_loss(weights: Tensor, part: HeldOut) -> Tensor:
            z = self._logits(F.pad(weights, (0, 2)), part)
            if not (self.is_exclusive or self.is_softmax):
                return F.binary_cross_entropy_with_logits(z, part.targets, reduction="sum")
            rest = (1 - part.targets.sum(1, keepdim=True)).clamp(min=0) * (z[:, -1:] > NOT_OFFERED)
            return F.cross_entropy(z, torch.cat([part.targets, rest], 1), reduction="sum")

        def best_answer_loss(calibration: Tensor, part: HeldOut) -> Tensor:
            z = self._logits(torch.cat([weights, calibration]), part)
            scores = z.softmax(1)[:, :-1] if self.is_exclusive or self.is_softmax else z.sigmoid()
            best, index = scores.max(1, keepdim=True)
            return F.binary_cross_entropy(best.clamp(1e-5, 1 - 1e-5), part.targets.gather(1, index), reduction="sum")

        weights = _most_probable(label_loss, parts, *self.prior(labels))
        return torch.cat([weights, _most_probable(best_answer_loss, parts, torch.zeros(2), torch.tensor([0.3, 1.5]))])

    def _logits(self, weights: Tensor, part: HeldOut) -> Tensor:
        """Where the scores are a softmax, the last column is "none of these"."""
        z = functional_call(self.start, self.state(weights, part.counts), (part.network, part.grounder))
        z = z.masked_fill(~part.allowed, NOT_OFFERED)
        none = torch.where(part.is_open & (not self.is_softmax), 0.0, NOT_OFFERED)
        return torch.cat([z, none[:, None]], 1) if self.is_exclusive or self.is_softmax else z


def _most_probable(loss: Callable, parts: Sequence[HeldOut], mean: Tensor, deviation: Tensor) -> Tensor:
    """The maximum a posteriori estimate, under a normal prior."""
    steps = torch.zeros_like(mean, requires_grad=True)

    def objective() -> Tensor:
        steps.grad = None
        (total := sum(loss(mean + deviation * steps, part) for part in parts) + steps.square().sum() / 2).backward()
        return total

    if parts and len(mean):
        torch.optim.LBFGS([steps], max_iter=30, tolerance_change=1e-3, line_search_fn="strong_wolfe").step(objective)
    return mean + deviation * steps.detach()


@dataclass(frozen=True)
class TwoExperts(Calibration):
    """z = w1 network + w2 log p + w3 log mean p + w4 log frequency + w5 for an answer that the labels give, and
    z = w2 log p for any other. p is the grounder's probability, and its mean is over the user's questions.
    """

    grounder: Grounder
    common: frozenset[int]  # the answers that do not come from the labels alone
    mean: Tensor | None = None

    @classmethod
    def beside(cls, alone: Calibration, grounder: Grounder) -> Self:
        """The network's answers, and then the common ones that they lack."""
        known, common = {label_key(one.replace("_", " ")): n for n, one in enumerate(alone.answers)}, common_answers()
        answers = alone.answers + [one for one in common if one not in known]
        indices = {known[one] for one in common if one in known} | set(range(len(alone.answers), len(answers)))
        return cls(answers, alone.is_exclusive, alone.is_softmax, Mix(len(answers), True), grounder, frozenset(indices))

    def baselines(self) -> dict[str, Tensor]:
        return {"grounder_accuracy": torch.tensor([-30.0, 1, 0, 0, 0, 0, 0, 0])}

    def adapted_to(self, parts: Sequence[HeldOut]) -> Self:
        scores: Any = [part.grounder for part in parts]
        return replace(self, mean=torch.cat(scores).clamp(min=FLOOR).exp().mean(0).log() if parts else None)

    def prior(self, labels: float) -> tuple[Tensor, Tensor]:
        """Of log w1, w2 to w5, and the logit of "none of these"."""
        alone, both = torch.tensor([[-2.3, 1, 0, 0, 0, -2], [-0.7, 0.5, -0.4, 0.6, 2.5, 3.5]])
        return torch.lerp(alone, both, labels / (labels + EVEN_AT)), torch.tensor([0.7, 0.25, 0.2, 0.3, 2, 2])

    def uncalibrated(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        network, (grounder, habit, frequency, labelled, none) = weights[0].exp(), weights[1:]
        once = counts.sum().clamp(min=1).log()  # so that each term is near 0 for an answer that occurs once
        usual = counts.clamp(min=1).log() if self.mean is None else self.mean + once
        bias = network * once + habit * usual + frequency * counts.clamp(min=1).log() + labelled
        return self.start.state_dict() | {
            "network_weights": network * (counts > 0),
            "grounder_weight": grounder,
            "bias": bias * (counts > 0) - none,
            "new_weight": torch.tensor(0.0),
            "new_bias": -none,
        }

    def with_head(self, fit: Answerer) -> Answerer:
        model, processor = with_own_head(fit.model), copy.copy(fit.processor)
        added = self.answers[model.config.num_labels :]
        model.add_answers(added, None, [[]] * len(added), torch.zeros(len(added), model.config.num_labels))
        processor.grounder, processor.answers = self.grounder, self.answers
        return replace(fit, model=model, processor=processor, barred=sorted(set(fit.barred) - self.common))
