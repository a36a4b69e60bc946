"""HDF5 files in BAN's fixed and adaptive layouts, and GQA's."""

from pathlib import Path
from typing import Any

import numpy as np

from ..processing.regions import Regions
from ..support.errors import InputError, listing, need, reading
from ..support.files import read_json
from .feature_files import FeatureFile, check_cells, detected, from_map, unpickle_data


def _open(file: Path) -> Any:
    return need("h5py", "hdf5").File(file, "r")


def _rows(dataset: Any, rows: int | slice) -> np.ndarray:
    check_cells((rows.stop - rows.start if isinstance(rows, slice) else 1, *dataset.shape[1:]))
    return dataset[rows]


class BANFeatures(FeatureFile):
    """`train36.hdf5` or `train.hdf5`, with `train36_imgid2idx.pkl` or `train_imgid2idx.pkl` beside it."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        index_file = file.with_name(f"{file.stem}_imgid2idx.pkl")
        with reading(file), _open(file) as content:
            if "image_features" not in content:
                raise InputError(f"{file} has no 'image_features'; it has {listing(list(content))}.")
            spans = content["pos_boxes"][:].tolist() if "pos_boxes" in content else None
            images = len(content["image_features"] if spans is None else spans)
        if not index_file.exists():
            raise InputError(f"{file} holds no image ids. Put {index_file.name} beside it.")
        with reading(index_file), index_file.open("rb") as stream:
            for image_id, row in unpickle_data(stream).items():
                if not 0 <= row < images:
                    raise InputError(
                        f"{index_file} puts image {image_id} in row {row}, and {file} has {images} images."
                    )
                self.places[str(image_id)] = file.absolute(), int(row) if spans is None else slice(*spans[row])

    def read(self, place: tuple[Path, int | slice]) -> Regions:
        file, rows = place
        with _open(file) as content:
            boxes = _rows(content["spatial_features"], rows)[:, :4] if "spatial_features" in content else None
            return detected(_rows(content["image_features"], rows), boxes, size=(1, 1))


class GQAFeatures(FeatureFile):
    """`gqa_objects_info.json` or `gqa_spatial_info.json`, with its numbered or merged `.h5` files beside it."""

    def __init__(self, info_file: Path) -> None:
        super().__init__()
        stem = info_file.name.removesuffix("_info.json")
        with reading(info_file):
            for image_id, info in read_json(info_file).items():
                name = f"{stem.removesuffix('_merged')}.h5" if "index" in info else f"{stem}_{info['file']}.h5"
                self.places[image_id] = info_file.absolute().with_name(name), info

    def read(self, place: tuple[Path, dict]) -> Regions:
        file, info = place
        row = info["index"] if "index" in info else info["idx"]
        with _open(file) as content:
            features = _rows(content["features"], row)
            if features.ndim == 3:
                return from_map(features, width=len(features))
            count = info["objectsNum"]
            return detected(features[:count], _rows(content["bboxes"], row)[:count], (info["width"], info["height"]))
