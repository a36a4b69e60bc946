"""Cross-validation: each fold's network is mixed and scored on pictures that neither it nor its mix was fitted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..answering.answerer import Answerer, Reduce
from ..evaluation.summary import Outcome, judged_rows, percent, summarize
from ..features.joining import Questions
from ..models.mix import NO_CAP
from ..processing.grounder import Grounder
from ..support.runtime import logger
from .holdout import Fold, thinned
from .mixing import Calibration, Experts
from .probing import can_be_probed

PARTS, MOST_FITTED = 5, 2000
# The grounder must win 1.5 points. It starts two questions ahead, so that a handful of labels cannot drop it.
WORTH_KEEPING, HEAD_START = 0.015, 2
GROUNDER_ALONE = torch.tensor([-30, 1, 0, 0, 0, 0, 0, 0, 0, NO_CAP])


class FoldsAnswerer(Answerer):
    """Gives each held-out question to the fit that was not trained on it."""

    def __init__(self, fits: Sequence[Answerer], parts: Sequence[Questions]) -> None:
        super().__init__(fits[0].model, fits[0].processor)
        self.fits = fits
        self.fit_of = {row: index for index, part in enumerate(parts) for row in part.columns["row"]}
        columns = {name: [cell for part in parts for cell in part.columns[name]] for name in parts[0].columns}
        self.questions = replace(parts[0], columns=columns)

    def covers(self, questions: Questions) -> list[bool]:
        return self._by_fit(questions, Answerer.covers)

    def earned(self, questions: Questions | None = None) -> np.ndarray:
        """On these questions, or on all that are judged."""
        return Outcome.of(self, questions or _judged(self.questions)).scores

    def _map(self, questions: Questions, reduce: Reduce) -> list:
        return self._by_fit(questions, lambda fit, part: fit._map(part, reduce))

    def _by_fit(self, questions: Questions, work: Callable[[Answerer, Questions], list]) -> list:
        results: dict[int, Any] = {}
        for index, fit in enumerate(self.fits):
            if places := [place for place, row in enumerate(questions.columns["row"]) if self.fit_of[row] == index]:
                results |= dict(zip(places, work(fit, questions.select(places)), strict=True))
        return [results[place] for place in range(len(questions))]


@dataclass
class Mixed:
    """A fitted rule, and the folds' networks under it. `experts` are each expert alone, by its key in the scores."""

    rule: Calibration
    weights: Tensor
    answerer: FoldsAnswerer | None = None
    experts: dict[str, FoldsAnswerer] = field(default_factory=dict)

    def apply(self, fit: Answerer, training: Questions) -> Answerer:
        return self.rule.mixed(self.rule.extended(fit, training), self.weights, self.rule.counts(training))


def mix(
    fits: Sequence[Answerer], folds: Sequence[Fold], grounder: Grounder | None, probe: bool = False, learns: bool = True
) -> Mixed:
    """Fit the rule on a sample of the held-out questions or, without `learns`, take its prior."""
    alone = _cross_fit(Calibration.of(fits[0].model, folds[0].training), fits, folds, learns)
    probe = probe and can_be_probed(fits[0], folds[0].training)

    def beside(grounder: Grounder | None, probe: bool) -> Mixed:
        if not (grounder or probe):
            return alone
        mixed = _cross_fit(Experts.beside(alone.rule, grounder, probe), fits, folds, learns)
        mixed.experts |= {"network_accuracy": alone.answerer} if alone.answerer else {}
        return mixed

    if grounder is None:
        return beside(None, probe)
    both = beside(grounder, False)
    if learns and alone.answerer and both.answerer:
        sample = _judged(both.answerer.questions, MOST_FITTED)
        network, mixed = alone.answerer.earned(sample), both.answerer.earned(sample)
        if (mixed - network).sum() + HEAD_START < WORTH_KEEPING * len(sample):
            logger.info(f"The grounder is left out: with it {percent(mixed):.1f}%, without it {percent(network):.1f}%.")
            is_known = len(sample) == len(judged_rows(both.answerer.questions))
            return replace(kept := beside(None, probe), experts=both.experts if is_known else kept.experts)
    return beside(replace(grounder, gives_state=True), True) if probe else both


def _cross_fit(rule: Calibration, fits: Sequence[Answerer], folds: Sequence[Fold], learns: bool) -> Mixed:
    """Each part of the held-out questions is scored with weights that were fitted on the other parts."""
    labels, pieces = len(judged_rows(folds[0].training)), []
    for fit, (training, validation) in zip(fits, folds, strict=True):
        if validation:
            fit, counts = rule.extended(fit, training), rule.counts(training)
            pieces += [(fit, counts, part) for part in _parts(validation, PARTS // len(folds))]
    held = [rule.held_out(fit, counts, _judged(part, MOST_FITTED // len(pieces))) for fit, counts, part in pieces]
    rule, held = rule.adapted_to([one for one in held if one]), [one if learns else None for one in held]
    mixed = Mixed(rule, rule.fit(held, labels))

    def under(weights: Sequence[Tensor]) -> FoldsAnswerer:
        own = [rule.mixed(fit, one, counts) for (fit, counts, _), one in zip(pieces, weights, strict=True)]
        return FoldsAnswerer(own, [part for *_, part in pieces])

    if pieces:
        mixed.answerer = under([rule.fit(held[:n] + held[n + 1 :], labels) for n in range(len(held))])
        if isinstance(rule, Experts) and rule.grounder:
            mixed.experts["grounder_accuracy"] = under([GROUNDER_ALONE] * len(pieces))
    return mixed


def _parts(questions: Questions, most: int) -> list[Questions]:
    """No group is in two of them, and each has questions to judge by."""
    groups = questions.groups()
    judged = dict.fromkeys(groups[row] for row in judged_rows(questions))
    part_of = {group: place % max(most, 1) for place, group in enumerate(judged)}
    places = np.array([part_of.get(group, 0) for group in groups])
    return [questions.select((places == part).nonzero()[0].tolist()) for part in np.unique(places)]


def _judged(questions: Questions, most: int | None = None) -> Questions:
    return questions.select(thinned(judged_rows(questions), most or len(questions)))


def score(mixed: Mixed, baselines: dict[str, FoldsAnswerer]) -> dict[str, Any] | None:
    """The figures of `evaluate`, and the accuracy of each expert and baseline on the same questions."""
    if (answerer := mixed.answerer) is None:
        return None
    questions = answerer.questions
    scores = summarize(answerer, questions, Outcome.of(answerer, questions))
    scores |= {name: percent(one.earned()) for name, one in (baselines | mixed.experts).items()}
    if scores["interval_95"][0] <= (floor := scores.get("question_only_accuracy", -1)):
        scores["cautions"].append(
            f"A model that never sees the pictures scores {floor:.1f}%, and this one is not clearly better."
        )
    return scores
