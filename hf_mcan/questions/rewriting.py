"""Examples as the records of a table that reads back as them."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..processing.pictures import suffix_of
from ..support.files import whole_file

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_SIZE = 256


def as_records(examples: "Dataset", table: Path) -> list[dict[str, Any]]:
    """Paths become relative to `table`, and embedded pictures are saved in a folder beside it."""
    has_several = (
        any(len(answers) > 1 for answers in examples["answers"][:]) or "answer_scores" in examples.column_names
    )
    left_out = ["answer"] * (not any(examples["answer"][:]))
    if not has_several or "teacher_answers" in examples.column_names:  # `answer` says it all, and can be corrected
        left_out += [name for name in ("answers", "answer_scores") if name in examples.column_names]
    batches = examples.remove_columns(left_out).with_format("arrow").iter(BATCH_SIZE)
    return [
        record | {"image": _path_for(record["image"], table.absolute())} if record.get("image") else record
        for batch in batches
        for record in batch.to_pylist()
    ]


def _path_for(image: str | dict, table: Path) -> str:
    if isinstance(image, dict) and (content := image["bytes"]):
        file = table.parent / f"{table.stem}-images" / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix_of(content)}"
        if not file.exists():
            with whole_file(file) as draft:
                draft.write_bytes(content)
    else:
        file = Path(image["path"] if isinstance(image, dict) else image).absolute()
    return Path(
        os.path.relpath(file.parent.resolve() / file.name, table.parent.resolve())
        if file.drive == table.drive
        else file
    ).as_posix()
