"""The `imagefolder` layout of `datasets`, whose own loader would turn 007 into 7."""

from collections.abc import Callable
from pathlib import Path

from ..splits import USUAL_SPLITS
from .source import Records, Source

TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def metadata_files(source: Source) -> list[Path]:
    places = [f"{depth}{name}" for depth in ("", "*/", "*/*/") for name in TABLES]
    return sorted(file for place in places for file in source.path.glob(place)) if source.path.is_dir() else []


def read_image_folder(source: Source, read: Callable[[Source], Records]) -> Records:
    """Unless the table says otherwise, a picture's split is the first of its folders that is named like one."""
    found = []
    for file in metadata_files(source):
        for row, record in read(Source(file, source.columns, encoding=source.encoding)):
            [column, *_] = source.columns.match(record).get("image") or [""]
            path = file.parent.relative_to(source.path) / str(record.get(column) or "")
            record |= {column: path.as_posix()} if record.get(column) else {}
            found.append((row, record, next(filter(None, map(USUAL_SPLITS.get, map(str.lower, path.parts))), None)))
    is_split = source.split or any(split for *_, split in found)
    for row, record, split in found:
        is_open = is_split and "split" not in source.columns.match(record)
        yield row, record | {"split": split or "train"} if is_open else record
