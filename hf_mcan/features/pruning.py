"""`cache`: what the cache holds, and making it smaller."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ..support.errors import InputError
from ..support.files import read_json
from .cache import cache_folder, cache_folders, cache_root
from .copies import THUMBNAILS
from .shard_index import index_file
from .store import HEADER

GIGABYTE = 10**9
SHARDS = "[!.]*.safetensors"


class StoreSize(TypedDict):
    holds: str
    bytes: int


class CacheContents(TypedDict):
    folder: str
    stores: list[StoreSize]
    freed_bytes: int


def cache(*, prune_to: float | None = None) -> CacheContents:
    """What the cache holds, largest first.

    Args:
        prune_to: First delete the oldest encodings until at most so many gigabytes of them are left. The thumbnails
            stay, since they are how a copy of a training picture is recognised.
    """
    if prune_to is not None and not prune_to >= 0:
        raise InputError(f"The cache can be pruned to 0 GB or more, not {prune_to}.")
    freed = 0 if prune_to is None else _prune(prune_to * GIGABYTE)
    stores = [StoreSize(holds=_identity(one), bytes=sum(map(_size, one.glob(SHARDS)))) for one in cache_folders()]
    stores = sorted((store for store in stores if store["bytes"]), key=lambda store: -store["bytes"])
    return CacheContents(folder=str(cache_root()), stores=stores, freed_bytes=freed)


def _prune(most_bytes: float) -> int:
    folders = [folder for folder in cache_folders() if folder != cache_folder(THUMBNAILS)]
    shards = [shard for folder in folders for shard in folder.glob(SHARDS)]
    kept = 0
    freed = 0
    for shard in sorted(shards, key=lambda one: one.name, reverse=True):  # a name begins with its time
        size = _size(shard)
        if freed or kept + size > most_bytes:
            shard.unlink(missing_ok=True)
            index_file(shard).unlink(missing_ok=True)
            freed += size
        else:
            kept += size
    return freed


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):  # another process has just removed it
        return file.stat().st_size
    return 0


def _identity(folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(read_json(folder / HEADER)["identity"])
    return "a damaged store"
