"""Stopping early: a fit whose held-out accuracy has clearly fallen was planned too long."""

import math
from typing import Any

from transformers import TrainerCallback

CLEAR = 2  # standard errors


def peak_epochs(log: list[dict[str, float]], questions: int) -> int | None:
    """The epochs up to the peak before the first clear fall, if there is one."""
    best, epochs = 0.0, 0.0
    for row in (row for row in log if "eval_accuracy" in row):
        if (share := row["eval_accuracy"] / 100) > best:
            best, epochs = share, row["epoch"]
        elif best - share > CLEAR * math.sqrt(max(best * (1 - best), 1 / questions) / questions):
            return math.ceil(epochs)
    return None


class StopAfterPeak(TrainerCallback):
    def __init__(self, questions: int) -> None:
        self.questions = questions

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= peak_epochs(state.log_history, self.questions) is not None
