"""Finding image files, and the ids that their names stand for."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from ..support.errors import InputError, listing

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
IMAGE_SUFFIXES |= {".dcm", ".dicom", ".heic", ".heif"}
URL = re.compile(r"(https?|s3|gs|azure-blob)://", re.IGNORECASE)
_UPLOADED = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before a name
_COCO_NAME = re.compile(r"COCO_[a-z]+\d{4}_(\d{12})(\..*)?")


def coco_id(name: str) -> str:
    """`COCO_val2014_000000000042.jpg` is "42". Any other name is unchanged."""
    found = _COCO_NAME.fullmatch(name)
    return str(int(found[1])) if found else name


def file_id(path: str | Path) -> str:
    return coco_id(PureWindowsPath(path).stem)  # a Windows path splits on both kinds of slash


def unpadded(name: str) -> str:
    """000042 is "42", and 0042.jpg is "42.jpg"."""
    return re.sub(r"^0+(?=\d+(\.\w+)?$)", "", name)


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS keeps names decomposed


def _as_uploaded(name: str) -> str:
    """What Label Studio keeps of a name: underscores for its spaces, and no brackets or other signs."""
    return re.sub(r"[^-\w.]", "", _UPLOADED.sub("", _name_key(name)).strip().replace(" ", "_"))


def files_in(folder: Path, suffixes: set[str]) -> Iterator[Path]:
    """Files at any depth, less the hidden ones that macOS and editors leave."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208  (a million `Path`s take a third of a gigabyte)
        if name.startswith("."):
            continue
        entry = folder / name
        if entry.suffix.lower() in suffixes:
            yield entry
        elif entry.is_dir() and not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
            yield from files_in(entry, suffixes)


def each_picture(paths: Iterable[Path]) -> Iterator[Path]:
    """Each folder's pictures, and each other path as it is."""
    return (file for path in paths for file in (files_in(path, IMAGE_SUFFIXES) if path.is_dir() else [path]))


def pictures_in(paths: Iterable[Path]) -> list[Path]:
    return list(each_picture(paths))


class ImageFinder:
    """Resolves a table's image cells against the `--images` folders and the table's own folder."""

    def __init__(self, folders: list[Path], beside: Path) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise InputError(f"The image folder {folder} does not exist.")
        self.folders = [folder.absolute() for folder in folders]
        self.beside = beside.absolute()

    @cached_property
    def _by_name(self) -> dict[str, set[Path]]:
        index: dict[str, set[Path]] = {}
        for folder in self.folders:
            for file in files_in(folder, IMAGE_SUFFIXES):
                for name in (file.name, file.stem, file_id(file.name)):
                    index.setdefault(_name_key(name), set()).add(file)
        return index

    @cached_property
    def _by_number(self) -> dict[str, set[Path]]:
        return self._by(unpadded)

    @cached_property
    def _by_uploaded_name(self) -> dict[str, set[Path]]:
        return self._by(_as_uploaded)

    def _by(self, respelt: Callable[[str], str]) -> dict[str, set[Path]]:
        index: dict[str, set[Path]] = {}
        for name, files in self._by_name.items():
            index.setdefault(respelt(name), set()).update(files)
        return index

    def find_all(self, cells: Iterable[str]) -> dict[Any, str]:
        """Each cell's file. Two paths from another machine are two pictures, so they cannot both be one file here."""
        paths = {cell: self._find(cell) for cell in dict.fromkeys(cells)}
        owners: dict[str, PureWindowsPath] = {}
        spellings: dict[tuple[str, str], str] = {}
        for cell, path in paths.items():
            if cell.isdecimal() and spellings.setdefault((path, unpadded(cell)), cell) != cell:
                raise InputError(f"The images {spellings[path, unpadded(cell)]} and {cell} would both be {path}.")
            foreign = _foreign(cell)
            if foreign and owners.setdefault(path, foreign) != foreign:
                raise InputError(
                    f"The images {owners[path]} and {cell} would both be {path}. Give --images the folder that holds "
                    "both of their folders."
                )
        return paths

    def _find(self, cell: str) -> str:
        """The file's path. For a missing file, the path where it was expected."""
        relative = cell.removeprefix("file://").replace("\\", "/")
        foreign = _foreign(cell)
        windows = foreign or PureWindowsPath(cell)
        forms = dict.fromkeys(
            [relative, unicodedata.normalize("NFC", relative), unicodedata.normalize("NFD", relative)]
        )
        tried = ([folder / form for folder in folders] for folders in (self.folders, [self.beside]) for form in forms)
        found = next(filter(None, (set(filter(os.path.isfile, paths)) for paths in tried)), set())
        # A relative path with folders is never matched by name alone: train/1.jpg is not val/1.jpg.
        if not found and (len(windows.parts) == 1 or foreign):
            name = _name_key(windows.name)
            files = self._by_name.get(name) or self._by_number.get(unpadded(name))
            if foreign and not files:
                name = _name_key(unquote(name))
                is_upload = _UPLOADED.match(name)
                files = self._by_uploaded_name.get(_as_uploaded(name)) if is_upload else self._by_name.get(name)
            named = {file: _shared_folders(file, windows) for file in files or ()}
            found = {file for file, shared in named.items() if shared == max(named.values())}
        if len(found) > 1 and len({file.resolve() for file in found}) > 1:
            raise InputError(f"The image {cell!r} could be any of {listing(sorted(found))}. Give its path.")
        if not found and URL.match(cell):
            raise InputError(
                f"The pictures are URLs, such as {cell[:200]}, and none is fetched. Download them under their names "
                "(`wget --input-file urls.txt --directory-prefix images`), and pass --images images."
            )
        return str(min(found) if found else (self.folders or [self.beside])[0] / relative)


def _foreign(cell: str) -> PureWindowsPath | None:
    """The path in a URL, or one from another machine: it is absolute, and its folder is not here."""
    if URL.match(cell) or "/local-files/?d=" in cell:
        return PureWindowsPath("/", unquote(URL.sub("", cell).split("?d=")[-1].partition("?")[0]))
    cell = cell.removeprefix("file://")
    path = PureWindowsPath(cell)
    return path if path.drive or (path.root and not Path(cell).parent.is_dir()) else None


def _shared_folders(file: Path, cell: PureWindowsPath) -> int:
    """How many of their innermost folders two paths have in common."""
    pairs = zip(reversed(file.parent.parts), reversed(cell.parent.parts), strict=False)
    return len(list(takewhile(lambda names: names[0].casefold() == names[1].casefold(), pairs)))
