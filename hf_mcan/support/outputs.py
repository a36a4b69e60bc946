"""What an output may replace, checks made before the work starts, and the lock that gives a folder to one run."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError
from .files import PARTIAL, StrPath, sha256_of, whole_file, write_text
from .runtime import agreed, is_main_process

LOCK = f".lock{PARTIAL}"
NOTED = ".hf-mcan/{}.sha256"  # beside an output: its digest as we wrote it


def paths_among(*inputs: object) -> list[Path]:
    """The inputs that are paths, in lists or not. The others are in memory."""
    flat = (one for given in inputs for one in (given if isinstance(given, list | tuple) else [given]))
    return [Path(one) for one in flat if isinstance(one, str | os.PathLike)]


def check_spared(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Refuse to overwrite an input, or a file in an input folder, under whatever name or link."""
    for output in (Path(one) for one in outputs if Path(one).exists()):
        places = {_identity(place) for place in (output, *output.resolve().parents)}
        for given in inputs:
            if _identity(given) in places:
                raise InputError(f"{output} is the data or the model to be read ({given}). Write elsewhere.")


def _identity(path: StrPath) -> tuple[int, int] | None:
    with suppress(OSError):
        found = Path(path).stat()
        return found.st_dev, found.st_ino
    return None


def check_ours(*outputs: StrPath | None) -> None:
    """Refuse to replace a file, unless it is empty or still exactly as `own_file` wrote it."""
    for output in filter(Path.exists, paths_among(outputs)):
        file = output.resolve()
        noted = file.parent / NOTED.format(file.name)
        digests = noted.read_text().split() if noted.exists() else []
        if not file.is_file() or (file.stat().st_size and sha256_of(file) not in digests):
            raise InputError(
                f"{output} has been changed since hf-mcan wrote it, or is not its output. Choose another name, or move "
                "that file away."
            )


@contextmanager
def own_file(output: StrPath) -> Iterator[Path]:
    """`whole_file` for an output that the user names, and may edit."""
    file = Path(output).resolve()
    noted = file.parent / NOTED.format(file.name)
    is_noted = PARTIAL not in file.parent.name  # a folder's draft answers for its own files
    with whole_file(file, like=file) as draft:
        yield draft
        check_ours(output)
        digest = sha256_of(draft)
        if is_noted:  # a kill may leave either file
            write_text(noted, " ".join([digest, *map(sha256_of, filter(Path.exists, [file]))]))
    if is_noted:
        write_text(noted, digest)


def check_writable(target: StrPath, is_folder: bool = False) -> None:
    target = Path(target)
    if target.exists() and target.is_dir() != is_folder:
        found, wanted = ("file", "folder") if is_folder else ("folder", "file")
        raise InputError(f"{target} is a {found}, and the output must be a {wanted}.")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write to {target}: it is read-only.")
    nearest = next(place for place in [target] * is_folder + list(target.absolute().parents) if place.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {target}: {error.strerror}.") from error


def holds_files(folder: Path) -> bool:
    """Whether anything but a lock and abandoned drafts is there."""
    return any(file.is_file() and PARTIAL not in str(file.relative_to(folder)) for file in folder.rglob("*"))


def check_unused(folder: StrPath, overwrite: bool) -> None:
    if holds_files(Path(folder)) and not overwrite:
        raise InputError(f"{folder} is not empty. Choose another folder, or pass --overwrite.")


@contextmanager
def locked(file: Path, refusal: str) -> Iterator[None]:
    """The system frees the lock if the run is killed."""
    try:
        lock = FileLock(file, timeout=0, thread_local=False).acquire()
    except Timeout as error:
        raise InputError(refusal) from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and `filelock` removes it there
                file.unlink()


@contextmanager
def claimed(folder: StrPath, output: StrPath | None = None) -> Iterator[None]:
    """Hold a folder for this run alone. `output` is what the user knows it by, if that is not the folder."""
    folder = Path(folder)
    check_writable(folder, is_folder=True)
    refusal = f"Another run is writing to {output or folder}. Wait for it, or choose another output."
    with ExitStack() as stack:
        is_taken = False
        if is_main_process():
            if output or not folder.exists():
                stack.callback(_remove_if_empty, folder)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(folder / LOCK, refusal))
            except InputError:
                is_taken = True
        if agreed(is_taken):
            raise InputError(refusal)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
