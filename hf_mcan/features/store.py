"""The feature store: a folder of safetensors shards in fp16.

A shard appears whole or not at all, and lists its own contents, so there is no index to corrupt and several writers
need no lock. Where shards hold the same key, the newest wins.
"""

import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..processing.regions import Regions
from ..support.errors import InputError, reading
from ..support.files import StrPath, holds_files, read_json, whole_file, write_json

FORMAT_VERSION = 1
HEADER = "store.json"
SHARD_BYTES = 2**27
SHARD_SECONDS = 60  # the most work that a kill can lose


class Entry(NamedTuple):
    shard: str
    start: int
    stop: int
    has_boxes: bool
    grid: list[int] | None
    digest: str | None  # of the image file that was encoded


@lru_cache(maxsize=4096)
def _open_shard(file: str, process: int) -> tuple[Any, Any]:
    """Handles are kept for each process and outside the store, which stays picklable and safe to fork."""
    shard = safe_open(file, framework="numpy")
    return shard.get_slice("features"), shard.get_slice("boxes")


class FeatureStore(Mapping[str, Regions]):
    """A lazy mapping from key to `Regions`."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).absolute()
        with reading(self.folder / HEADER):
            header = read_json(self.folder / HEADER)
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"The store {folder} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hf_mcan."
                )
            self.identity: str | None = header["identity"]
            self.encoder_settings: dict | None = header["encoder"]
        self.entries: dict[str, Entry] = {}
        self.refresh()

    @classmethod
    def create(cls, folder: StrPath, identity: str | None = None, encoder_settings: dict | None = None) -> Self:
        """Open the store, making it if need be. One store holds one encoder's features."""
        folder = Path(folder)
        if not (folder / HEADER).exists():
            if holds_files(folder) and not (folder / HEADER).exists():  # another writer may just have made it
                raise InputError(f"{folder} is not empty and is not a feature store. Choose another folder.")
            header = {"format_version": FORMAT_VERSION, "identity": identity, "encoder": encoder_settings}
            write_json(folder / HEADER, header)
        store = cls(folder)
        if store.identity != identity:
            held, given = (name or "feature files" for name in (store.identity, identity))
            raise InputError(f"The store {folder} holds features from {held}, not from {given}. Choose another folder.")
        return store

    def refresh(self) -> None:
        """See the shards that other writers have added."""
        for file in sorted(self.folder.glob("[!.]*.safetensors")):
            with reading(file), safe_open(file, framework="numpy") as shard:
                for key, *fields in json.loads(shard.metadata()["entries"]):
                    self.entries[key] = Entry(str(file), *fields)

    def __getitem__(self, key: str) -> Regions:
        entry = self.entries[key]
        features, boxes = _open_shard(entry.shard, os.getpid())
        rows = slice(entry.start, entry.stop)
        grid = (entry.grid[0], entry.grid[1]) if entry.grid else None
        if entry.start == entry.stop:  # safetensors cannot take an empty slice
            return Regions(np.zeros((0, features.get_shape()[1]), np.float16), np.zeros((0, 4)), grid, self.identity)
        return Regions(features[rows], boxes[rows] if entry.has_boxes else None, grid, self.identity)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, items: Iterable[tuple[str, Regions, str | None]]) -> None:
        """Write (key, regions, digest of the source) triples, a shard at a time."""
        width = self[next(iter(self))].features.shape[1] if self else None
        pending, size, started = [], 0, time.monotonic()
        for key, regions, digest in items:
            with np.errstate(over="ignore"):
                features = regions.features.astype(np.float16)
            width = width or features.shape[1]
            if features.shape[1] != width:
                raise InputError(f"{key} has features of width {features.shape[1]}, and the store's are {width} wide.")
            if not np.isfinite(features).all():
                raise InputError(f"The features of {key} are not finite, or are beyond fp16's ±65,504.")
            pending.append((key, Regions(features, regions.boxes, regions.grid), digest))
            size += features.nbytes
            if size > SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                self._write_shard(pending)
                pending, size, started = [], 0, time.monotonic()
        if pending:
            self._write_shard(pending)
        self.refresh()

    def _write_shard(self, items: list[tuple[str, Regions, str | None]]) -> None:
        features = np.concatenate([regions.features for _, regions, _ in items])
        boxes = np.zeros((len(features), 4), np.float32)
        entries, start = [], 0
        for key, regions, digest in items:
            stop = start + len(regions.features)
            if regions.boxes is not None:
                boxes[start:stop] = regions.boxes
            entries.append([key, start, stop, regions.boxes is not None, regions.grid, digest])
            start = stop
        with whole_file(self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.safetensors") as draft:
            tensors = {"features": np.ascontiguousarray(features), "boxes": boxes}
            save_file(tensors, draft, {"entries": json.dumps(entries)})
