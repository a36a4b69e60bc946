"""Stores: folders of safetensors shards in fp16.

A shard appears whole or not at all, and lists its own contents, so there is no index to corrupt and several writers
need no lock. Where shards hold the same key, the newest wins.
"""

import json
import os
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from ..processing.regions import Regions
from ..support.errors import InputError, reading
from ..support.files import StrPath, read_json, whole_file, write_json
from ..support.outputs import holds_files
from ..support.runtime import logger

FORMAT_VERSION = 1
HEADER = "store.json"
SHARD_BYTES = 2**27
SHARD_SECONDS = 60  # the most work that a kill can lose

Item = TypeVar("Item")


class Origin(NamedTuple):
    """The picture that was encoded: the digest of its bytes and, from `extract`, its path relative to the store."""

    digest: str | None = None
    path: str | None = None


class Entry(NamedTuple):
    shard: str
    start: int
    stop: int
    has_boxes: bool
    grid: list[int] | None
    digest: str | None
    path: str | None = None
    whole: int | None = None


@lru_cache(maxsize=4096)
def _open_shard(file: str, process: int) -> tuple[Any, Any]:
    """Handles are kept for each process and outside the store, which stays picklable and safe to fork."""
    shard = safe_open(file, framework="numpy")
    return shard.get_slice("features"), shard.get_slice("boxes")


class Store(Mapping[str, Item]):
    """A lazy mapping. With `mend`, for a writer that can make its items again, a damaged shard is removed."""

    def __init__(self, folder: StrPath, mend: bool = False) -> None:
        self.folder, self.mend = Path(folder).absolute(), mend
        with reading(self.folder / HEADER):
            header = read_json(self.folder / HEADER)
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"The store {folder} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hf_mcan."
                )
            self.identity: str | None = header["identity"]
            self.encoder_settings: dict | None = header["encoder"]
            self.precision: str | None = header.get("precision")
        self.entries: dict[str, Entry] = {}
        self.refresh()

    @classmethod
    def create(
        cls,
        folder: StrPath,
        identity: str | None = None,
        encoder_settings: dict | None = None,
        mend: bool = False,
        precision: str | None = None,
    ) -> Self:
        """Open the store, making it if need be. One store holds one encoder's features."""
        folder = Path(folder)
        if not (folder / HEADER).exists():
            if holds_files(folder) and not (folder / HEADER).exists():  # another writer may just have made it
                raise InputError(f"{folder} is not empty and is not a feature store. Choose another folder.")
            write_header(folder, identity, encoder=encoder_settings, precision=precision)
        store = cls(folder, mend)
        if store.identity != identity:
            held, given = (name or "feature files" for name in (store.identity, identity))
            raise InputError(f"The store {folder} holds features from {held}, not from {given}. Choose another folder.")
        if precision and store.precision not in (None, precision):
            logger.warning(f"The store {folder} began in {store.precision}, and what is added now is in {precision}.")
        return store

    def refresh(self) -> None:
        """See the shards that other writers have added."""
        self.entries = {key: entry for file in self._shards() for key, entry in self._entries_in(file).items()}

    def _shards(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.safetensors"))

    def _entries_in(self, file: Path) -> dict[str, Entry]:
        with reading(file):
            try:
                with safe_open(file, framework="numpy") as shard:
                    metadata = shard.metadata()
            except (SafetensorError, FileNotFoundError):  # another process may just have removed it
                if not self.mend:
                    raise
                logger.warning(f"{file} is damaged. What it held will be made again.")
                file.unlink(missing_ok=True)
                return {}
            details = json.loads(metadata.get("details", "{}"))
            rows = json.loads(metadata["entries"])
            return {key: Entry(str(file), *fields, *details.get(key, ())) for key, *fields in rows}

    def _read(self, key: str) -> Regions:
        entry = self.entries[key]
        features, boxes = _open_shard(entry.shard, os.getpid())
        rows = slice(entry.start, entry.stop)
        grid = (entry.grid[0], entry.grid[1]) if entry.grid else None
        if entry.start == entry.stop:  # safetensors cannot take an empty slice
            return Regions(np.zeros((0, features.get_shape()[1]), np.float16), np.zeros((0, 4)), grid, self.identity)
        return Regions(features[rows], boxes[rows] if entry.has_boxes else None, grid, self.identity, entry.whole)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, items: Iterable[tuple[str, Item, Origin | None]]) -> None:
        """Write the items under their keys, a shard at a time."""
        width = self._read(next(iter(self))).features.shape[1] if self else None
        pending, size, started = [], 0, time.monotonic()
        for key, item, origin in items:
            regions = item if isinstance(item, Regions) else Regions(np.asarray(item))
            with np.errstate(over="ignore"):
                rows = regions.features.astype(np.float16)
            width = width or rows.shape[1]
            if rows.shape[1] != width:
                raise InputError(f"{key} has features of width {rows.shape[1]}, and the store's are {width} wide.")
            if not np.isfinite(rows).all():
                raise InputError(f"The features of {key} are not finite, or are beyond fp16's ±65,504.")
            pending.append((key, replace(regions, features=rows), origin or Origin()))
            size += rows.nbytes
            if size > SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                self._write_shard(pending)
                pending, size, started = [], 0, time.monotonic()
        if pending:
            self._write_shard(pending)
        self.refresh()

    def remove(self, keys: Collection[str]) -> None:
        """Only the shards' lists change, so no row moves under another reader."""
        for file in self._shards():
            if (entries := self._entries_in(file)).keys() & keys:
                _save_shard(file, load_file(file), {key: entry for key, entry in entries.items() if key not in keys})
        self.refresh()

    def _write_shard(self, items: list[tuple[str, Regions, Origin]]) -> None:
        features = np.concatenate([one.features for _, one, _ in items])
        boxes = np.zeros((len(features), 4), np.float32)
        entries, start = {}, 0
        for key, one, origin in items:
            stop = start + len(one.features)
            if has_boxes := one.boxes is not None:
                boxes[start:stop] = one.boxes
            entries[key] = Entry("", start, stop, has_boxes, list(one.grid) if one.grid else None, *origin, one.whole)
            start = stop
        file = self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.safetensors"
        _save_shard(file, {"features": np.ascontiguousarray(features), "boxes": boxes}, entries)


def write_header(folder: Path, identity: str | None, **facts: Any) -> None:
    write_json(folder / HEADER, {"format_version": FORMAT_VERSION, "identity": identity, "encoder": None} | facts)


def _save_shard(file: Path, tensors: dict[str, np.ndarray], entries: dict[str, Entry]) -> None:
    rows = [[key, one.start, one.stop, one.has_boxes, one.grid, one.digest] for key, one in entries.items()]
    details = {key: [one.path, one.whole] for key, one in entries.items() if (one.path, one.whole) != (None, None)}
    with whole_file(file) as draft:
        save_file(tensors, draft, {"entries": json.dumps(rows), "details": json.dumps(details)})


class FeatureStore(Store[Regions]):
    """Pictures' regions."""

    def __getitem__(self, key: str) -> Regions:
        return self._read(key)


class ArrayStore(Store[np.ndarray]):
    """(rows, width) arrays, such as a question's states."""

    def __getitem__(self, key: str) -> np.ndarray:
        return self._read(key).features
