"""Which column plays which role, and what its cells mean."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..support.errors import InputError, check_choice, listing
from .references import References, Votes

# For each role, its usual names in lower case without punctuation. The first that is present wins.
USUAL_NAMES = {
    "question_id": ["questionid", "qid", "qaid", "questionindex", "id"],
    "question": ["question", "questions", "questiontext", "query", "sent", "prompt", "text", "q"],
    "image": [
        *("image", "imagepath", "imagefile", "imagename", "imagefilename", "img", "imgpath", "imgname", "imgfile"),
        *("filename", "filepath", "file", "path", "picture", "photo"),
    ],
    "image_id": ["imageid", "imgid", "imageindex"],
    "answers": ["answers"],
    "answer": ["answer", "multiplechoiceanswer", "answertext", "ans", "label", "target", "a"],
    "answer_scores": ["answerscores"],
    "answer_type": ["answertype"],
    "question_type": ["questiontype"],
    "split": ["split"],
    "group": [],
}


class Columns:
    """Matches a table's column names to roles. `chosen` maps a role to the name that the user gave for it."""

    def __init__(self, chosen: Mapping[str, str] | None) -> None:
        self.chosen = dict(chosen or {})
        for role in self.chosen:
            check_choice(role, USUAL_NAMES, "column role")

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in names:
            by_key.setdefault(_key(name), []).append(name)
        roles = {role: by_key[_key(name)] for role, name in self.chosen.items() if _key(name) in by_key}
        # A group is usually a column with another role too, such as the image.
        taken = {_key(name) for role, name in self.chosen.items() if role != "group"}
        for role, usual in USUAL_NAMES.items():
            replaced = role in self.chosen or (role == "answers" and "answer" in self.chosen)
            if not replaced and (found := [key for key in usual if key in by_key and key not in taken]):
                roles[role] = by_key[found[0]]
        return roles

    def is_header(self, names: Iterable[str]) -> bool:
        roles = self.match(names)
        return "question" in roles and ("image" in roles or "image_id" in roles)

    def assign(self, names: list[str], source: object) -> dict[str, str]:
        roles = self.match(names)
        for role, name in self.chosen.items():
            # Test files have no answers and need no groups.
            if role not in roles and role not in ("answer", "answers", "group"):
                raise InputError(f"{source} has no column {name!r}. It has {listing(names, 30)}.")
        if not self.is_header(names):
            role = "image" if "question" in roles else "question"
            raise InputError(f"{source} has no {role} column among {listing(names, 30)}. Pass --column {role}=NAME.")
        for role, candidates in roles.items():
            if len(candidates) > 1 and self.chosen.get(role) not in candidates:
                raise InputError(
                    f"{source} has several {role} columns: {listing(candidates)}. Pass --column {role}=NAME."
                )
        return {role: found[0] if len(found) == 1 else self.chosen[role] for role, found in roles.items()}


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def as_text(value: Any) -> str | None:
    """A cell without its outer spaces, or None if it is empty."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text, not {str(value)[:80]}")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def as_answers(value: Any, may_be_list: bool) -> list[str]:
    """The references in a cell: one, a list of texts or of records, or such a list written out in a text cell."""
    if may_be_list and isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value.strip())
    elif isinstance(value, dict):
        value = value.get("answer", value.get("text", value))
    if not isinstance(value, list):
        return [] if (text := as_text(value)) is None else [text]
    texts = [one.strip() if isinstance(one, str) else _answer_in(one) for one in value]
    # An annotator's empty answer still counts as one of ten.
    return texts if isinstance(References.of(texts), Votes) and any(texts) else [text for text in texts if text]


def as_scores(value: Any, answers: int) -> list[float]:
    cells = _parse_list(value.strip()) if isinstance(value, str) else value
    scores = [float(as_text(cell) or "nan") for cell in (cells if isinstance(cells, list) else [cells])]
    if len(scores) != answers or not all(0 <= score <= 1 for score in scores):
        raise ValueError(f"{answers} answers need as many scores from 0 to 1, not {str(value)[:80]}")
    return scores


def _answer_in(item: Any) -> str:
    return as_text(item.get("answer", item) if isinstance(item, dict) else item) or ""


def _parse_list(text: str) -> list:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        pass
    try:
        # Python would join NumPy's ['a' 'b'] into one answer.
        if not re.search(r"""['"]\s+['"]""", text):
            return list(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError):
        pass
    raise ValueError(f'cannot read the answers {text[:80]}. Write them as ["a", "b"]')
