"""`evaluate`: scores a saved model on labelled questions."""

from functools import partial
from typing import Any, Unpack

from ..answering.answerer import Answerer
from ..features.joining import DataOptions
from ..questions.splits import FOR_SCORING, labelled, rows_for
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import public_names
from ..support.devices import AUTO, Device
from ..support.errors import check_choice
from ..support.files import StrPath
from ..support.runtime import is_main_process
from ..support.table_files import check_table_name, write_table
from .report import write_report
from .scores import DEFAULT_VARIANT, VARIANTS
from .summary import Outcome, judged_rows, question_results, summarize


def evaluate(
    model: Any,
    data: Any,
    *,
    variant: str = DEFAULT_VARIANT,
    report: StrPath | None = None,
    device: Device = AUTO,
    results: StrPath | None = None,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Return the scores, in percent, that `hf-mcan evaluate --json` prints.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        variant: Whose VQA accuracy to use on ten-answer data.
        report: Also write a self-contained HTML page here.
        results: Also write a table of each question's prediction, and what it earned.
    """
    check_choice(variant, VARIANTS, "score variant")
    answerer = Answerer.load(model, device)
    check_table_name(results)
    checked = labelled if data_options.get("split") else partial(rows_for, FOR_SCORING)
    questions, examples = answerer.read(data, data_options, checked, report, results, with_rows=report is not None)
    outcome = Outcome.of(answerer, questions, variant)
    scores = summarize(answerer, questions, outcome, variant)
    scores |= overlap_of([(Fingerprints.load(answerer.folder), questions)])
    if report is not None and is_main_process():
        title = f"{public_names(answerer.folder or 'A model in memory')[0]} on {', '.join(public_names(data))}"
        judged = judged_rows(questions)
        write_report(report, scores, answerer, questions.select(judged), outcome.select(judged), examples, title)
    if results is not None and is_main_process():
        write_table(results, question_results(questions, outcome.answers, outcome.scores))
    return scores
