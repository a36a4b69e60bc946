"""What was read, in a few lines."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..models.answers import label_key
from ..support.errors import listing
from .answers import NUMBERS

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_SIZE = 256  # rows of embedded pictures


def picture_keys(examples: "Dataset") -> Iterator[Any]:
    """For each example, something that is equal where the picture is."""
    names = [name for name in ("image", "image_id") if name in examples.column_names]
    is_text = all(getattr(examples.features[name], "dtype", None) == "string" for name in names)
    for batch in examples.select_columns(names).with_format("arrow").iter(100_000 if is_text else BATCH_SIZE):
        for cells in zip(*(batch[name].to_pylist() for name in names), strict=True):
            cell = cells[0] or cells[-1]
            yield hash(cell["bytes"] or cell["path"]) if isinstance(cell, dict) else cell


def counts_of(examples: "Dataset") -> dict[str, int]:
    names = [name for name in ("answer", "choices") if name in examples.column_names]
    table = examples.select_columns(names).with_format("arrow")[:]
    return {
        "questions": len(table),
        "pictures": len(set(picture_keys(examples))),
        "answers": len(set(map(label_key, table["answer"].drop_null().unique().to_pylist()))),
        "unanswered": table["answer"].null_count,
        "multiple_choice": len(table) - table["choices"].null_count if "choices" in names else 0,
    }


def spellings(examples: "Dataset") -> list[list[str]]:
    """Answers that are kept apart, and differ only in number words, articles, joins or the order of a list."""
    answers = examples.select_columns(["answer"]).with_format("arrow")[:]["answer"].drop_null().unique().to_pylist()
    groups: dict[frozenset[str], list[str]] = {}
    for answer in dict.fromkeys(map(label_key, answers)):
        items = frozenset(map(_bare, re.split(r";|, ", answer)))
        groups.setdefault(items, []).append(answer)
    return [group for group in groups.values() if len(group) > 1]


def _bare(answer: str) -> str:
    words = re.sub(r"(?<=[^\W\d])[_-](?=[^\W\d])|^ ?(an?|the) |!$", " ", answer).split()
    return re.sub(r"(?<=\D) | (?=\D)", "", " ".join(NUMBERS.get(one, one) for one in words))


def what_was_read(examples: "Dataset") -> str:
    counts = counts_of(examples)
    parts = ["{questions:,} questions about {pictures:,} pictures, with {answers:,} different answers"]
    parts += ["{multiple_choice:,} are multiple choice"] * bool(counts["multiple_choice"])
    parts += ["{unanswered:,} have no answer"] * bool(counts["unanswered"])
    alike = listing([" and ".join(map(repr, group)) for group in spellings(examples)], 5)
    note = f"\nThese count as different answers, and look like spellings of one: {alike}." * bool(alike)
    return f"{examples.info.description}\n{'; '.join(parts).format(**counts)}.{note}"
