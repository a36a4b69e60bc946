"""Replacing the files that we saved in a folder, all together."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import PARTIAL, StrPath, flush, writing


@contextmanager
def whole_folder(target: StrPath, last: str, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a draft folder and then move its files into `target`, ending with the one that loading starts from.

    Old files that match the patterns of `replaces` go, and any others stay.
    """
    target = Path(target)
    draft = target / PARTIAL
    shutil.rmtree(draft, ignore_errors=True)
    with writing(target):
        draft.mkdir(parents=True)
        try:
            yield draft
            files = sorted((file for file in draft.rglob("*") if file.is_file()), key=lambda file: file == draft / last)
            for file in files:
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask
                flush(file)
            for old in (target / last, *matching(target, replaces)):
                old.unlink(missing_ok=True)
            for file in files:
                destination = target / file.relative_to(draft)
                destination.parent.mkdir(parents=True, exist_ok=True)
                file.replace(destination)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
