"""The stores in which every run keeps what frozen encoders gave, and how several processes fill one."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import constants

from ..models.onednn import fast_linear_layers
from ..processing.regions import Regions
from ..support.files import StrPath
from ..support.runtime import agreed, my_share, processes, progress
from .store import FeatureStore


def cache_for(identity: str) -> FeatureStore:
    """The shared store for one encoder's outputs, under `HF_MCAN_CACHE` or else the Hugging Face cache."""
    root = Path(os.environ.get("HF_MCAN_CACHE") or Path(constants.HF_HOME, "hf_mcan"))
    return FeatureStore.create(root / digest_of(identity.encode()), identity)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def file_digest(path: StrPath) -> str:
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def fill(
    store: FeatureStore,
    keys: Iterable[str],
    encode: Callable[[list[str]], Iterable[Regions]],
    unit: str,
    digest: Callable[[str], str | None] = lambda key: None,
) -> None:
    """Add `keys` to the store. Each process encodes its share, in order, and ends up seeing them all."""
    if share := my_share(agreed(list(keys))):
        encoded = progress(encode(share), "Encoding", unit, total=len(share))
        with encoded, fast_linear_layers(processes().device):
            store.add((key, regions, digest(key)) for key, regions in zip(share, encoded, strict=True))
    processes().wait_for_everyone()
    store.refresh()
