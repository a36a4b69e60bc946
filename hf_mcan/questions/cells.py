"""What a cell means."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from .references import References, Votes

SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}
# What pandas, NumPy and JSON write for a list, a tuple, a set or an object.
_WRITTEN_OUT = re.compile(r"""\[\s*([-\d\s.,]*|['"{\[].*)\]|\{\s*['"].*\}|\(['"].*,.*\)|(array|tensor)\(.*\)""", re.S)
_PACKED_SCORES = re.compile(r"([^\W\d][^:=;,|]*[:=] ?(0\.\d+|1\.0+)\s*[;,|]?\s*)+")  # red:0.9;blue:0.3
_SCORE = r"(?:[01](?:\.\d*)?|\.\d+)"
_OFA_ANSWER = re.compile(rf"\s*({_SCORE})\|!\+(.+)")  # 0.6|!+dog, with && between several
# Such as 0.6:dog, dog=0.6 or dog (0.6).
_SCORED = re.compile(rf"{_SCORE} ?[:=|]+ ?[^\W\d].*|.*\S ?(?:[:=|]+ ?{_SCORE}|[(\[]{_SCORE}[)\]])")
_ARRAY = re.compile(r"(?:array|tensor)\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
_ITEM = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*)"""
TEXT_KEYS = ("answer", "text", "choices", "answers", "ids", "labels")
SCORE_KEYS = ("weights", "scores")


def as_text(value: object) -> str | None:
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


def as_answers(value: object, may_be_list: bool) -> tuple[list[str], list | None]:
    """The references in a cell and any scores: one, a list of texts or records, or an object that holds them."""
    answers, scores = _references(_unpacked(value.strip(), may_be_list) if isinstance(value, str) else value)
    # pandas writes a column of counts so, if it has a gap.
    return [one[:-2] if one.endswith(".0") and one[:-2].isdecimal() else one for one in answers], scores


def _unpacked(text: str, may_be_list: bool) -> Any:
    if "|!+" in text:
        scored = [_OFA_ANSWER.fullmatch(part) for part in text.split("&&")]
        if all(scored):
            return [{"answer": one[2], "score": one[1]} for one in scored if one]
    if _has_packed_scores(text):
        raise ValueError(f'the answer {text[:80]!r} has scores packed in it. Write them as {{"red": 0.9}}')
    if not (text[-1:] in ("]", "}", ")") and _WRITTEN_OUT.fullmatch(text) or (may_be_list and text[:1] == "[")):
        return text
    value = parsed(text)
    if not may_be_list and isinstance(value, list) and len(value) > 1 and not re.search("['\"]", text):
        raise ValueError(
            f'the answer {text[:80]} is an array. Write it as ["{text[:80]}"] if it is one answer, or pass --column '
            "answers=NAME if it is several"
        )
    return value


def _has_packed_scores(text: str) -> bool:
    if text.startswith(("[", "{")) or len(text) >= 2000:
        return False
    if "|!+" in text or (":" in text[:200] and _PACKED_SCORES.fullmatch(text)):
        return True
    if not re.search(r"\.\d", text):  # whole numbers alone may be times or ratios
        return False
    splits = ([part.strip() for part in text.split(mark) if part.strip()] for mark in ("&&", ";", ",", "|", "\n"))
    return any(len(parts) > 1 and all(map(_SCORED.fullmatch, parts)) for parts in splits)


def _references(value: object) -> tuple[list[str], list | None]:
    if isinstance(value, dict):
        if _are_scores(value):
            return [str(answer).strip() for answer in value], list(value.values())
        key = next((key for key in TEXT_KEYS if key in value), None)
        if key is None:
            raise ValueError(f"the answer {str(value)[:80]} is an object with none of the keys {', '.join(TEXT_KEYS)}")
        scores = next((value[key] for key in SCORE_KEYS if key in value), None)
        if scores:
            return list(map(_answer_in, value[key])), scores
        value = value[key]
    if not isinstance(value, list):
        return [] if (one := as_text(value)) is None else [one], None
    texts = [one.strip() if isinstance(one, str) else _answer_in(one) for one in value]
    if value and all(isinstance(one, dict) and "score" in one for one in value):
        return texts, [one["score"] for one in value]
    # An annotator's empty answer still counts as one of ten.
    return texts if isinstance(References.of(texts), Votes) and any(texts) else [text for text in texts if text], None


def _are_scores(cell: dict) -> bool:
    """From answer to score. One of our keys may be an answer too, but alone it holds the answer."""
    is_named = len(cell) == 1 and cell.keys() & set(TEXT_KEYS)
    pattern = r"0|1|[01]\.\d+" if cell.keys() & set(TEXT_KEYS) else r"[-\d.e]+"
    return not is_named and all(re.fullmatch(pattern, str(value)) for value in cell.values())


def as_scores(value: object, answers: int) -> list[float]:
    cells = parsed(value.strip()) if isinstance(value, str) and "[" in value else value
    scores = [float(as_text(cell) or "nan") for cell in (cells if isinstance(cells, list) else [cells])]
    if len(scores) != answers or not all(0 <= score <= 1 for score in scores):
        raise ValueError(f"{answers} answers need as many scores from 0 to 1, not {str(value)[:80]}")
    return scores


def _answer_in(item: object) -> str:
    held = (item[key] for key in TEXT_KEYS[:2] if key in item) if isinstance(item, dict) else iter(())
    return as_text(next(held, item)) or ""


def parsed(text: str) -> Any:
    """A list or a dict that is written out in a text cell, as JSON or as Python prints it."""
    with suppress(ValueError):
        return json.loads(text, parse_int=str, parse_float=str)
    plain = _ARRAY.sub(r"\1", text)
    if re.fullmatch(rf"\[\s*{_ITEM}(\s+{_ITEM})+\s*\]", plain):  # NumPy's ['a' 'b'], which Python would join
        plain = f"[{', '.join(re.findall(_ITEM, plain))}]"
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(re.sub(r"\}\s+\{", "}, {", plain))
        return sorted(value) if isinstance(value, set) else list(value) if isinstance(value, tuple) else value
    raise ValueError(f'cannot read the list or object {text[:80]}. Write it as JSON, such as ["a", "b"]')
