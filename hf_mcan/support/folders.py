"""Folders that are saved whole. A save lists its files, so that the next one removes those and no others."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .errors import InputError, listing, reading
from .files import PARTIAL, StrPath, flush, read_json, sha256_of, write_json, writing
from .runtime import logger


@dataclass(frozen=True)
class FolderFormat:
    """
    Args:
        last: The file that loading starts from, which is removed first and written last.
        names: The files that a save may write.
        unlisted: Gives the files of a save that kept no list, if a folder holds one.
        misread: Files that no save writes, and that loading would read.
    """

    last: str
    names: Collection[str] = ()
    unlisted: Callable[[Path], Iterable[Path]] = lambda folder: ()
    misread: Collection[str] = ()

    def list_in(self, folder: Path) -> Path:
        return folder / f".saved-with-{Path(self.last).stem}.json"

    def files(self, folder: StrPath) -> list[Path]:
        """All that a save in `folder` may replace."""
        folder = Path(folder)
        return _files_in(folder, {*self._saved(folder), *self.names, *self.misread})

    def check_replaceable(self, folder: StrPath) -> None:
        if not self._saved(Path(folder)) and (theirs := [file.name for file in self.files(folder)]):
            raise InputError(
                f"{folder} holds {listing(theirs)}, which hf_mcan did not save and will not replace. "
                "Choose another folder."
            )

    @contextmanager
    def saving(self, folder: StrPath) -> Iterator[Path]:
        """Yield a draft folder, whose files then take the place of the last save's."""
        folder = Path(folder)
        draft = folder / PARTIAL
        shutil.rmtree(draft, ignore_errors=True)
        with writing(folder):
            draft.mkdir(parents=True)
            try:
                yield draft
                new = _digests(draft, (file for file in draft.rglob("*") if file.is_file()))
                for name in new:
                    (draft / name).chmod(draft.stat().st_mode & 0o666)  # safetensors' are private, whatever the umask
                    flush(draft / name)
                self.remove(folder)
                for file in _files_in(folder, {*new, *self.misread}):
                    _set_aside(file)
                write_json(self.list_in(folder), new)
                for name in sorted(new, key=lambda name: name == self.last):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).replace(folder / name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def remove(self, folder: Path) -> None:
        """The last save's files. One that has changed since is kept under another name."""
        if not self.list_in(folder).exists():  # listed first, so that a kill leaves none that is unknown
            write_json(self.list_in(folder), _digests(folder, _files_in(folder, self._saved(folder))))
        saved = self._saved(folder)
        for file in sorted(_files_in(folder, saved), key=lambda file: file != folder / self.last):
            if _digests(folder, [file]).items() <= saved.items():
                file.unlink()
            else:
                _set_aside(file)
            with suppress(OSError):
                for parent in file.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()

    def _saved(self, folder: Path) -> dict[str, str | None]:
        file = self.list_in(folder)
        if not file.exists():
            return {one.relative_to(folder).as_posix(): None for one in self.unlisted(folder)}
        with reading(file):
            return dict(read_json(file))


def _files_in(folder: Path, names: Iterable[str]) -> list[Path]:
    """A list may come from someone else, so a name that leads out of the folder does not count."""
    files = (folder / name for name in sorted(names) if not Path(name).is_absolute() and ".." not in Path(name).parts)
    return [file for file in files if file.is_file() and file.parent.resolve().is_relative_to(folder.resolve())]


def _digests(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    return {file.relative_to(folder).as_posix(): sha256_of(file) for file in sorted(files)}


def _set_aside(file: Path) -> None:
    kept = next(one for n in count(1) if not (one := file.with_name(f"{file.name}.{n}.bak")).exists())
    file.rename(kept)
    logger.warning(f"{file} is not as hf_mcan saved it, so it is kept as {kept.name}.")
