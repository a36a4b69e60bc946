"""One file of a store: its rows, its list of entries, and the checksums of both.

A shard that has been checked gets the time in its name as its modification time. Any write changes that time, so a
store knows which shards to check again without reading the others.
"""

import json
import os
import time
import uuid
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from ..support.files import whole_file

DAMAGE = (SafetensorError, ValueError, KeyError, TypeError, AttributeError)  # what reading a damaged header raises
LISTS = ("entries", "details", "checksums")


class Entry(NamedTuple):
    shard: str
    start: int
    stop: int
    has_boxes: bool
    grid: list[int] | None
    digest: str | None
    path: str | None = None
    whole: int | None = None
    checksum: int | None = None  # a shard need not have them


def checksum_of(features: np.ndarray, boxes: np.ndarray) -> int:
    return zlib.crc32(features.tobytes(), zlib.crc32(boxes.tobytes()))


def _checksum_of_lists(metadata: dict[str, str]) -> str:
    return str(zlib.crc32("".join(metadata[name] for name in LISTS).encode()))


def write(folder: Path, features: np.ndarray, boxes: np.ndarray, entries: dict[str, Entry], like: Path) -> None:
    """Add a shard to the folder, with the permissions of `like`."""
    file = folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.safetensors"
    _save(file, {"features": features, "boxes": boxes}, entries, like)
    _mark_checked(file)


def drop(file: Path, entries: dict[str, Entry], keys: Collection[str], like: Path) -> None:
    """Take keys off the shard's list. Its rows stay where they are."""
    kept = {key: entry for key, entry in entries.items() if key not in keys}
    with suppress(FileNotFoundError):  # another process has just removed it
        if kept:
            _save(file, load_file(file), kept, like)
        else:
            file.unlink()


def _save(file: Path, tensors: dict[str, np.ndarray], entries: dict[str, Entry], like: Path) -> None:
    rows = [[key, one.start, one.stop, one.has_boxes, one.grid, one.digest] for key, one in entries.items()]
    details = {key: [one.path, one.whole] for key, one in entries.items() if (one.path, one.whole) != (None, None)}
    checksums = [one.checksum for one in entries.values()]
    metadata = dict(zip(LISTS, map(json.dumps, (rows, details, checksums)), strict=True))
    with whole_file(file, like) as draft:
        save_file(tensors, draft, metadata | {"checksum": _checksum_of_lists(metadata)})


def entries_of(file: Path) -> dict[str, Entry]:
    with safe_open(file, framework="numpy") as shard:
        metadata = shard.metadata()
        length = min(shard.get_slice(name).get_shape()[0] for name in ("features", "boxes"))
    if "checksum" in metadata and metadata["checksum"] != _checksum_of_lists(metadata):
        raise ValueError("its list of entries is damaged")
    rows = json.loads(metadata["entries"])
    details = json.loads(metadata.get("details", "{}"))
    checksums = json.loads(metadata["checksums"]) if "checksums" in metadata else [None] * len(rows)
    entries = {}
    previous_stop = 0
    for (key, start, stop, has_boxes, grid, digest), checksum in zip(rows, checksums, strict=True):
        if not previous_stop <= start <= stop <= length:
            raise ValueError("its list of entries is damaged")
        path, whole = details.get(key, (None, None))
        entries[key] = Entry(str(file), start, stop, has_boxes, grid, digest, path, whole, checksum)
        previous_stop = stop
    return entries


@lru_cache(maxsize=4096)
def _opened(file: str, process: int) -> safe_open:
    """Handles are kept for each process and outside the store, which stays picklable and safe to fork."""
    return safe_open(file, framework="numpy")


def rows_of(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """Its features and its boxes."""
    return _rows(_opened(entry.shard, os.getpid()), entry)


def _rows(shard: safe_open, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    features = shard.get_slice("features")
    if entry.start == entry.stop:  # safetensors cannot take an empty slice
        return np.zeros((0, features.get_shape()[1]), np.float16), np.zeros((0, 4), np.float32)
    rows = slice(entry.start, entry.stop)
    return features[rows], shard.get_slice("boxes")[rows]


def is_sound(entry: Entry, features: np.ndarray, boxes: np.ndarray, is_encoded: bool) -> bool:
    """Without a checksum only zeros can be told: an encoder gives no row of them, though a feature file may."""
    if entry.checksum is not None:
        return entry.checksum == checksum_of(features, boxes)
    if not is_encoded or not len(features):
        return True
    return bool(features.view(np.uint16).any(axis=1).all() and (boxes.any() or not entry.has_boxes))


def damaged_keys(file: Path, entries: dict[str, Entry], is_encoded: bool) -> set[str]:
    """The whole shard is read only if it has changed, or if its last entry shows that the disk has lost it."""
    with safe_open(file, framework="numpy") as shard:

        def is_damaged(key: str) -> bool:
            return not is_sound(entries[key], *_rows(shard, entries[key]), is_encoded)

        # A shard that cannot be marked would be read whole every time. Its items are still checked as they are used.
        is_checked = file.stat().st_mtime == _checked_time(file) or not os.access(file, os.W_OK)
        if is_checked and not any(map(is_damaged, list(entries)[-1:])):
            return set()
        damaged = set(filter(is_damaged, entries))
    if not damaged:
        _mark_checked(file)
    return damaged


def _checked_time(file: Path) -> int:
    """In even seconds, which every file system can hold, and earlier than any write."""
    nanoseconds = file.name.partition("-")[0]
    return int(nanoseconds) // (2 * 10**9) * 2 - 2 if nanoseconds.isdecimal() else 0


def _mark_checked(file: Path) -> None:
    with suppress(OSError):
        os.utime(file, (time.time(), _checked_time(file)))


def mark_unchecked(file: Path) -> None:
    with suppress(OSError):
        os.utime(file)
