"""`evaluate`: scores a saved model on labelled questions."""

from functools import partial
from typing import Unpack

from ..answering.predictor import Predictor
from ..features.joining import DataOptions, Questions
from ..models.abstention import promise_of, promised_row
from ..questions.examples import Data
from ..questions.splits import FOR_SCORING, labelled, rows_for
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import public_names
from ..saving.loading import GivenModel
from ..support.devices import AUTO, Device
from ..support.errors import check_choice
from ..support.files import StrPath
from ..support.runtime import is_main_process
from ..support.table_files import check_table_name, write_table
from .automation import automation
from .report import write_report
from .scores import DEFAULT_VARIANT, VARIANTS
from .summary import Outcome, Scores, interval_over_groups, judged_rows, percent, question_results, summarize

UNCHECKED = (
    "It could not be checked whether the model was trained on these questions or their pictures, and if it was, the "
    "score is too high. The check needs the model as `train` saved it, with its `.private` folder beside it."
)
ALL_KNOWN = "The model was trained on all of these pictures, so the score says nothing about new ones."


def evaluate(
    model: GivenModel,
    data: Data,
    *,
    variant: str = DEFAULT_VARIANT,
    report: StrPath | None = None,
    device: Device = AUTO,
    results: StrPath | None = None,
    precision: float | None = None,
    **data_options: Unpack[DataOptions],
) -> Scores:
    """Return the scores, in percent, that `hf-mcan evaluate --json` prints.

    `accuracy` is over all the questions. If the model was trained on some of their pictures, `new_pictures` has the
    score on the others.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        variant: Whose VQA accuracy to use on ten-answer data.
        report: Also write a self-contained HTML page here.
        results: Also write a table of each question's prediction, and what it earned.
        precision: Say how much is automated at this precision, in place of 95.
    """
    check_choice(variant, VARIANTS, "score variant")
    predictor = Predictor.load(model, device)
    check_table_name(results)
    promise = promise_of(predictor.model)
    if precision is not None:
        promised_row(promise, precision)  # it refuses one that cannot be asked for
    checked = labelled if data_options.get("split") else partial(rows_for, FOR_SCORING)
    questions, examples = predictor.read(data, data_options, checked, report, results, with_rows=report is not None)
    outcome = Outcome.of(predictor, questions, variant)
    scores = summarize(predictor, questions, outcome, variant)
    scores |= automation(promise, questions, outcome, precision)
    trained_on = Fingerprints.of(predictor.model)
    scores |= overlap_of([(trained_on, questions)])
    scores["new_pictures"] = None
    if scores["on_known_pictures"]:
        scores["new_pictures"] = _score_on_new_pictures(trained_on, questions, outcome)
        if scores["new_pictures"] is None:
            scores["cautions"].append(ALL_KNOWN)
    if not trained_on.is_complete:
        scores["cautions"].append(UNCHECKED)
    if report is not None and is_main_process():
        title = f"{public_names(predictor.folder or 'A model in memory')[0]} on {', '.join(public_names(data))}"
        judged = judged_rows(questions)
        write_report(report, scores, predictor, questions.select(judged), outcome.select(judged), examples, title)
    if results is not None and is_main_process():
        write_table(results, question_results(questions, outcome.answers, outcome.scores))
    return scores


def _score_on_new_pictures(trained_on: Fingerprints, questions: Questions, outcome: Outcome) -> Scores | None:
    """Where only a teacher has answered, `accuracy` is None here too, and the score is the `agreement`."""
    is_known = trained_on.knows_pictures(questions)
    rows = [row for row in judged_rows(questions) if not is_known[row]]
    if not rows:
        return None
    earned = outcome.scores[rows]
    interval = interval_over_groups(earned, questions.select(rows).groups())
    score = {"accuracy": percent(earned), "questions": len(rows), "interval_95": interval}
    if questions.is_taught.all():
        return score | {"accuracy": None, "agreement": percent(earned)}
    return score
