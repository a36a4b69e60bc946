"""`evaluate`: scores a saved model on labelled questions."""

from typing import Any, Unpack

from ..answering.answerer import Answerer
from ..features.joining import DataOptions
from ..questions.examples import labelled
from ..saving.seen import Seen, overlap_of
from ..support.devices import AUTO, Device
from ..support.errors import check_choice
from ..support.files import StrPath
from ..support.runtime import is_main_process
from .report import write_report
from .scores import DEFAULT_VARIANT, VARIANTS
from .summary import Outcome, summarize


def evaluate(
    model: Any,
    data: Any,
    *,
    variant: str = DEFAULT_VARIANT,
    report: StrPath | None = None,
    device: Device = AUTO,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Return the scores, in percent, that `hf-mcan evaluate --json` prints.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        variant: Whose VQA accuracy to use on ten-answer data.
        report: Also write a self-contained HTML page here.
    """
    check_choice(variant, VARIANTS, "score variant")
    answerer = Answerer.load(model, device)
    questions, examples = answerer.read(data, data_options, labelled, report)
    outcome = Outcome.of(answerer, questions, variant)
    scores = summarize(answerer, questions, outcome, variant) | overlap_of([(Seen.load(answerer.folder), questions)])
    if report is not None and is_main_process():
        write_report(report, scores, questions, outcome, examples)
    return scores
