"""Cross-validation: a held-out question is scored by a fit and a blend that it had no part in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..answering.predictor import Predictor, Reduce
from ..building.model_init import Fit
from ..evaluation.summary import Outcome, Scores, judged_rows, percent, summarize
from ..features.joining import Fold, Questions, thinned
from .blending import FEWEST_TO_CHOOSE, Blend, Evidence, best_blend, least_share_that_learns

PARTS = 5
MOST_JUDGED = 2000  # questions that choose a blend


class OutOfFoldPredictor(Predictor):
    """Gives each held-out question to the fit that was not trained on it."""

    def __init__(self, fits: Sequence[Predictor], parts: Sequence[Questions]) -> None:
        super().__init__(fits[0].model, fits[0].processor)
        self.fits = fits
        self.fit_of = {row: index for index, part in enumerate(parts) for row in part.columns["row"]}
        columns = {name: [cell for part in parts for cell in part.columns[name]] for name in parts[0].columns}
        self.questions = replace(parts[0], columns=columns)

    def covers(self, questions: Questions) -> list[bool]:
        return self._by_fit(questions, Predictor.covers)

    @cached_property
    def outcome(self) -> Outcome:
        return Outcome.of(self, self.questions)

    def earned(self) -> np.ndarray:
        """On all the questions that are judged."""
        return self.outcome.scores[judged_rows(self.questions)]

    def map(self, questions: Questions, reduce: Reduce) -> list:
        return self._by_fit(questions, lambda fit, part: fit.map(part, reduce))

    def _by_fit(self, questions: Questions, work: Callable[[Predictor, Questions], list]) -> list:
        results: dict[int, object] = {}
        for index, fit in enumerate(self.fits):
            places = [place for place, row in enumerate(questions.columns["row"]) if self.fit_of[row] == index]
            if places:
                results |= dict(zip(places, work(fit, questions.select(places)), strict=True))
        return [results[place] for place in range(len(questions))]


@dataclass
class Mixed:
    """What the held-out questions say of each blend, and the folds' fits under the blends that score them."""

    evidence: list[Evidence]
    predictor: OutOfFoldPredictor | None

    def blend_for(self, fit: Fit, training: Questions) -> Blend:
        """For a fit that was trained on `training`, as the folds' fits were on their parts of it."""
        return _choose(fit, training, self.evidence, _can_choose(self.evidence))


def mix(fits: Sequence[Fit], folds: Sequence[Fold], calibrates: bool = True) -> Mixed:
    """Each part of the held-out questions is scored with a blend that the other parts chose."""
    pieces: list[tuple[Fit, Questions, Questions]] = []
    evidence: list[Evidence] = []
    for fit, (training, validation) in zip(fits, folds, strict=True):
        parts = _parts(validation, PARTS // len(folds)) if validation else []
        pieces += [(fit, training, part) for part in parts]
        if parts and calibrates:
            blended = [Blend(share).applied_to(fit) for share in fit.shares]
            most = MOST_JUDGED // (len(folds) * len(parts))
            evidence += [Evidence.of(blended, _judged(part, most)) for part in parts]
    if not pieces:
        return Mixed([], None)

    scorers = []
    for place, (fit, training, _) in enumerate(pieces):
        others = evidence[:place] + evidence[place + 1 :]
        scorers.append(_choose(fit, training, others, _can_choose(evidence)).applied_to(fit))
    return Mixed(evidence, OutOfFoldPredictor(scorers, [part for *_, part in pieces]))


def _can_choose(evidence: Sequence[Evidence]) -> bool:
    return sum(part.questions for part in evidence) >= FEWEST_TO_CHOOSE


def _choose(fit: Fit, training: Questions, evidence: Sequence[Evidence], chooses_share: bool) -> Blend:
    share = None if chooses_share else least_share_that_learns(fit, _judged(training, MOST_JUDGED))
    return best_blend(fit.shares, evidence, share)


def _parts(questions: Questions, most: int) -> list[Questions]:
    """No group is in two of them, and each has questions to judge by."""
    groups = questions.groups()
    judged = dict.fromkeys(groups[row] for row in judged_rows(questions))
    part_of = {group: place % max(most, 1) for place, group in enumerate(judged)}
    places = np.array([part_of.get(group, 0) for group in groups])
    return [questions.select((places == part).nonzero()[0].tolist()) for part in np.unique(places)]


def _judged(questions: Questions, most: int | None = None) -> Questions:
    return questions.select(thinned(judged_rows(questions), most or len(questions)))


def score(mixed: Mixed, baselines: dict[str, OutOfFoldPredictor]) -> Scores | None:
    """The figures of `evaluate`, and the accuracy of each baseline on the same questions."""
    predictor = mixed.predictor
    if predictor is None:
        return None
    questions = predictor.questions
    scores = summarize(predictor, questions, predictor.outcome)
    scores |= {name: percent(one.earned()) for name, one in baselines.items()}
    floor = scores.get("question_only_accuracy", -1)
    if scores["interval_95"][0] <= floor:
        scores["cautions"].append(
            f"A model that never sees the pictures scores {floor:.1f}%, and this one is not clearly better."
        )
    return scores
