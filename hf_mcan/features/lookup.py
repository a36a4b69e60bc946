"""What `datasets.Dataset.map(processor)` takes from the cache that runs have filled."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from .cache import cache_folder, file_digest
from .question_states import state_key, states_identity
from .store import HEADER, ArrayStore, FeatureStore, Store


def cached_regions(processor: MCANProcessor, images: Sequence[Any], questions: Sequence[str]) -> list[Any]:
    """For each image, its regions or else itself. A decoded picture may have been edited, so it is never looked up."""
    encoder = processor.encoder
    reader = processor.question_encoder
    found = list(images)
    for row, (image, question) in enumerate(zip(images, questions, strict=True)):
        file = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
        if not encoder or not (isinstance(file, bytes) or (isinstance(file, str) and os.path.isfile(file))):  # noqa: PTH113
            continue
        regions = _store(encoder.identity, FeatureStore, encoder).get(key := file_digest(file))
        states = _store(states_identity(reader), ArrayStore, reader) if reader else {}
        state = states.get(state_key(key, question))
        if regions is not None and (state is not None or not reader):
            found[row] = replace(regions, word_states=state)
    return found


def _store(identity: str, kind: type[Store], maker: ImageEncoder) -> Any:
    folder = cache_folder(identity, maker)
    return _opened(kind, folder, folder.stat().st_mtime_ns) if (folder / HEADER).exists() else {}


@lru_cache(maxsize=4)
def _opened(kind: type[Store], folder: Path, changed: int) -> Any:
    try:
        return kind(folder, mend=True)
    except ValueError:  # a damaged header, which the next run mends
        return {}
