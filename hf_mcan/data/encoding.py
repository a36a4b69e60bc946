"""Encodes images into a feature store, each one once."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ..errors import InputError, listing
from ..files import Paths, StrPath, as_paths
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder
from ..processing.pictures import read_picture
from ..processing.regions import Regions
from ..runtime import gathered, logger, processes, progress
from .feature_files import collision
from .features import load_regions, open_features
from .image_files import IMAGE_SUFFIXES, file_id, files_in
from .store import FeatureStore

READ_AHEAD = 64


def cache_for(identity: str) -> FeatureStore:
    """The shared store for one encoder's outputs, under `HF_MCAN_CACHE` or else the Hugging Face cache."""
    root = Path(os.environ.get("HF_MCAN_CACHE") or Path(constants.HF_HOME, "hf_mcan"))
    return FeatureStore.create(root / digest_of(identity.encode()), identity)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def file_digest(path: StrPath) -> str:
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def unreadable(sources: Mapping[str, Any]) -> dict[str, str]:
    """For each picture that cannot be read, why. Decoding is quick beside encoding, so it is tried first."""

    def problem(key: str) -> str | None:
        try:
            read_picture(_resolved(sources[key]))
        except ValueError as error:
            return str(error).removeprefix("Cannot read the image ")
        return None

    keys = my_share(list(sources))
    with ThreadPoolExecutor(_readers()) as pool:
        problems = zip(keys, progress(pool.map(problem, keys), "Checking", "images", total=len(keys)), strict=True)
        return dict(gathered([(key, problem) for key, problem in problems if problem]))


def encode_into(
    store: FeatureStore, encoder: ImageEncoder, sources: Mapping[str, Any], digests: Mapping[str, str]
) -> None:
    """Encode `sources`, a share in each process."""
    keys = my_share(list(sources))
    encoder.to(processes().device)

    def encoded() -> Iterator[tuple[str, Regions, str]]:
        with ThreadPoolExecutor(_readers()) as pool:
            for start in range(0, len(keys), READ_AHEAD):
                batch = keys[start : start + READ_AHEAD]
                pictures = pool.map(lambda key: encoder.resize(read_picture(_resolved(sources[key]))), batch)
                for key, regions in zip(batch, encoder.encode(pictures), strict=True):
                    yield key, regions, digests[key]

    store.add(progress(encoded(), "Encoding", "images", total=len(keys)))
    processes().wait_for_everyone()
    store.refresh()


def agreed(keys: list[str]) -> list[str]:
    """The main process's list. Another run may be filling the store, so the processes' own views can differ."""
    return gathered([keys])[0]


def report_problems(problems: list[str], skip: bool, outcome: str) -> None:
    if problems and not skip:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"{len(problems):,} images cannot be used:{lines}\nPass --skip-missing to go on without them.")
    if problems:
        logger.warning(f"Skipping {outcome}: {listing(problems)}")


def extract(
    source: Paths,
    output: StrPath,
    *,
    encoder: str | None = None,
    grid: int | None = None,
    image_size: int | None = None,
    feature_width: int | None = None,
    skip_missing: bool = False,
) -> FeatureStore:
    """Put images, or other programs' feature files, into a feature store. A second run adds what is new or changed.

    Args:
        source: Images or folders of them, or anything that `load_regions` opens.
        output: The store's folder.
        encoder, grid, image_size: How to encode images; see `ImageEncoder.from_name`.
        feature_width: See `load_regions`.
        skip_missing: Leave out unreadable images and damaged rows instead of refusing.
    """
    paths = as_paths(source)
    pictures = [file for path in paths for file in (files_in(path, IMAGE_SUFFIXES) if path.is_dir() else [path])]
    pictures = [file for file in pictures if file.suffix.lower() in IMAGE_SUFFIXES]
    if not pictures:
        if encoder is not None:
            raise InputError(f"There are no images in {listing(paths)} for the encoder {encoder}.")
        return _copy_features(load_regions(paths, width=feature_width, skip_broken=skip_missing), output)
    if encoder is None and any(_holds_features(path) for path in paths):
        raise InputError(f"There are both images and feature files in {listing(paths)}. Give one kind, or --encoder.")

    files: dict[str, Path] = {}
    for file in pictures:
        if files.setdefault(key := file_id(file.name), file) != file:
            raise collision(key, files[key], file)
    image_encoder = ImageEncoder.from_name(encoder or DEFAULT_ENCODER, grid=grid, image_size=image_size)
    store = FeatureStore.create(output, image_encoder.identity, image_encoder.to_dict())
    digests = {key: file_digest(file) for key, file in progress(files.items(), "Hashing", "images")}
    stale = agreed([key for key in files if key not in store or store.entries[key].digest != digests[key]])
    problems = unreadable({key: files[key] for key in stale})
    report_problems(list(problems.values()), skip_missing, f"{len(problems):,} images")
    encode_into(store, image_encoder, {key: files[key] for key in stale if key not in problems}, digests)
    return store


def _holds_features(path: Path) -> bool:
    try:
        return bool(open_features(path))
    except InputError:  # a table of questions may also end in .tsv
        return False


def _copy_features(regions: Mapping[str, Regions], output: StrPath) -> FeatureStore:
    first = regions[next(iter(regions))]
    store = FeatureStore.create(output, first.encoder, getattr(regions, "encoder_settings", None))

    def changed() -> Iterator[tuple[str, Regions, str]]:
        for key in progress(my_share(list(regions)), "Copying", "images"):
            image = regions[key]
            digest = digest_of(image.features.tobytes() + (b"" if image.boxes is None else image.boxes.tobytes()))
            if key not in store or store.entries[key].digest != digest:
                yield key, image, digest

    store.add(changed())
    processes().wait_for_everyone()
    store.refresh()
    return store


def _resolved(source: Any) -> Any:
    """An embedded image is given as a function that fetches it, so that they are not all in memory at once."""
    return source() if callable(source) else source


def my_share(keys: list[str]) -> list[str]:
    state = processes()
    return keys[state.process_index :: state.num_processes]


def _readers() -> int:
    return min(8, os.cpu_count() or 1)
