"""A grounder's readings of questions against their pictures, computed once and cached."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from ..models.onednn import fast_linear_layers
from ..processing.grounder import Grounder
from ..support.runtime import agreed, my_share, progress, wait_for_everyone
from .cache import cache_for
from .encoding import pixels_of
from .store import ArrayStore


def reading_key(picture: str, question: str) -> str:
    return f"{picture}\n{question}"


def readings_of(
    grounder: Grounder, pictures: Sequence[str], questions: Sequence[str], sources: Mapping[str, Any]
) -> ArrayStore:
    """A (1, width) reading under each pair's `reading_key`. One process does all of a picture's questions."""
    store = cache_for(f"readings by {grounder.identity}", ArrayStore)
    pending: dict[str, list[str]] = {}
    for picture, question in dict.fromkeys(zip(pictures, questions, strict=True)):
        if reading_key(picture, question) not in store:
            pending.setdefault(picture, []).append(question)

    def read() -> Iterator[tuple[str, np.ndarray, None]]:
        with progress(None, "Reading questions against", "images", total=len(share)) as bar:
            for batch in _batches(share, grounder):
                pixels, asked = [pixels_of(sources[one], grounder) for one in batch], list(batch.values())
                for picture, readings in zip(batch, grounder.read_together(pixels, asked), strict=True):
                    for question, reading in zip(batch[picture], readings, strict=True):
                        yield reading_key(picture, question), reading[None], None
                bar.update(len(batch))

    share = my_share(agreed(list(pending.items())))
    with fast_linear_layers(grounder.device):
        store.add(read())
    wait_for_everyone()
    store.refresh()
    return store


def _batches(asked: Sequence[tuple[str, list[str]]], grounder: Grounder) -> Iterator[dict[str, list[str]]]:
    """Of pictures with equally many questions."""
    by_length = sorted(asked, key=lambda one: (len(one[1]), max(map(len, one[1]))))
    for count, alike in groupby(by_length, key=lambda one: len(one[1])):
        while batch := dict(islice(alike, grounder.pictures_at_once(count))):
            yield batch
