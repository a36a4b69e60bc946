"""Stores: folders of safetensors shards in fp16.

A shard appears whole or not at all, and lists its own contents, so there is no index to corrupt and several writers
need no lock. Where shards hold the same key, the newest wins.
"""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from ..formats.processors import upgraded_encoder
from ..processing.encoder import differ
from ..processing.regions import Regions
from ..support.errors import InputError, reading
from ..support.files import StrPath, read_json, write_json
from ..support.outputs import holds_files
from ..support.runtime import logger
from . import shards
from .shard_index import ShardIndex
from .shards import Entry

FORMAT_VERSION = 1
HEADER = "store.json"
SHARD_BYTES = 2**27
SHARD_SECONDS = 60  # the most work that a kill can lose

Item = TypeVar("Item")


class Origin(NamedTuple):
    """The picture that was encoded: the digest of its bytes and, from `extract`, its path relative to the store."""

    digest: str | None = None
    path: str | None = None


class Store(Mapping[str, Item]):
    """A lazy mapping.

    Args:
        mend: Remove whatever is damaged. It is for a writer that can make its items again.
        is_cache: Also read a shard's list only when one of its keys is looked up.
    """

    def __init__(self, folder: StrPath, mend: bool = False, is_cache: bool = False) -> None:
        self.is_cache = is_cache
        self.folder = Path(folder).absolute()
        self.mend = mend or is_cache
        with reading(self.folder / HEADER):
            header = read_json(self.folder / HEADER)
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"The store {folder} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hf_mcan."
                )
            self.identity: str | None = header["identity"]
            self.encoder_settings: dict | None = upgraded_encoder(header["encoder"])
            self.precision: str | None = header.get("precision")
        self.entries: Mapping[str, Entry] = {}
        self.refresh()

    @classmethod
    def create(
        cls,
        folder: StrPath,
        identity: str | None = None,
        encoder_settings: dict | None = None,
        mend: bool = False,
        precision: str | None = None,
        is_cache: bool = False,
    ) -> Self:
        """Open the store, making it if need be. One store holds one encoder's features."""
        folder = Path(folder)
        if not (folder / HEADER).exists():
            if holds_files(folder) and not (folder / HEADER).exists():  # another writer may just have made it
                raise InputError(f"{folder} is not empty and is not a feature store. Choose another folder.")
            write_header(folder, identity, encoder=encoder_settings, precision=precision)
        store = cls(folder, mend, is_cache)
        if differ(store.identity or "", identity or ""):
            held, given = (name or "feature files" for name in (store.identity, identity))
            raise InputError(f"The store {folder} holds features from {held}, not from {given}. Choose another folder.")
        if precision and store.precision not in (None, precision):
            logger.warning(f"The store {folder} began in {store.precision}, and what is added now is in {precision}.")
        return store

    def refresh(self) -> None:
        """See the shards that other writers have added."""
        if self.is_cache:
            self.entries = ShardIndex(self._shards(), self._entries_in)
        else:
            self.entries = {key: entry for file in self._shards() for key, entry in self._entries_in(file).items()}

    def _shards(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.safetensors"))

    def _entries_in(self, file: Path) -> dict[str, Entry]:
        with reading(file):
            return self._mended(file) if self.mend else shards.entries_of(file)

    def _mended(self, file: Path) -> dict[str, Entry]:
        try:
            entries = shards.entries_of(file)
            damaged = shards.damaged_keys(file, entries, self._is_encoded)
        except FileNotFoundError:  # another process has just removed it
            return {}
        except shards.DAMAGE:
            logger.warning(f"{file} is damaged. What it held will be made again.")
            file.unlink(missing_ok=True)
            return {}
        if damaged:
            logger.warning(f"{file} is damaged. {len(damaged):,} of its {len(entries):,} items will be made again.")
            shards.drop(file, entries, damaged, like=self.folder / HEADER)
        return {key: entry for key, entry in entries.items() if key not in damaged}

    @property
    def _is_encoded(self) -> bool:
        return self.identity is not None

    def _name(self, key: str) -> str:
        """What a shard lists the key as."""
        return key

    def _read(self, key: str) -> Regions:
        entry = self.entries[self._name(key)]
        features, boxes = shards.rows_of(entry)
        if not shards.is_sound(entry, features, boxes, self._is_encoded):
            shards.mark_unchecked(Path(entry.shard))
            advice = "Run the command again" if self.mend else "Run `hf-mcan extract` again"
            raise InputError(f"{entry.shard} is damaged. {advice}, and what was lost will be made again.")
        grid = (entry.grid[0], entry.grid[1]) if entry.grid else None
        if not len(features):
            return Regions(features, boxes, grid, self.identity)
        own_boxes = boxes if entry.has_boxes else None
        return Regions(features, own_boxes, grid, self.identity, entry.whole, digest=entry.digest)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._name(key) in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, items: Iterable[tuple[str, Item, Origin | None]]) -> None:
        """Write the items under their keys, a shard at a time."""
        # A cache's name says which encoder filled it, and so how wide it is.
        first = None if self.is_cache else next(iter(self.entries.values()), None)
        width = first and shards.rows_of(first)[0].shape[1]
        pending = []
        size = 0
        started = time.monotonic()
        for key, item, origin in items:
            regions = item if isinstance(item, Regions) else Regions(np.asarray(item))
            with np.errstate(over="ignore"):
                rows = regions.features.astype(np.float16)
            width = width or rows.shape[1]
            if rows.shape[1] != width:
                raise InputError(f"{key} has features of width {rows.shape[1]}, and the store's are {width} wide.")
            if not np.isfinite(rows).all():
                raise InputError(f"The features of {key} are not finite, or are beyond fp16's ±65,504.")
            pending.append((self._name(key), replace(regions, features=rows), origin or Origin()))
            size += rows.nbytes
            if size > SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                self._write_shard(pending)
                pending = []
                size = 0
                started = time.monotonic()
        if pending:
            self._write_shard(pending)
        self.refresh()

    def remove(self, keys: Collection[str]) -> None:
        """Only the shards' lists change, so no row moves under another reader."""
        names = set(map(self._name, keys))
        for file in self._shards():
            entries = self._entries_in(file)
            if entries.keys() & names:
                shards.drop(file, entries, names, like=self.folder / HEADER)
        self.refresh()

    def _write_shard(self, items: list[tuple[str, Regions, Origin]]) -> None:
        features = np.concatenate([one.features for _, one, _ in items])
        boxes = np.zeros((len(features), 4), np.float32)
        entries = {}
        start = 0
        for key, one, origin in items:
            stop = start + len(one.features)
            has_boxes = one.boxes is not None
            if has_boxes:
                boxes[start:stop] = one.boxes
            grid = list(one.grid) if one.grid else None
            checksum = shards.checksum_of(features[start:stop], boxes[start:stop])
            entries[key] = Entry("", start, stop, has_boxes, grid, *origin, one.whole, checksum)
            start = stop
        shards.write(self.folder, np.ascontiguousarray(features), boxes, entries, like=self.folder / HEADER)


def write_header(folder: Path, identity: str | None, **facts: object) -> None:
    write_json(folder / HEADER, {"format_version": FORMAT_VERSION, "identity": identity, "encoder": None} | facts)


class FeatureStore(Store[Regions]):
    """Pictures' regions."""

    def __getitem__(self, key: str) -> Regions:
        return self._read(key)


class ArrayStore(Store[np.ndarray]):
    """(rows, width) arrays, such as a question's states.

    A key may hold a question, so only its hash is saved, and iterating gives those hashes.
    """

    def _name(self, key: str) -> str:
        return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32]

    def __getitem__(self, key: str) -> np.ndarray:
        return self._read(key).features
