"""Writing that a kill or a full disk cannot leave half done."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression
from safetensors import SafetensorError

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath] | None
PARTIAL = ".partial"


def as_paths(paths: Paths) -> list[Path]:
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def writing(target: StrPath) -> Iterator[None]:
    """Name the target and not its draft. safetensors and torch report a full disk with errors of their own."""
    try:
        yield
    except OSError as error:
        if PARTIAL not in str(error.filename):
            raise
        raise OSError(error.errno, f"Cannot write to {target}: {error.strerror}") from error
    except (SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):
            raise
        raise OSError(f"Cannot write to {target}. Is the disk full? ({error})") from error


@contextmanager
def whole_file(target: StrPath, like: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which becomes `target` once it is written.

    It gets the mode and group of `like`. If that is the target itself, it also keeps its links.
    """
    file = Path(target).resolve() if like == target else Path(target)
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    with writing(target):
        draft.touch()
        try:
            old = (like if like and like.exists() else draft).stat()
            draft.chmod(0o600)
            yield draft
            flush(draft)
            with suppress(OSError, AttributeError):  # not on Windows, and only to a group of the user's
                os.chown(draft, -1, old.st_gid)
            draft.chmod(old.st_mode)
            if like != target or old.st_nlink == 1:
                draft.replace(file)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        if draft.exists():  # a rename would part hard links; if the copy fails, the draft stays
            flush(shutil.copyfile(draft, file))
            draft.unlink()


def write_text(target: StrPath, text: str) -> None:
    with whole_file(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(target: StrPath, value: object, indent: int | None = 2) -> None:
    write_text(target, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def opened(file: StrPath, mode: str = "rb", **options: object) -> Any:
    """To read, through any compression that its name ends in."""
    return LocalFileSystem().open(str(Path(file).absolute()), mode, compression="infer", **options)


def uncompressed(file: Path) -> Path:
    return file.with_suffix("") if infer_compression(file.name) else file


def read_json(file: StrPath, **options: Any) -> Any:
    with opened(file) as stream:
        return json.loads(stream.read(), **options)
