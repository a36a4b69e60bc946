"""The stores in which every run keeps what frozen encoders gave, and how several processes fill one."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from huggingface_hub import constants

from ..models.onednn import fast_linear_layers
from ..processing.encoder import HALF, FrozenEncoder
from ..processing.pictures import format_of
from ..support.files import StrPath
from ..support.runtime import agreed, my_share, progress, wait_for_everyone
from .store import Origin, Store, write_header

Kind = TypeVar("Kind", bound=Store)


def cache_folder(identity: str, maker: FrozenEncoder | None = None) -> Path:
    """Each precision of the `maker` has its own."""
    name = f"{identity} in {maker.precision}" if maker and maker.rounding == HALF else identity
    return cache_root() / digest_of(name.encode())


def cache_root() -> Path:
    return Path(os.environ.get("HF_MCAN_CACHE") or Path(constants.HF_HOME, "hf_mcan"))


def cache_folders() -> list[Path]:
    """The stores. The user may keep other things beside them."""
    return sorted(one for one in cache_root().glob("*") if re.fullmatch("[0-9a-f]{32}", one.name))


def cache_for(identity: str, kind: type[Kind], maker: FrozenEncoder | None = None) -> Kind:
    """The shared store for one encoder's outputs, under `HF_MCAN_CACHE` or else the Hugging Face cache."""
    folder = cache_folder(identity, maker)
    try:
        store = kind.create(folder, identity, is_cache=True)
    except ValueError:  # the header is damaged or gone, and the folder's name says what it was
        write_header(folder, identity)
        store = kind(folder, is_cache=True)
    _keep_private(folder)
    return store


def _keep_private(folder: Path) -> None:
    """The cache is made from the user's pictures and questions. New shards take their mode from the header."""
    for path in [*cache_folders(), *folder.iterdir()]:
        with suppress(OSError):  # it is read-only, another user's, or just gone
            mode = path.stat().st_mode
            if mode & 0o077:
                path.chmod(mode & 0o700)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    digests = [hashlib.sha256(text.encode()).digest()[:8] for text in texts]
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def file_digest(picture: StrPath | bytes) -> str:
    """Of a picture's bytes, with the revision of their format's reader."""
    with io.BytesIO(picture) if isinstance(picture, bytes) else Path(picture).open("rb") as stream:
        kind = format_of(stream)
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32] + (kind.revision if kind else "")


def content_of(digest: str) -> str:
    """A picture stays the same picture when its reader is revised."""
    return digest[:32] if "+" in digest and re.fullmatch(r"[0-9a-f]{32}\+\w+", digest) else digest


def fill(
    store: Store,
    keys: Iterable[str],
    encode: Callable[[list[str]], Iterable],
    unit: str,
    device: torch.device,
    origin: Callable[[str], Origin | None] = lambda key: None,
) -> None:
    """Add `keys` to the store. Each process encodes its share, in order, and ends up seeing them all."""
    share = my_share(agreed(list(keys)))
    if share:
        encoded = progress(encode(share), "Encoding", unit, total=len(share))
        with encoded, fast_linear_layers(device):
            store.add((key, item, origin(key)) for key, item in zip(share, encoded, strict=True))
    wait_for_everyone()
    store.refresh()
