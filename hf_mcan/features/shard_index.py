"""Finds a key among a cache's shards without reading their lists, which for a million pictures would take seconds."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..support.files import whole_file
from .shards import Entry


def index_file(shard: Path) -> Path:
    return shard.with_name(f".{shard.stem}.keys.npy")


def _hashes(keys: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<i8")


class ShardIndex(Mapping[str, Entry]):
    """Beside each shard are its keys' hashes. A shard's own list is read only once one of them is looked up.

    The list has the last word, so a lost or outdated file of hashes costs time and nothing else.
    """

    def __init__(self, shards: list[Path], entries_in: Callable[[Path], dict[str, Entry]]) -> None:
        self.shards = shards
        self.entries_in = entries_in
        self.entries: dict[str, Entry] = {}  # of the shards that have been read
        self.unread = set(range(len(shards)))
        hashes = [self._hashes_in(number) for number in range(len(shards))]
        joined = np.concatenate([_hashes([]), *hashes])
        order = joined.argsort(kind="stable")
        self.hashes = joined[order]
        self.owners = np.repeat(np.arange(len(shards), dtype=np.int32), list(map(len, hashes)))[order]

    def _hashes_in(self, number: int) -> np.ndarray:
        shard = self.shards[number]
        with suppress(OSError, ValueError, EOFError):
            return np.load(index_file(shard)).astype("<i8").ravel()
        hashes = np.sort(_hashes(self._read(number)))
        with suppress(OSError):  # the cache is read-only, or the shard is gone
            shard.stat()
            with whole_file(index_file(shard), like=shard) as draft, draft.open("wb") as stream:
                np.save(stream, hashes)
        return hashes

    def _read(self, number: int) -> dict[str, Entry]:
        entries = self.entries_in(self.shards[number])
        self.entries |= entries
        self.unread.discard(number)
        return entries

    def __getitem__(self, key: str) -> Entry:
        if key not in self.entries and self.unread:
            [wanted] = _hashes([key])
            start = self.hashes.searchsorted(wanted, "left")
            stop = self.hashes.searchsorted(wanted, "right")
            for number in sorted(self.unread.intersection(self.owners[start:stop].tolist())):
                self._read(number)
        return self.entries[key]

    def __iter__(self) -> Iterator[str]:
        for number in sorted(self.unread):
            self._read(number)
        return iter(self.entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)
