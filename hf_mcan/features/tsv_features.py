"""The bottom-up TSV (six columns) and LXMERT's (ten)."""

import base64
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..processing.regions import MAX_REGIONS, Regions
from ..questions.image_files import coco_id
from ..support.errors import InputError, listing
from ..support.runtime import logger, progress
from .feature_files import MAX_CELLS, FeatureFile, collision, detected

MAX_LINE_BYTES = MAX_CELLS * 4 * 4 // 3  # float32 in base64


class TSVFeatures(FeatureFile):
    """Opening reads through the files once, to find and measure each row."""

    def __init__(self, files: Iterable[Path], skip_broken: bool) -> None:
        super().__init__()
        self.width: int | None = None
        broken: dict[str, str] = {}
        for file in files:
            self._index(file.absolute(), broken)
        # The official files repeat their damaged rows, and then the whole copy serves.
        lost = [problem for key, problem in broken.items() if key not in self.places]
        if lost:
            if not skip_broken or not self.places:
                raise InputError(f"Damaged rows: {listing(lost)}. Pass --skip-missing to go on without those images.")
            logger.warning(f"Skipping damaged rows: {listing(lost)}")

    def _index(self, file: Path, broken: dict[str, str]) -> None:
        bar = progress(None, f"Indexing {file.name}", "B", total=file.stat().st_size, unit_scale=True)
        with file.open("rb", buffering=2**20) as stream, bar:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1):
                bar.update(len(line))
                if len(line) == MAX_LINE_BYTES:
                    raise InputError(f"{file}, line {number}: over the limit of {MAX_CELLS:,} cells for one image.")
                if line.isspace():
                    continue
                key = coco_id(line[:200].partition(b"\t")[0].decode("utf-8-sig", "replace").strip())
                try:
                    self._check(line)
                except ValueError as error:
                    broken[key] = f"{file.name}, line {number}, image {key}: {error}"
                    continue
                place = file, stream.tell() - len(line)
                if key in self.places and _line_at(self.places[key]).rstrip() != line.rstrip():
                    raise collision(key, self.places[key][0], f"{file}, line {number},")
                self.places[key] = place

    def _check(self, line: bytes) -> None:
        _, count, boxes, features = _split(line)
        width, remainder = divmod(_decoded_size(features), 4 * count)
        if _decoded_size(boxes) != 16 * count or remainder or not width or width != (self.width or width):
            raise ValueError(f"its cells do not hold {count} boxes and their features")
        self.width = width

    def read(self, place: tuple[Path, int]) -> Regions:
        size, count, *cells = _split(_line_at(place))
        boxes, features = (np.frombuffer(base64.b64decode(cell, validate=True), "<f4") for cell in cells)
        return detected(features.reshape(count, -1).copy(), boxes.reshape(count, 4), size)


def _line_at(place: tuple[Path, int]) -> bytes:
    with place[0].open("rb", buffering=2**18) as stream:
        stream.seek(place[1])
        return stream.readline()


def _split(line: bytes) -> tuple[tuple[int, int], int, bytes, bytes]:
    """The image's (width, height), the box count, and the two base64 cells."""
    cells = line.rstrip().split(b"\t")  # the csv module refuses cells this long
    if len(cells) not in (6, 10):
        raise ValueError(f"{len(cells)} columns, where a feature file has 6 or 10")
    first = int(cells[1])
    second = int(cells[2])
    count = int(cells[-3])
    if not 0 < count <= MAX_REGIONS:
        raise ValueError(f"{count:,} boxes, where the limit is 1 to {MAX_REGIONS:,}")
    # Python 3 ports of the extractor write b'...'.
    boxes, features = (cell[2:-1] if cell.startswith(b"b'") else cell for cell in cells[-2:])
    return (first, second) if len(cells) == 6 else (second, first), count, boxes, features


def _decoded_size(cell: bytes) -> int:
    if len(cell) % 4:
        raise ValueError("a cell is cut short")
    return len(cell) // 4 * 3 - cell[-2:].count(b"=")
