"""How much a model can answer unattended, in all and for each question of a checklist. Figures are in percent."""

import numpy as np

from ..features.joining import Questions
from ..models.abstention import CONFIDENCE, Ranked, Thresholds, promised_row, question_key, shortfall
from .summary import Outcome, Scores, commonest_answer, judged_rows, percent, references_of

DEFAULT_PRECISION = 95
FEWEST_TO_LIST = 10  # times that a question is asked
BY_QUESTION = "by_question"  # it quotes questions, and so is not saved with a model


def automation(promise: dict | None, questions: Questions, outcome: Outcome, precision: float | None = None) -> Scores:
    """`promised` says what the promise's thresholds give on these questions. `by_question` lists the recurring ones."""
    rows = judged_rows(questions)
    questions = questions.select(rows)
    outcome = outcome.select(rows)
    if promise is None and precision is None:
        return {"promised": None, BY_QUESTION: _by_question(questions, outcome, None)}
    row = promised_row(promise, precision or DEFAULT_PRECISION)
    assert promise is not None
    is_answered = _passes(Thresholds(promised=row["thresholds"]), questions, outcome)
    promised = {"precision": row["precision"], "confidence": CONFIDENCE} | _automated(outcome.scores, is_answered)
    promised["shortfall"] = shortfall(row, promise["questions"])
    return {"promised": promised, BY_QUESTION: _by_question(questions, outcome, is_answered)}


def _passes(thresholds: Thresholds, questions: Questions, outcome: Outcome) -> np.ndarray:
    best = map(Ranked, outcome.answers, outcome.confidence, outcome.open_confidence, outcome.unfamiliar)
    pairs = zip(best, questions.columns["question"], strict=True)
    return np.array([bool(thresholds.apply([one], question)) for one, question in pairs])


def _automated(earned: np.ndarray, is_answered: np.ndarray) -> Scores:
    accuracy = percent(earned[is_answered]) if is_answered.any() else None
    return {"automated": percent(is_answered), "automated_accuracy": accuracy}


def _by_question(questions: Questions, outcome: Outcome, is_answered: np.ndarray | None) -> list[Scores]:
    """The commonest first. A question's `floor` is what always giving its commonest answer scores."""
    texts = questions.columns["question"]
    references = references_of(questions)
    places: dict[str, list[int]] = {}
    for row, text in enumerate(texts):
        places.setdefault(question_key(text), []).append(row)
    listed = []
    for rows in sorted((own for own in places.values() if len(own) >= FEWEST_TO_LIST), key=len, reverse=True):
        _, floor = commonest_answer([references[row] for row in rows])
        figures = {
            "question": texts[rows[0]],
            "questions": len(rows),
            "accuracy": percent(outcome.scores[rows]),
            "floor": floor,
        }
        listed.append(figures if is_answered is None else figures | _automated(outcome.scores[rows], is_answered[rows]))
    return listed
