"""`extract`: images, or other programs' feature files, into a feature store of the user's own."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder
from ..processing.regions import Regions
from ..questions.image_files import IMAGE_SUFFIXES, file_id, pictures_in
from ..questions.readers.streams import is_stream, whole
from ..support.devices import AUTO, Device, choose_device
from ..support.errors import InputError, listing
from ..support.files import Paths, StrPath, as_paths
from ..support.outputs import check_writable
from ..support.runtime import agreed, is_main_process, logger, my_share, progress, wait_for_everyone
from .cache import file_digest
from .encoding import (
    Source,
    cache_thumbnails,
    encode_into,
    hash_images,
    report_problems,
    undecoded_images,
    unreadable_features,
)
from .feature_files import collision
from .matching import encoded_from, features_digest, picture_stores
from .opening import encoder_settings_of, file_holding, load_regions, open_features
from .store import HEADER, FeatureStore, Origin

if TYPE_CHECKING:
    from datasets import Dataset


def extract(
    source: "Paths | Dataset",
    output: StrPath,
    *,
    encoder: str | None = None,
    grid: int | None = None,
    image_size: int | None = None,
    feature_width: int | None = None,
    skip_missing: bool = False,
    overwrite: bool = False,
    device: Device = AUTO,
) -> FeatureStore:
    """Put images, or other programs' feature files, into a feature store. A second run adds what is new or changed.

    Args:
        source: Images or folders of them, a `Dataset` or `IterableDataset` with an `image` column, or anything that
            `load_regions` opens.
        output: The store's folder.
        encoder, grid, image_size: How to encode images; see `ImageEncoder.from_name`.
        feature_width: See `load_regions`.
        skip_missing: Leave out unreadable images and damaged rows instead of refusing.
        overwrite: Replace the features of another picture that has the same id.
    """
    check_writable(output, is_folder=True)
    source = whole(source) if is_stream(source) else source
    paths, embedded = _pictures_of(source) if hasattr(source, "column_names") else (as_paths(source), {})
    device = choose_device(device)
    pictures = [file for file in pictures_in(paths) if file.suffix.lower() in IMAGE_SUFFIXES]
    if not (pictures or embedded):
        if encoder is not None:
            raise InputError(f"There are no images in {listing(paths)} for the encoder {encoder}.")
        regions = load_regions(paths, width=feature_width, skip_broken=skip_missing)
        return _copy_features(regions, output, skip_missing, overwrite)
    if encoder is None and any(_holds_features(path) for path in paths):
        raise InputError(f"There are both images and feature files in {listing(paths)}. Give one kind, or --encoder.")

    files: dict[str, Any] = {}
    for file in pictures:
        key = file_id(file.name)
        if files.setdefault(key, file) != file:
            raise collision(key, files[key], file)
    image_encoder = ImageEncoder.from_name(encoder or DEFAULT_ENCODER, grid=grid, image_size=image_size).to(device)
    if Path(output, HEADER).exists():  # a store goes on as it began
        began = FeatureStore(output, mend=True).encoder_settings or {}
        image_encoder = image_encoder.in_half(began.get("half", False), began.get("int8", False))
    else:
        image_encoder = image_encoder.at_its_quickest()
    precision = image_encoder.precision
    logger.info(f"Device: {device}, {precision}.")
    store = FeatureStore.create(output, image_encoder.identity, image_encoder.to_dict(), True, precision)
    hashed = progress(files.items(), "Hashing", "images")
    digests = {key: file_digest(file) for key, file in hashed}
    origins = {key: Origin(digests[key], _path_from(store, file)) for key, file in files.items()}
    digests |= {key: key for key in embedded}
    origins = origins | {key: Origin(key) for key in embedded}
    files = files | embedded
    stale = agreed([key for key, origin in origins.items() if _is_stale(store, key, origin, overwrite)])
    broken = cache_thumbnails({digests[key]: file for key, file in files.items()})
    problems = {key: broken[digests[key]] for key in stale if digests[key] in broken}
    _leave_out(store, problems, skip_missing)
    encode_into(store, image_encoder, {key: files[key] for key in stale if key not in problems}, origins.get)
    return store


def _pictures_of(dataset: "Dataset") -> tuple[list[Path], dict[str, Source]]:
    """Its files, and its embedded pictures by their digests."""
    if "image" not in dataset.column_names:
        raise InputError(f"The data set has no column 'image'. It has {listing(dataset.column_names)}.")
    cells = (row["image"] or {} for row in undecoded_images(dataset))
    paths = dict.fromkeys(Path(one["path"]) for one in cells if one.get("path") and not one.get("bytes"))
    sources = hash_images(dataset, None)[1]
    return list(paths), {key: one for key, one in sources.items() if callable(one)}


def _holds_features(path: Path) -> bool:
    try:
        return bool(open_features(path))
    except InputError:  # a table of questions may also end in .tsv
        return False


def _path_from(store: FeatureStore, file: Path) -> str:
    """Relative, so that the store can move with its pictures and does not tell where they were."""
    folder = store.folder.resolve()
    file = file.parent.resolve() / file.name
    return Path(os.path.relpath(file, folder) if file.drive == folder.drive else file).as_posix()


def _is_stale(store: FeatureStore, key: str, origin: Origin, overwrite: bool) -> bool:
    """Whether the key must be written. A file that has changed is stale; another file with its name is refused."""
    if key not in store:
        return True
    entry = store.entries[key]
    if entry.digest != origin.digest and (entry.path is None or entry.path != origin.path) and not overwrite:
        other = (store.folder / origin.path).resolve() if origin.path else "the new one"
        raise InputError(
            f"{store.folder} already holds the id {key!r}, and {encoded_from(store, key)} had other bytes than "
            f"{other}. Choose another store, or pass --overwrite."
        )
    return entry.digest != origin.digest


def _leave_out(store: FeatureStore, problems: dict[str, str], skip: bool) -> None:
    report_problems(list(problems.values()), skip, f"{len(problems):,} images")
    if is_main_process() and problems.keys() & store.keys():
        store.remove(problems.keys())  # their old features are of other bytes


def _copy_features(regions: Mapping[str, Regions], output: StrPath, skip: bool, overwrite: bool) -> FeatureStore:
    problems = unreadable_features(regions, list(regions)) if skip else {}
    keys = [key for key in regions if key not in problems]
    if not keys:
        report_problems(list(problems.values()), False, "")
    store = FeatureStore.create(output, regions[keys[0]].encoder, encoder_settings_of(regions), mend=True)
    _leave_out(store, problems, skip)
    origins = {
        key: Origin(entry.digest, entry.path and _path_from(store, source.folder / entry.path))
        for source in picture_stores(regions)
        for key, entry in source.entries.items()
    }
    # Pictures are checked before anything is written, and feature files as they are read.
    unchanged = {key for key, origin in origins.items() if not _is_stale(store, key, origin, overwrite)}

    def path_of(key: str) -> str:
        return _path_from(store, file_holding(regions, key))

    def changed() -> Iterator[tuple[str, Regions, Origin]]:
        for key in progress(my_share(agreed([key for key in keys if key not in unchanged])), "Copying", "images"):
            origin = origins.get(key) or Origin(features_digest(image := regions[key]), path_of(key))
            if _is_stale(store, key, origin, overwrite):
                yield key, regions[key] if key in origins else image, origin

    store.add(changed())
    wait_for_everyone()
    store.refresh()
    return store
