"""`.npz` and `.npy` files, one for each image."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..processing.regions import Regions
from ..questions.image_files import file_id
from .feature_files import FeatureFile, check_cells, collision, detected, from_map, unpickle_data

FEATURE_KEYS = ("x", "features", "feature", "feat", "feats", "image_feat", "image_feature", "image_features", "arr_0")
BOX_KEYS = ("bbox", "boxes", "bboxes")
COUNT_KEYS = ("num_bbox", "num_boxes")
WIDTH_KEYS = ("image_w", "img_w", "image_width", "width")
HEIGHT_KEYS = ("image_h", "img_h", "image_height", "height")
KNOWN_KEYS = {*FEATURE_KEYS, *BOX_KEYS, *COUNT_KEYS, *WIDTH_KEYS, *HEIGHT_KEYS}
USUAL_WIDTHS = (2048, 1024)
INFO = "_info.npy"


class NumpyFeatures(FeatureFile):
    def __init__(self, files: Iterable[Path], width: int | None) -> None:
        super().__init__()
        self.width = width
        for file in files:
            if not file.name.endswith(INFO):
                key = file_id(file.name)
                if key in self.places:
                    raise collision(key, self.places[key][0], file)
                self.places[key] = (file.absolute(),)

    def read(self, place: tuple[Path]) -> Regions:
        [file] = place
        is_archive = file.suffix.lower() == ".npz"
        fields = _read_archive(file) if is_archive else _read_npy(file)
        features = _first(fields, FEATURE_KEYS)
        boxes = _first(fields, BOX_KEYS)
        if features is None:
            raise ValueError(f"it has none of the keys {', '.join(FEATURE_KEYS)}")
        if features.ndim > 2 and len(features) == 1:
            features = features[0]
        if features.ndim == 3:
            return from_map(features, self.width)
        if features.ndim != 2:
            raise ValueError(f"the features have the shape {features.shape}, not (regions, width)")
        count = _first(fields, COUNT_KEYS) if boxes is None else len(boxes)
        if is_archive and self._is_transposed(features.shape, count, has_count_key="num_bbox" in fields):
            features = features.T
        size = _first(fields, WIDTH_KEYS), _first(fields, HEIGHT_KEYS)
        return detected(features, boxes, None if any(side is None for side in size) else [side.item() for side in size])

    def _is_transposed(self, shape: tuple[int, ...], count: Any, has_count_key: bool) -> bool:
        """mcan-vqa saves (width, regions) and others (regions, width), under the same key."""
        rows, columns = shape
        if rows != columns:
            if count is not None:
                if count not in shape:
                    raise ValueError(f"features of shape {shape} do not fit its {count} boxes")
                return bool(count == columns)
            for width in (self.width, *USUAL_WIDTHS):
                if width in shape:
                    return width == rows
        elif not has_count_key:  # only the two writers with `num_bbox` disagree
            return False
        raise ValueError(
            f"cannot tell which axis of {shape} is the regions. Add the boxes as 'bbox', give --feature-width, or save "
            "(regions, width) as .npy"
        )


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((np.asarray(fields[key]) for key in keys if fields.get(key) is not None), None)


def _read_archive(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        return {key: _read_array(archive.open(name)) for key, name in members.items() if key in KNOWN_KEYS}


def _read_npy(file: Path) -> dict[str, Any]:
    """MMF keeps the boxes in a pickled dict beside the features, or everything in one such dict."""
    fields: dict[str, Any] = {}
    for part in (file.with_name(file.stem + INFO), file):
        if part is file or part.exists():
            array = _read_array(part.open("rb"))
            fields |= array.item() if array.dtype == object else {"x": array}
    return fields


def _read_array(stream: IO[bytes]) -> np.ndarray:
    """As `np.load`, but the size is checked before anything is unpacked, and pickles give only data."""
    with stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        check_cells(shape)
        if dtype.hasobject:
            return np.asarray(unpickle_data(stream))
        if dtype.kind not in "fiub":
            raise ValueError(f"it holds {dtype} values, not numbers")
        stream.seek(0)
        return npy.read_array(stream)
