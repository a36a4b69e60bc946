"""Calibrates and scores the fits of a run's folds as one model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..answering.answerer import Answerer, Reduce
from ..evaluation import calibration
from ..evaluation.summary import Outcome, judged_rows, percent, summarize
from ..features.joining import Questions
from ..models.choices import NOT_OFFERED
from ..saving.history import weights_digest
from ..support.runtime import logger
from .holdout import thinned

GROUNDER_SHARES = (0.0, 0.3, 0.5, 0.7, 0.85, 0.95)


class FoldsAnswerer(Answerer):
    """Gives each held-out question to the fit that was not trained on it."""

    def __init__(self, fits: list[Answerer], parts: list[Questions]) -> None:
        super().__init__(fits[0].model, fits[0].processor)
        self.fits = fits
        self.fit_of = {row: index for index, part in enumerate(parts) for row in part.columns["row"]}
        columns = {name: [cell for part in parts for cell in part.columns[name]] for name in parts[0].columns}
        self.questions = replace(parts[0], columns=columns)

    def covers(self, questions: Questions) -> list[bool]:
        return self._by_fit(questions, Answerer.covers)

    def _map(self, questions: Questions, reduce: Reduce) -> list:
        return self._by_fit(questions, lambda fit, part: fit._map(part, reduce))

    def _by_fit(self, questions: Questions, work: Callable[[Answerer, Questions], list]) -> list:
        results: dict[int, Any] = {}
        for index, fit in enumerate(self.fits):
            places = [place for place, row in enumerate(questions.columns["row"]) if self.fit_of[row] == index]
            results |= dict(zip(places, work(fit, questions.select(places)), strict=True))
        return [results[place] for place in range(len(questions))]


def verdict(answerer: FoldsAnswerer, blind: FoldsAnswerer | None, may_calibrate: bool) -> dict[str, Any]:
    """Fields of the `History`. The fits are calibrated in place, if there is enough to do it on."""
    questions = answerer.questions
    judged = judged_rows(questions)
    sample = questions.select(thinned(judged, calibration.MAX_QUESTIONS))
    if may_calibrate and answerer.model.grounded_prior is not None:
        _weigh_grounder(answerer, sample)
    if calibrates := may_calibrate and len(judged) >= calibration.MIN_QUESTIONS:
        _calibrate(answerer, sample)
    scores = summarize(answerer, questions, Outcome.of(answerer, questions))
    scores |= {"calibrated": calibrates, "folds": len(answerer.fits)}
    if blind is not None:
        floor = scores["question_only_accuracy"] = percent(Outcome.of(blind, questions.select(judged)).scores)
        if scores["interval_95"][0] <= floor:
            scores["cautions"].append(
                f"A model that never sees the pictures scores {floor:.1f}%, and this one is not clearly better."
            )
    if answerer.model.config.grounder_share > 0.5 and scores["answers_covered"] < scores["questions"]:
        scores["cautions"].append(
            "The grounder has most of the say, and some right answers are not on this model's list. "
            "By itself, through `hf-mcan label`, it can write any answer, and may be right more often."
        )
    if not calibrates:
        scores["cautions"].append(
            f"This run did not calibrate the answers' scores, which takes {calibration.MIN_QUESTIONS} new questions. "
            "They do not say how often an answer is right."
        )
    return {"scores": scores, "scored_weights": " ".join(weights_digest(fit.model) for fit in answerer.fits)}


def _weigh_grounder(answerer: FoldsAnswerer, sample: Questions) -> None:
    """Training cannot tell how far to follow the grounder, since the rest of the model learns its questions."""

    def take(share: float) -> None:
        for fit in answerer.fits:
            fit.model.config.grounder_share = share

    def scores_at(share: float) -> np.ndarray:
        take(share)
        return Outcome.of(answerer, sample).scores

    current = answerer.model.config.grounder_share
    scores = {share: scores_at(share) for share in sorted({current, *GROUNDER_SHARES})}
    gains = {share: own - scores[current] for share, own in scores.items()}
    best = max(gains, key=lambda share: gains[share].sum())
    # One standard error is enough: a needless share costs a point, and a missed one up to ten.
    is_clear = gains[best].sum() > np.linalg.norm(gains[best])
    take(best if is_clear else current)
    if is_clear:
        logger.info(f"The grounder gets {best:.0%} of the say, which gains {percent(gains[best]):.1f} held-out points.")


def _calibrate(answerer: FoldsAnswerer, sample: Questions) -> None:
    configs = [fit.model.config for fit in answerer.fits]
    for config in configs:
        config.logit_knee = None  # a parent's; its scale and shift were trained through, and stay
    logits = pad_sequence(answerer.logits(sample), batch_first=True, padding_value=NOT_OFFERED)
    correct = torch.from_numpy(Outcome.of(answerer, sample).scores).float()
    scale, shift, knee = calibration.fit_calibration(logits, correct, sigmoid=answerer.model.config.loss == "bce")
    for config in configs:
        config.set_calibration(config.logit_scale * scale, config.logit_shift * scale + shift, knee)
