"""What was read, in a few lines."""

from collections.abc import Iterator
from typing import Any

from ..models.labels import label_key

BATCH_SIZE = 256  # rows of embedded pictures


def picture_keys(examples: Any) -> Iterator[Any]:
    """For each example, something that is equal where the picture is."""
    names = [name for name in ("image", "image_id") if name in examples.column_names]
    is_text = all(getattr(examples.features[name], "dtype", None) == "string" for name in names)
    for batch in examples.select_columns(names).with_format("arrow").iter(100_000 if is_text else BATCH_SIZE):
        for cells in zip(*(batch[name].to_pylist() for name in names), strict=True):
            cell = cells[0] or cells[-1]
            yield hash(cell["bytes"] or cell["path"]) if isinstance(cell, dict) else cell


def counts_of(examples: Any) -> dict[str, int]:
    names = [name for name in ("answer", "choices") if name in examples.column_names]
    table = examples.select_columns(names).with_format("arrow")[:]
    return {
        "questions": len(table),
        "pictures": len(set(picture_keys(examples))),
        "answers": len(set(map(label_key, table["answer"].drop_null().unique().to_pylist()))),
        "unanswered": table["answer"].null_count,
        "multiple_choice": len(table) - table["choices"].null_count if "choices" in names else 0,
    }


def what_was_read(examples: Any) -> str:
    counts = counts_of(examples)
    parts = ["{questions:,} questions about {pictures:,} pictures, with {answers:,} different answers"]
    parts += ["{multiple_choice:,} are multiple choice"] * bool(counts["multiple_choice"])
    parts += ["{unanswered:,} have no answer"] * bool(counts["unanswered"])
    return f"{examples.info.description}\n{'; '.join(parts).format(**counts)}."
