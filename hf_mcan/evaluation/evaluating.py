"""`evaluate`: scores a saved model on labelled questions."""

from typing import Any, Unpack

import numpy as np

from ..answering.answerer import Answerer
from ..features.joining import DataOptions, Questions
from ..questions.examples import labelled
from ..saving.loading import load_seen
from ..support.errors import check_choice
from ..support.files import StrPath
from ..support.runtime import is_main_process, logger
from .report import write_report
from .scores import DEFAULT_VARIANT, VARIANTS
from .summary import Outcome, summarize


def evaluate(
    model: StrPath,
    data: Any,
    *,
    variant: str = DEFAULT_VARIANT,
    report: StrPath | None = None,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Return the scores, in percent, that `hf-mcan evaluate --json` prints.

    Args:
        variant: Whose VQA accuracy to use on ten-answer data.
        report: Also write a self-contained HTML page here.
    """
    check_choice(variant, VARIANTS, "score variant")
    answerer = Answerer.load(model)
    questions, examples = answerer.read(data, data_options, check=labelled)
    outcome = Outcome.of(answerer, questions, variant)
    scores = summarize(answerer, questions, outcome, variant) | {
        "seen_in_training": count_seen(questions, load_seen(model))
    }
    if report is not None and is_main_process():
        write_report(report, scores, questions, outcome, examples)
    return scores


def count_seen(questions: Questions, seen: np.ndarray) -> int:
    if count := int(np.isin(questions.fingerprints, seen).sum()):
        logger.warning(
            f"The model was trained on {count:,} of these {len(questions):,} questions, with the same images. "
            "Its score on them says nothing about new data."
        )
    return count
