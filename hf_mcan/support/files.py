"""Writing that a kill or a full disk cannot leave half done."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .errors import InputError

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath] | None
PARTIAL = ".partial"


def as_paths(paths: Paths) -> list[Path]:
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def writing(target: StrPath) -> Iterator[None]:
    """safetensors and torch report a full disk with errors of their own."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):
            raise
        raise OSError(f"Cannot write to {target}. Is the disk full? ({error})") from error


@contextmanager
def whole_file(target: StrPath) -> Iterator[Path]:
    """Yield a temporary path, which becomes `target` once it is written."""
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with writing(target):
            yield draft
        flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def whole_folder(target: StrPath, last: str = "config.json") -> Iterator[Path]:
    """Yield a draft folder and then move its files into `target`, ending with the one that loading starts from."""
    target = Path(target)
    draft = target / PARTIAL
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with writing(target):
            yield draft
        files = sorted((file for file in draft.rglob("*") if file.is_file()), key=lambda file: file == draft / last)
        for file in files:
            flush(file)
        (target / last).unlink(missing_ok=True)
        for file in files:
            destination = target / file.relative_to(draft)
            destination.parent.mkdir(exist_ok=True)
            file.replace(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def holds_files(folder: Path) -> bool:
    """Whether anything but abandoned drafts is there."""
    if folder.is_file():
        raise InputError(f"{folder} is a file, and the output must be a folder.")
    return any(file.is_file() and PARTIAL not in str(file.relative_to(folder)) for file in folder.rglob("*"))


def check_unused(folder: StrPath, overwrite: bool) -> None:
    if holds_files(Path(folder)) and not overwrite:
        raise InputError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


def write_text(target: StrPath, text: str) -> None:
    with whole_file(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(target: StrPath, value: Any, indent: int | None = 2) -> None:
    write_text(target, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(file: StrPath, **options: Any) -> Any:
    return json.loads(Path(file).read_bytes().decode("utf-8-sig"), **options)
