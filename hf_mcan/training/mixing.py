"""The rule that mixes the experts, and its fit by likelihood on held-out pictures."""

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
from ..models.mix import FLOOR, NO_CAP, Mix
from ..processing.grounder import Grounder
from ..questions.answer_list import AnswerList, common_answers
from ..questions.references import have_one_answer
from .probing import probe_inputs, with_probe

EVEN_AT = 500  # the labels at which the prior is half way from one expert to all
# Normal priors of log w1, w2 to w6, and the logit of "none of these", by whether there is a grounder. For no labels and
# for many: the means, and then the standard deviations.
PRIORS = {
    True: [
        [[-2.3, 1, 0, 0, 0, 0, -2], [0.7, 0.25, 0.2, 0.3, 2, 0, 2]],
        [[-0.9, 0.5, -0.4, 0.6, 2.2, 0.8, 3.5], [0.7, 0.25, 0.2, 0.3, 2, 0.4, 2]],
    ],
    False: [
        [[0, 0, 0, 0, 0, 0, 3.5], [0.7, 0, 0, 0, 0, 0, 2]],
        [[-0.7, 0, 0, 0.2, 0, 1.5, 3], [0.7, 0, 0, 0.3, 0, 0.5, 2]],
    ],
}
CALIBRATION_PRIOR = [[0.15, 0.5, 1.5], [0.4, 1.5, 1.3]]  # of the log-scale, the shift and the soft cap


class HeldOut(NamedTuple):
    """The experts on questions that they were not trained on. The first five are (questions, answers)."""

    network: Tensor
    grounder: Tensor | None
    probe: Tensor | None
    allowed: Tensor
    targets: Tensor
    is_open: Tensor  # a question with choices has no "none of these"
    counts: Tensor  # (answers,), of the labels that the network was trained on


@dataclass(frozen=True)
class Calibration:
    """A temperature, a shift and a soft cap, after any mix that the model has. They never change an answer."""

    answers: list[str]
    is_exclusive: bool  # each question has one answer
    is_softmax: bool  # the network's own scores are a softmax, with no "none of these"
    start: Mix

    @classmethod
    def of(cls, model: Any, training: Questions) -> Self:
        config, start = model.config, copy.deepcopy(model.mix or Mix(model.config.num_labels)).cpu().eval()
        is_exclusive = config.mix == "softmax" if config.mix else have_one_answer(training.columns["answers"])
        return cls(config.answers, is_exclusive, config.loss != "bce", start)

    def extended(self, fit: Answerer, training: Questions) -> Answerer:
        """The network with the rule's other experts and answers."""
        return fit

    def adapted_to(self, parts: Sequence[HeldOut]) -> Self:
        return self

    def prior(self, labels: float) -> Tensor:
        """The means and standard deviations of the weights that come before those three."""
        return torch.zeros(2, 0)

    def uncalibrated(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        return self.start.state_dict()

    def state(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """The buffers of a `Mix`."""
        old, (log_scale, shift, cap) = self.uncalibrated(weights[:-3], counts), weights[-3:]
        new = {name: value * log_scale.exp() for name, value in old.items()} | {"softcap": cap}
        return new | {name: new[name] + shift for name in ("bias", "new_bias")}

    def mixed(self, fit: Answerer, weights: Tensor, counts: Tensor) -> Answerer:
        """A copy of an `extended` network, with these weights."""
        model = with_own_head(fit.model)
        model.mix = copy.deepcopy(self.start).to(model.device).train(model.training)
        model.mix.load_state_dict(self.state(weights, counts))
        model.config.mix = "softmax" if self.is_exclusive else "sigmoid"
        model.config.has_grounder = fit.processor.grounder is not None
        return replace(fit, model=model)

    def counts(self, training: Questions) -> Tensor:
        return torch.tensor(AnswerList(self.answers).counts(training.columns["answers"]))

    def held_out(self, fit: Answerer, counts: Tensor, questions: Questions) -> HeldOut | None:
        """Less any question that offers a choice from outside the list."""
        model, known = with_own_head(fit.model), set(map(label_key, self.answers))
        rows = [row for row, own in enumerate(questions.choices) if known.issuperset(map(label_key, own or ()))]
        if not (questions := questions.select(rows)):
            return None
        model.mix = model.config.mix = grounded = probed = None
        if scores := grounder_scores(fit.processor, questions):
            grounded = torch.cat([torch.tensor(scores(key))[:, : len(counts)] for key in score_keys(questions)]).float()
        if model.probe is not None:
            probed = model.probe(probe_inputs(fit, questions, fit.processor.grounder)).float().cpu()
        shares = self.is_exclusive or self.is_softmax
        targets = torch.from_numpy(AnswerList(self.answers).dense_targets(questions.columns["answers"], shares))
        allowed = ChoiceMasks(self.answers, barred=fit.barred)(questions.choices)
        network = torch.stack(replace(fit, model=model).logits(questions))
        is_open = torch.tensor([not own for own in questions.choices])
        return HeldOut(network, grounded, probed, allowed, targets * allowed, is_open, counts)

    def fit(self, held: Sequence[HeldOut | None], labels: float) -> Tensor:
        """The weights that make the labels likeliest, calibrated so that the best score says how often it is right.

        With no held-out questions, they are the prior's mean, and the calibration stays as it was.
        """
        parts, unchanged = [one for one in held if one], torch.tensor([0, 0, self.start.softcap])

        def label_loss(weights: Tensor, part: HeldOut) -> Tensor:
            z = self._logits(torch.cat([weights, unchanged]), part)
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
        mean, deviation = torch.tensor(CALIBRATION_PRIOR)
        mean = mean if parts and self.start.softcap == NO_CAP else unchanged
        return torch.cat([weights, _most_probable(best_answer_loss, parts, mean, deviation)])

    def _logits(self, weights: Tensor, part: HeldOut) -> Tensor:
        """Where the scores are a softmax, the last column is "none of these"."""
        z = functional_call(self.start, self.state(weights, part.counts), part[:3])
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
class Experts(Calibration):
    """z = w1 network + w2 log p + w3 log mean p + w4 log frequency + w5 + w6 log probe for an answer that the labels
    give, and z = w2 log p for any other. p is the grounder's probability, and its mean is over the user's questions.
    """

    grounder: Grounder | None
    has_probe: bool
    common: frozenset[int]  # the answers that do not come from the labels alone
    mean: Tensor | None = None

    @classmethod
    def beside(cls, alone: Calibration, grounder: Grounder | None, has_probe: bool) -> Self:
        """The network's answers, and then for a grounder the common ones that they lack."""
        known = {label_key(one.replace("_", " ")): n for n, one in enumerate(alone.answers)}
        common = common_answers() if grounder else []
        answers = alone.answers + [one for one in common if one not in known]
        indices = {known[one] for one in common if one in known} | set(range(len(alone.answers), len(answers)))
        start = Mix(len(answers), has_probe).eval()
        return cls(answers, alone.is_exclusive, alone.is_softmax, start, grounder, has_probe, frozenset(indices))

    def extended(self, fit: Answerer, training: Questions) -> Answerer:
        fit = with_probe(fit, training, self.grounder) if self.has_probe else fit
        model, processor = with_own_head(fit.model), copy.copy(fit.processor)
        if added := self.answers[model.config.num_labels :]:
            model.grow_head(added, None, [[]] * len(added), torch.zeros(len(added), model.config.num_labels))
        processor.grounder, processor.answers = self.grounder, self.answers
        return replace(fit, model=model, processor=processor, barred=sorted(set(fit.barred) - self.common))

    def adapted_to(self, parts: Sequence[HeldOut]) -> Self:
        scores = [part.grounder for part in parts if part.grounder is not None]
        return replace(self, mean=torch.cat(scores).clamp(min=FLOOR).exp().mean(0).log() if scores else None)

    def prior(self, labels: float) -> Tensor:
        few, many = torch.tensor(PRIORS[self.grounder is not None])
        return few.lerp(many, labels / (labels + EVEN_AT))

    def uncalibrated(self, weights: Tensor, counts: Tensor) -> dict[str, Tensor]:
        network, (grounder, habit, frequency, labelled, probe, none) = weights[0].exp(), weights[1:]
        once = counts.sum().clamp(min=1).log()  # so that each term is near 0 for an answer that occurs once
        usual = counts.clamp(min=1).log() if self.mean is None else self.mean + once
        bias = network * once + habit * usual + frequency * counts.clamp(min=1).log() + labelled
        is_networks = (counts > 0) | (self.grounder is None)  # any other answer is left to the grounder
        state = {
            "network_weights": network * is_networks,
            "grounder_weight": grounder,
            "probe_weight": probe,
            "bias": bias * is_networks - none,
            "new_weight": network * (self.grounder is None),
            "new_bias": network * once * (self.grounder is None) - none,
        }
        return {name: state.get(name, value) for name, value in self.start.state_dict().items()}
