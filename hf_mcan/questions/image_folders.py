"""The `imagefolder` layout of `datasets`, whose own loader would turn 007 into 7."""

from collections.abc import Callable
from pathlib import Path

from ..support.errors import InputError, listing
from .source import Records, Source

TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def metadata_files(source: Source) -> list[Path]:
    places = [f"{depth}{name}" for depth in ("", "*/", "*/*/") for name in TABLES]
    return sorted(file for place in places for file in source.path.glob(place)) if source.path.is_dir() else []


def read_image_folder(source: Source, read: Callable[[Source], Records]) -> Records:
    """A picture's split is the first of its folders that is named like one."""
    by_split: dict[str, list] = {}
    for file in metadata_files(source):
        for row, record in read(Source(file, source.columns)):
            [column, *_] = source.columns.match(record).get("image") or [""]
            path = file.parent.relative_to(source.path) / str(record.get(column) or "")
            record |= {column: path.as_posix()} if record.get(column) else {}
            splits = (name for part in path.parts[:-1] for name, usual in SPLITS.items() if part.lower() in usual)
            by_split.setdefault(next(splits, "train"), []).append((row, record))
    split = next((name for name, usual in SPLITS.items() if (source.split or "").lower() in usual), None)
    if len(by_split) == 1:
        [records] = by_split.values()
        if source.split is None or "split" in source.columns.match(records[0][1]):
            return records
    if split not in by_split:
        raise InputError(f"{source.name} has the splits {listing(by_split)}. Choose one with --split or --eval-split.")
    source.split = None
    return by_split[split]
