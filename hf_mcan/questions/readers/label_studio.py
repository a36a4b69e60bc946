"""Label Studio's full JSON export. Its CSV and JSON-MIN exports are plain tables."""

from collections.abc import Iterator
from typing import Any

from ..columns import Columns
from .nested import is_numbered

VALUE_KEYS = ("text", "choices", "number", "rating")


def is_export(content: list, columns: Columns) -> bool:
    first = content[0] if content and isinstance(content[0], dict) else {}
    return isinstance(first.get("data"), dict) and isinstance(first.get("annotations"), list)


def tasks(content: list, columns: Columns) -> Iterator[dict]:
    """A task's data, with a column for each control. A lone control holds the answers, whatever its name."""
    given = [_values(task) for task in content]
    names = list(dict.fromkeys(name for own in given for name in own))
    is_unnamed = len(names) == 1 and not columns.match(names) and "answer" not in columns.chosen
    for task, own in zip(content, given, strict=True):
        # `answer1` belongs to `q1`, even if nobody has filled in `answer2`.
        is_paired = all(map(is_numbered, names)) and "question" not in columns.match(task["data"])
        cells = {"answer" if is_unnamed and not is_paired else name: own.get(name, []) for name in names}
        yield (
            {"id": task.get("id")}
            | task["data"]
            | {name: one[0] if len(one) == 1 else one or None for name, one in cells.items()}
        )


def _values(task: dict) -> dict[str, list]:
    """Of all the annotators. A model's `predictions` are not answers."""
    found: dict[str, list] = {}
    for result in (result for one in task["annotations"] if not one.get("was_cancelled") for result in one["result"]):
        value: Any = next((result["value"][key] for key in VALUE_KEYS if key in result.get("value", {})), None)
        if value is not None:
            found.setdefault(result.get("from_name") or "answer", []).extend(
                value if isinstance(value, list) else [value]
            )
    return found
