"""A grounder's readings of questions against their pictures, computed once and cached."""

from collections.abc import Iterator, Mapping, Sequence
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
        for picture, asked in progress(share, "Reading questions against", "images"):
            readings = grounder.read(pixels_of(sources[picture], grounder), asked)
            yield from ((reading_key(picture, one), row[None], None) for one, row in zip(asked, readings, strict=True))

    share = my_share(agreed(list(pending.items())))
    with fast_linear_layers(grounder.device):
        store.add(read())
    wait_for_everyone()
    store.refresh()
    return store
