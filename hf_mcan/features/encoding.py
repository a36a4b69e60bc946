"""Encodes images into a feature store, each one once."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL.Image import Image

from ..processing.encoder import ImageEncoder
from ..processing.pictures import read_picture
from ..processing.regions import Regions
from ..support.errors import InputError, listing
from ..support.runtime import gathered, logger, my_share, processes, progress
from .cache import fill
from .store import FeatureStore

READ_AHEAD = 64


def unreadable(sources: Mapping[str, Any]) -> dict[str, str]:
    """For each picture that cannot be read, why. Decoding is quick beside encoding, so it is tried first."""

    def problem(key: str) -> str | None:
        try:
            _read(sources[key])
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
    encoder.to(processes().device)

    def encode(keys: list[str]) -> Iterator[Regions]:
        with ThreadPoolExecutor(_readers()) as pool:
            for start in range(0, len(keys), READ_AHEAD):
                batch = keys[start : start + READ_AHEAD]
                yield from encoder.encode(pool.map(lambda key: encoder.resize(_read(sources[key])), batch))

    fill(store, sources, encode, "images", digests.get)


def report_problems(problems: list[str], skip: bool, outcome: str) -> None:
    if problems and not skip:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"{len(problems):,} images cannot be used:{lines}\nPass --skip-missing to go on without them.")
    if problems:
        logger.warning(f"Skipping {outcome}: {listing(problems)}")


def _read(source: Any) -> Image:
    """An embedded image is given as a function that fetches it, so that they are not all in memory at once."""
    return read_picture(source() if callable(source) else source)


def _readers() -> int:
    return min(8, os.cpu_count() or 1)
