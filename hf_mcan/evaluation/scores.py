"""The score of one answer."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..models.answers import label_key
from ..questions.answers import agreement_score, normalize_answer, normalize_marks
from ..questions.references import References, Scored, Votes
from ..support.errors import InputError, check_choice

DEFAULT_VARIANT = "official-2021"
METRIC_PATH = str(Path(__file__).with_name("vqa_accuracy.py"))  # for `evaluate.load`

Comparable = tuple[str, Sequence[str]]


def _clean(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def _normal(answer: str) -> str:
    return normalize_answer(_clean(answer))


def _official_2021(prediction: str, references: Sequence[str]) -> Comparable:
    cleaned = [_clean(answer) for answer in references]
    return _lmms_eval(prediction, cleaned) if len(set(cleaned)) > 1 else (_clean(prediction), cleaned)


def _mcan_vqa(prediction: str, references: Sequence[str]) -> Comparable:
    return _normal(prediction), [normalize_marks(one) for one in references] if len(set(references)) > 1 else references


def _lmms_eval(prediction: str, references: Sequence[str]) -> Comparable:
    return _normal(prediction), [_normal(answer) for answer in references]


def _mmf(prediction: str, references: Sequence[str]) -> Comparable:
    first, *rest = (
        one.lower().replace(",", "").replace("?", "").replace("'s", " 's") for one in (prediction, *references)
    )
    return _lmms_eval(first, rest)


def _vizwiz(prediction: str, references: Sequence[str]) -> Comparable:
    return _normal(prediction), references


VARIANTS: dict[str, Callable[[str, Sequence[str]], Comparable]] = {
    DEFAULT_VARIANT: _official_2021,
    "mcan-vqa": _mcan_vqa,
    "mmf": _mmf,
    "lmms-eval": _lmms_eval,
    "vizwiz": _vizwiz,
}


def exact_match(prediction: str, references: Sequence[str]) -> float:
    return float(label_key(prediction) in map(label_key, references))


def vqa_score(prediction: str, references: Sequence[str], variant: str = DEFAULT_VARIANT) -> float:
    """The VQA accuracy of one answer, from 0 to 1, as the evaluator named by `variant` gives it.

    With one reference, which those evaluators always score 0, it is exact match.
    """
    check_choice(variant, VARIANTS, "score variant")
    if isinstance(references, str) or not len(references):
        raise InputError("The references must be a list of one or more answers.")
    if len(references) == 1:
        return exact_match(prediction, references)
    prediction, references = VARIANTS[variant](prediction, list(references))
    return agreement_score(references.count(prediction), len(references))


def question_score(prediction: str, answers: Sequence[str], variant: str = DEFAULT_VARIANT) -> float:
    references = References.of(answers)
    if isinstance(references, Votes):  # the evaluators differ in how they compare them
        return vqa_score(prediction, references, variant)
    matches = zip(map(references.key, references), references.weights(), strict=True)
    return references.credit(sum(weight for key, weight in matches if key == references.key(prediction)))


def metric_name(references: Sequence[Sequence[str]], variant: str) -> str:
    kinds = {type(References.of(answers)) for answers in references}
    names = {Votes: f"VQA accuracy ({variant})", Scored: "the answers' own scores", References: "exact match"}
    return " and ".join(name for kind, name in names.items() if kind in kinds)
