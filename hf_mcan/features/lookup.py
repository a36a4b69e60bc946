"""What `datasets.Dataset.map(processor)` takes from the cache that runs have filled."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..processing.processor import MCANProcessor
from .cache import cache_folder, cache_for, file_digest
from .grounding import state_key, states_identity
from .store import ArrayStore, FeatureStore, Store


def cached_regions(processor: MCANProcessor, images: Sequence[Any], questions: Sequence[str]) -> list[Any]:
    """For each image, its regions or else itself. A decoded picture may have been edited, so it is never looked up."""
    encoder, grounder, found = processor.encoder, processor.grounder, list(images)
    for row, (image, question) in enumerate(zip(images, questions, strict=True)):
        file = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
        if not encoder or not (isinstance(file, bytes) or (isinstance(file, str) and os.path.isfile(file))):  # noqa: PTH113
            continue
        regions = _store(encoder.identity, FeatureStore).get(key := file_digest(file))
        state = _store(states_identity(grounder), ArrayStore).get(state_key(key, question)) if grounder else None
        if regions is not None and (state is not None or not grounder):
            found[row] = replace(regions, grounder_state=state)
    return found


def _store(identity: str, kind: type[Store]) -> Any:
    folder = cache_folder(identity)
    return _opened(identity, kind, folder, folder.stat().st_mtime_ns) if folder.exists() else {}


@lru_cache(maxsize=4)
def _opened(identity: str, kind: type[Store], folder: Path, changed: int) -> Store:
    return cache_for(identity, kind)
