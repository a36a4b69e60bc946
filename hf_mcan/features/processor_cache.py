"""The processor's cache: it reads the stores that runs have filled, and never writes to them."""

from collections.abc import Sequence
from os.path import isfile
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..processing.encoder import FrozenEncoder
from ..processing.grounder import Grounder
from ..processing.processor import Cache, MCANProcessor
from ..processing.regions import Regions
from .answer_scores import answer_scores, score_key, scores_identity
from .cache import cache_folder, file_digest
from .joining import Questions
from .question_states import NO_PICTURE, question_states, state_key, states_identity
from .store import HEADER, ArrayStore, FeatureStore, Store

Item = TypeVar("Item")


class DiskCache(Cache):
    def __init__(self) -> None:
        self.opened: dict[Path, tuple[Store, int]] = {}  # each with its folder's time when it was listed

    def __getstate__(self) -> dict:
        """`datasets` hashes a processor, which must not change with what it has read."""
        return {"opened": {}}

    def regions(self, processor: MCANProcessor, image: object) -> Regions | None:
        """A decoded picture may have been edited, so it is never looked up."""
        encoder = processor.encoder
        file = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
        is_file = isinstance(file, bytes) or (isinstance(file, str) and isfile(file))  # noqa: PTH113
        if encoder is None or not is_file or not isinstance(file, str | bytes):
            return None
        return self._read(FeatureStore, encoder.identity, encoder, [file_digest(file)])[0]

    def question_inputs(
        self, processor: MCANProcessor, images: Sequence[object], questions: Sequence[str], offered: Tensor | None
    ) -> list[np.ndarray | None]:
        reader = processor.question_encoder
        digests = [getattr(image, "digest", None) or "" for image in images]
        if reader is None or not any(digests):
            return [None] * len(questions)
        if not reader.reads_pictures:
            digests = [NO_PICTURE] * len(questions)
        states = self._read(ArrayStore, states_identity(reader), reader, list(map(state_key, digests, questions)))
        if not isinstance(reader, Grounder):
            return states
        keys = list(map(score_key, digests, questions, [None] * len(questions) if offered is None else offered))
        scores = self._read(ArrayStore, scores_identity(reader, processor.answers), reader, keys)
        return [
            None if own is None or state is None else reader.with_state(own[0], state)
            for own, state in zip(scores, states, strict=True)
        ]

    def keep_open(self, store: Store) -> None:
        self.opened[store.folder] = store, store.folder.stat().st_mtime_ns

    def _read(self, kind: type[Store[Item]], identity: str, maker: FrozenEncoder, keys: list[str]) -> list[Item | None]:
        folder = cache_folder(identity, maker).absolute()
        store, listed = self.opened.get(folder, (None, 0))
        if store is None or not all(key in store for key in keys):
            if not (folder / HEADER).exists():
                return [None] * len(keys)
            if folder.stat().st_mtime_ns != listed:
                try:
                    store = kind(folder, is_cache=True)
                except ValueError:  # a damaged header, which the next run mends
                    return [None] * len(keys)
                self.keep_open(store)
        return [store[key] if store is not None and key in store else None for key in keys]


def cache_questions(processor: MCANProcessor, *parts: Questions) -> None:
    """Run the processor's question encoder now on whatever the cache lacks, in large batches and on every process."""
    reader = processor.question_encoder
    if reader is None:
        return
    if not isinstance(processor.cache, DiskCache):
        processor.cache = DiskCache()
    for part in parts:
        if reader.reads_pictures and not part.sources:  # its regions are from files, or in memory with their patches
            continue
        processor.cache.keep_open(question_states(reader, part.asked, part.sources))
        if isinstance(reader, Grounder):
            processor.cache.keep_open(answer_scores(reader, processor.answers, part))
