"""Opens any kind of ready-made regions."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..processing.regions import Regions
from ..questions.image_files import files_in
from ..support.errors import InputError
from ..support.files import Paths, as_paths
from .feature_files import collision
from .hdf5_features import BANFeatures, GQAFeatures
from .numpy_features import NumpyFeatures
from .store import HEADER, FeatureStore
from .tsv_features import TSVFeatures

NUMPY_SUFFIXES = {".npz", ".npy"}
_TSV_NAME = re.compile(r"[^.].*\.tsv(\.\d+)?", re.IGNORECASE)


def load_regions(paths: Paths, *, width: int | None = None, skip_broken: bool = False) -> Mapping[str, Regions]:
    """Open regions as a lazy mapping from image id to `Regions`.

    Args:
        paths: One or several of: a feature store; `.npz` or `.npy` files; a bottom-up or LXMERT `.tsv` with its
            numbered parts; BAN's `.hdf5`; GQA's `.h5`; or a folder of any of those.
        width: The width of a region, for `.npz` files whose orientation nothing else shows.
        skip_broken: Leave out damaged TSV rows instead of refusing the file.
    """
    parts = []
    for path in as_paths(paths):
        found = open_features(path, width, skip_broken)
        if not found:
            problem = "holds no features that can be read" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Features are a store, .npz, .npy, .tsv or HDF5 files.")
        parts += [(path, part) for part in found]
    if len(parts) == 1:
        return parts[0][1]
    owners: dict[str, Path] = {}
    for path, part in parts:
        shared = owners.keys() & part.keys()
        if shared:
            raise collision(min(shared), owners[min(shared)], path)
        owners |= dict.fromkeys(part, path)
    identities = {getattr(part, "identity", None) or "feature files" for _, part in parts}
    if len(identities) > 1:
        raise InputError(f"The features come from different encoders: {' and '.join(sorted(identities))}.")
    return ChainMap(*(part for _, part in parts))


def open_features(path: Path, width: int | None = None, skip_broken: bool = False) -> list[Any]:
    """A mapping for each kind of feature file at `path`."""
    if (path / HEADER).is_file():
        return [FeatureStore(path)]
    if path.is_dir():
        files = sorted(path.iterdir())
        arrays = list(files_in(path, NUMPY_SUFFIXES))
    else:
        numbered = re.compile(re.escape(path.name) + r"(\.\d+)?")
        files = sorted(file for file in path.parent.glob("*") if numbered.fullmatch(file.name))
        arrays = [file for file in files if file.suffix.lower() in NUMPY_SUFFIXES]
    hdf5 = [file for file in files if file.suffix.lower() in (".h5", ".hdf5")]
    gqa = {file: info for file in hdf5 if (info := _gqa_info(file))}
    parts = [
        NumpyFeatures(arrays, width),
        TSVFeatures([file for file in files if _TSV_NAME.fullmatch(file.name)], skip_broken),
        *(BANFeatures(file) for file in hdf5 if file not in gqa),
        *(GQAFeatures(info) for info in sorted(set(gqa.values()))),
    ]
    return [part for part in parts if part]


def _gqa_info(file: Path) -> Path | None:
    stem = re.sub(r"_\d+$", "", file.stem)
    names = [f"{stem}_merged_info.json"] * (stem == file.stem) + [f"{stem}_info.json"]
    return next((file.with_name(name) for name in names if file.with_name(name).exists()), None)


def parts_of(regions: Mapping[str, Regions]) -> list[Any]:
    return regions.maps if isinstance(regions, ChainMap) else [regions]


def stores_in(regions: Mapping[str, Regions]) -> list[FeatureStore]:
    return [part for part in parts_of(regions) if isinstance(part, FeatureStore)]


def file_holding(regions: Mapping[str, Regions], key: str) -> Path:
    part = next(part for part in parts_of(regions) if key in part)
    return part.folder if isinstance(part, FeatureStore) else part.places[key][0]


def encoder_settings_of(regions: Mapping[str, Regions]) -> dict | None:
    return next((store.encoder_settings for store in stores_in(regions) if store.encoder_settings), None)
