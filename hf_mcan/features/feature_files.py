"""What the readers of other programs' feature files share."""

import math
import pickle
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..processing.regions import Regions, grid_boxes
from ..support.errors import InputError, reading

MAX_CELLS = 2**24  # for one image; 100 regions of 2,048 are 204,800


class FeatureFile(Mapping[str, Regions]):
    """A lazy mapping that keeps only where each image is. No file stays open, so loader workers can share it."""

    def __init__(self) -> None:
        self.places: dict[str, Any] = {}

    @abstractmethod
    def read(self, place: Any) -> Regions: ...

    def __getitem__(self, key: str) -> Regions:
        place = self.places[key]
        with reading(f"the features of image {key} in {place[0]}"):
            try:
                return self.read(place)
            except InputError as error:  # `Regions` does not know which file it was made from
                raise ValueError(error) from error

    def __contains__(self, key: object) -> bool:
        return key in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def check_cells(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise ValueError(f"an array of shape {tuple(shape)} is over the limit of {MAX_CELLS:,} cells for one image")


def detected(features: np.ndarray, boxes: np.ndarray | None = None, size: Sequence[Any] | None = None) -> Regions:
    """Regions from pixel boxes and the image's (width, height). Without the size, pixel boxes cannot be scaled."""
    if boxes is not None and size is not None:
        if min(size) <= 0:
            raise ValueError(f"the image size {tuple(size)} is not positive")
        boxes = boxes[:, :4].astype(np.float32) / np.tile(np.array(size, np.float32), 2)
    elif boxes is not None and boxes.max(initial=0) > 1.01:
        boxes = None
    regions = Regions(features, boxes)
    if not np.isfinite(regions.features).all() or (boxes is not None and not np.isfinite(boxes).all()):
        raise ValueError("they hold NaN or infinite values")
    # Files of a fixed size fill up with rows of zeros, which the authors' code masks.
    count = len(features)
    while count > 1 and not features[count - 1].any():
        count -= 1
    return Regions(features[:count], None if boxes is None else boxes[:count]) if features[0:count].any() else regions


def from_map(cells: np.ndarray, width: int | None) -> Regions:
    """Regions from a feature map with its channels first or last."""
    first, _, last = cells.shape
    if first == width != last or (last != width and first > last):
        cells = cells.transpose(1, 2, 0)
    rows, columns, channels = cells.shape
    return Regions(cells.reshape(-1, channels), grid_boxes(rows, columns), (rows, columns))


class _DataUnpickler(pickle.Unpickler):
    """Builds containers, numbers and NumPy arrays, and calls nothing else."""

    _ALLOWED = {
        ("numpy", "ndarray"),
        ("numpy", "dtype"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.multiarray", "scalar"),
        ("numpy._core.numeric", "_frombuffer"),
        ("_codecs", "encode"),
        ("collections", "OrderedDict"),
    }

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read from pickles")
        return super().find_class(module, name)


def unpickle_data(stream: IO[bytes]) -> Any:
    return _DataUnpickler(stream, encoding="latin1").load()  # the encoding reads Python 2's files


def collision(key: str, first: Path | str, second: Path | str) -> InputError:
    return InputError(f"Both {first} and {second} hold the image id {key!r}. Ids must be unique.")
