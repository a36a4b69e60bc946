"""Pictures by their content: hashed, checked, and encoded into a store once each."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from ..processing.encoder import FrozenEncoder, ImageEncoder
from ..processing.pictures import Picture, read_picture
from ..processing.processor import Encoded
from ..processing.regions import Regions
from ..support.errors import InputError, listing
from ..support.runtime import agreed, gathered, logger, my_share, progress
from .cache import content_of, file_digest, fill, hashes_of
from .copies import thumbnail, thumbnail_cache
from .store import FeatureStore, Origin

if TYPE_CHECKING:
    from datasets import Dataset

READ_AHEAD = 64
READERS = min(8, os.cpu_count() or 1)

Source = Picture | Callable[[], Picture]  # an embedded picture is fetched when it is needed


class UncachedRegions(Mapping[str, Encoded]):
    """Pictures that are read and encoded whenever they are asked for."""

    def __init__(self, encoder: ImageEncoder, sources: Mapping[str, Source]) -> None:
        self.encoder = encoder
        self.sources = sources

    def __getitem__(self, key: str) -> Encoded:
        [encoded] = self.encoder.encode([pixels_of(self.sources[key], self.encoder)])
        return replace(encoded, digest=key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def undecoded_images(examples: "Dataset") -> "Dataset":
    from datasets import Image

    return examples.cast_column("image", Image(decode=False)).select_columns(["image"])


def hash_images(examples: "Dataset", paths: list | None) -> tuple[list[str], dict[str, Source], dict[str, str]]:
    """Each example's key, which is its picture's digest; where each key's picture is; and why the others have none."""
    cells = paths or undecoded_images(examples)
    keys: list[str] = []
    sources: dict[str, Source] = {}
    problems = {}
    by_path: dict[str, str] = {}
    for row, cell in enumerate(progress(cells, "Hashing", "questions")):
        cell = cell["image"] or {} if isinstance(cell, dict) else {"path": cell}
        path = cell.get("path") or f"The image of row {row + 1}"
        if cell.get("bytes"):
            keys.append(file_digest(cell["bytes"]))
            sources.setdefault(keys[-1], partial(_embedded, cells, row))
            continue
        if path not in by_path:
            try:
                by_path[path] = file_digest(path)
                sources[by_path[path]] = path
            except OSError as error:
                by_path[path] = path
                problems[path] = f"{path[:300]}: {error.strerror}"
        keys.append(by_path[path])
    return keys, sources, problems


def _embedded(cells: "Dataset", row: int) -> dict:
    return cells[row]["image"]


def unreadable_features(features: Mapping[str, Regions], keys: list[str]) -> dict[str, str]:
    problems = []
    for key in progress(my_share(keys), "Checking", "images"):
        try:
            features[key]
        except InputError as error:
            problems.append((key, str(error)))
    return dict(gathered(problems))


def unreadable(sources: Mapping[str, Source], keep: Callable[[Iterable], object] = list) -> dict[str, str]:
    """For each picture that cannot be read, why. `keep` is given the keys and thumbnails of the others."""
    keys = my_share(list(sources))
    problems = {}

    def read(key: str) -> tuple[str, np.ndarray] | None:
        try:
            return key, thumbnail(read_source(sources[key], least_side=128))
        except ValueError as error:
            problems[key] = str(error).removeprefix("Cannot read the image ")
            return None

    with ThreadPoolExecutor(READERS) as pool:
        keep(filter(None, progress(pool.map(read, keys), "Checking", "images", total=len(keys))))
    return dict(gathered([(key, problems[key]) for key in keys if key in problems]))


def cache_thumbnails(sources: Mapping[str, Source]) -> dict[str, str]:
    """As `unreadable`, for pictures under their digests. One that has a thumbnail is not read again."""
    cache = thumbnail_cache()
    names = dict(zip(sources, map(str, hashes_of(map(content_of, sources)).tolist()), strict=True))
    # A thumbnail is found by its picture's content. A revised reader's is also kept under the whole digest, which
    # tells it from one that an earlier reader made.
    labels = {key: [name] if content_of(key) == key else [name, key] for key, name in names.items()}
    missing = agreed([key for key in sources if not all(label in cache for label in labels[key])])

    def keep(found: Iterable[tuple[str, np.ndarray]]) -> None:
        cache.add((label, one, None) for key, one in found for label in labels[key])

    return unreadable({key: sources[key] for key in missing}, keep)


def encode_into(
    store: FeatureStore, encoder: ImageEncoder, sources: Mapping[str, Source], origin: Callable[[str], Origin | None]
) -> None:
    """Encode `sources`, a share in each process."""

    def encode(keys: list[str]) -> Iterator[Encoded]:
        with ThreadPoolExecutor(READERS) as pool:
            for start in range(0, len(keys), READ_AHEAD):
                batch = keys[start : start + READ_AHEAD]
                yield from encoder.encode(pool.map(lambda key: pixels_of(sources[key], encoder), batch))

    fill(store, sources, encode, "images", encoder.device, origin)


def report_problems(problems: list[str], skip: bool, outcome: str) -> None:
    if problems and not skip:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"{len(problems):,} images cannot be used:{lines}\nPass --skip-missing to go on without them.")
    if problems:
        logger.warning(f"Skipping {outcome}: {listing(problems)}")


def pixels_of(source: Source, encoder: FrozenEncoder) -> np.ndarray:
    return encoder.resize(read_source(source, encoder.least_side))


def read_source(source: Source, least_side: int | None = None) -> Image:
    return read_picture(source() if callable(source) else source, least_side=least_side)
