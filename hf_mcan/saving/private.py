"""What tells of a model's training rows is kept beside its folder, in `NAME.private/WEIGHTS_DIGEST`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..formats.folders import FINGERPRINTS_IN_MODEL
from ..support.files import StrPath, read_json
from ..support.folders import FolderFormat
from ..support.runtime import logger
from .history import RECORD

SUFFIX = ".private"
FINGERPRINTS = "fingerprints.safetensors"
PRIVATE = FolderFormat(FINGERPRINTS)


def recorded_weights(model: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        digest = read_json(model / RECORD)["weights"]
        return digest if str(digest).isalnum() else None
    return None


def private_folder(model: Path) -> Path:
    return Path(f"{model.resolve()}{SUFFIX}")


def find_fingerprints(model: StrPath | None) -> Path | None:
    """The digest of the model's weights finds them even after its folder is renamed."""
    if not model:
        return None
    places = [Path(model, FINGERPRINTS_IN_MODEL)]
    digest = recorded_weights(Path(model))
    if digest:
        own = private_folder(Path(model))
        places += [folder / digest / FINGERPRINTS for folder in (own, *sorted(own.parent.glob(f"*{SUFFIX}")))]
    return next(filter(os.path.exists, places), None)  # another user's cannot be entered


def save_private(model: Path, digest: str, write: Callable[[Path], None]) -> None:
    """The model is whole without them, so a place that cannot be written to does not lose the run."""
    folder = private_folder(model)
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        with PRIVATE.saving(folder / digest) as draft:
            write(draft)
    except OSError as error:
        logger.warning(f"The model is saved without its training fingerprints: {error}")


def discard_private(model: Path, digest: str | None) -> None:
    """Those of a model that was replaced, unless a copy of it lies beside it."""
    own = private_folder(model)
    with suppress(OSError):
        if digest and (own / digest).is_dir() and digest not in map(recorded_weights, own.parent.iterdir()):
            PRIVATE.remove(own / digest)
            PRIVATE.list_in(own / digest).unlink()
            (own / digest).rmdir()
