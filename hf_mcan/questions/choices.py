"""Multiple choice: a row's choices, and how a table's keys name the right one."""

import re
from collections.abc import Callable
from string import ascii_lowercase

from ..models.answers import label_key
from ..support.errors import InputError, check_choice, listing
from .cells import as_text, parsed

_LETTERED = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)  # B, (B), B. red

Choices = list[str | None]  # an empty one keeps its place until the key has been read


def as_choices(cell: object) -> Choices:
    if isinstance(cell, str):
        text = cell.strip()
        if text and text[0] not in "[{":
            raise ValueError(
                f'the choices {text[:80]!r} are not a list. Write them as ["a", "b"], or pass --column choices= to '
                "leave them out"
            )
        cell = parsed(text) if text else None
    if isinstance(cell, dict):
        cell = cell["text"] if isinstance(cell.get("text"), list) else [cell[mark] for mark in sorted(cell)]
    choices = [as_text(one) for one in cell] if isinstance(cell, list) else []
    lettered = [_LETTERED.fullmatch(one or "") for one in choices]
    if all(one and one[2] and one[1].lower() == mark for one, mark in zip(lettered, ascii_lowercase, strict=False)):
        return [one[2] if one else None for one in lettered]
    return choices


def _at(choices: Choices, place: int) -> str | None:
    return choices[place] if 0 <= place < len(choices) else None


def _by_text(key: str, choices: Choices) -> str | None:
    return next((one for one in choices if one and label_key(one) == label_key(key)), None)


def _by_letter(key: str, choices: Choices) -> str | None:
    found = _LETTERED.fullmatch(key)
    choice = found and _at(choices, ascii_lowercase.index(found[1].lower()))
    return choice if found and choice and label_key(found[2] or choice) == label_key(choice) else None


def _by_position(first: int) -> Callable[[str, Choices], str | None]:
    return lambda key, choices: _at(choices, int(float(key)) - first) if re.fullmatch(r"\d{1,3}(\.0)?", key) else None


KEYS = {"text": _by_text, "letter": _by_letter, "from-0": _by_position(0), "from-1": _by_position(1)}


def read_keys(rows: list[tuple[int, str, Choices]], kinds: list[str], first: int | None, name: str) -> tuple[str, list]:
    """The one of `kinds` that fits the key of every numbered row, and the right choices.

    `first` is the position of a first choice, if the table's form says so. It decides only where both would fit.
    """
    for kind in kinds:
        check_choice(kind, KEYS, "choice key")
    readings = {kind: [KEYS[kind](key, choices) for _, key, choices in rows] for kind in kinds}
    fitting = {kind: answers for kind, answers in readings.items() if None not in answers}
    if not fitting:
        nearest = min(readings, key=lambda kind: readings[kind].count(None))
        row, key, choices = rows[readings[nearest].index(None)]
        raise InputError(
            f"{name}, row {row}: the answer {key[:80]!r} is none of the choices {listing(list(filter(None, choices)))}"
            f", with the keys read as {nearest}. If these are not choices, pass --column choices= to leave them out."
        )
    if first is not None and f"from-{first}" in fitting:
        fitting.pop(f"from-{1 - first}", None)
    kind, answers = next(iter(fitting.items()))
    if any(other != answers for other in fitting.values()):
        raise InputError(f"The keys of {name} can be read as {' or '.join(fitting)}. Say which with --choice-key.")
    return kind, answers
