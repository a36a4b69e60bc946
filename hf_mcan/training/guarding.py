"""The last step of training: the model learns what is familiar to it, and what precision it can promise."""

from dataclasses import replace

import numpy as np

from ..answering.predictor import Predictor
from ..evaluation.automation import automation
from ..evaluation.precision import HeldOut, promised_rows
from ..evaluation.summary import Outcome, Scores
from ..features.joining import Questions
from ..models.abstention import weights_checksum
from ..saving.fingerprints import Fingerprints
from .familiarity import familiarity_with
from .setup import Setup
from .validation import OutOfFoldPredictor


def guard(final: Predictor, trained_on: Questions, scorer: OutOfFoldPredictor | None, setup: Setup) -> Scores:
    """Changes the final model in place. Returns how much of the held-out questions its promise would answer."""
    model = final.model
    model.config.promise = None
    model.set_familiarity(familiarity_with(final, trained_on, setup.parent.familiarity if setup.parent else None))
    if scorer is None:
        return {}
    questions = scorer.questions
    outcome = replace(scorer.outcome, unfamiliar=Outcome.of(final, questions).unfamiliar)
    counts = outcome.is_familiar & ~questions.is_taught & _is_new(questions, setup)
    if counts.any():
        held_out = HeldOut.of(
            outcome.open_confidence, outcome.scores, questions.groups(), questions.columns["question"]
        )
        rows = promised_rows(held_out.select(counts))
        model.config.promise = {"weights": weights_checksum(model), "questions": int(counts.sum()), "rows": rows}
    return automation(model.config.promise, questions, outcome)


def _is_new(held_out: Questions, setup: Setup) -> np.ndarray:
    """For each question, whether its picture was new to the fit that scored it."""
    if setup.folds[0].training is not setup.questions:  # they were held out by picture, and not given as `eval`
        return np.ones(len(held_out), bool)
    inherited = setup.parent.fingerprints if setup.parent else Fingerprints()
    return ~inherited.adding(setup.questions).knows_pictures(held_out)
