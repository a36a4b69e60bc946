"""A question encoder's states of each question, computed once and cached."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
from torch import Tensor

from ..processing.encoder import ImageEncoder
from ..processing.processor import NEEDS_PICTURES
from ..processing.question_encoder import QuestionEncoder, equal_batches
from ..processing.regions import Regions
from ..support.errors import InputError
from .cache import cache_for, fill
from .encoding import READERS, Source, pixels_of
from .store import ArrayStore, FeatureStore, Origin

UNSAVED_STATES = 4096

NO_PICTURE = ""  # the key of every picture, for an encoder that reads none

Asked = Iterable[tuple[str, str]]  # pictures' keys, each with a question


def state_key(picture: str, question: str) -> str:
    return f"{picture}\n{question}"


def states_identity(reader: QuestionEncoder) -> str:
    return f"question states by {reader.identity}"


def question_states(reader: QuestionEncoder, asked: Asked, sources: Mapping[str, Source]) -> ArrayStore:
    """By `state_key`."""
    store = cache_for(states_identity(reader), ArrayStore, reader)
    if not reader.reads_pictures:
        _add_texts(store, reader, {text for _, text in asked})
        return store
    pending = _by_picture(one for one in asked if state_key(*one) not in store)
    if pending.keys() - sources.keys():
        raise InputError(NEEDS_PICTURES)

    def encode(keys: list[str]) -> Iterator[np.ndarray]:
        pairs = groupby((key.split("\n", 1) for key in keys), lambda pair: pair[0])
        for _, states in _read(reader, {picture: [text for _, text in own] for picture, own in pairs}, sources):
            yield from states.values()

    keys = (state_key(picture, text) for picture, own in pending.items() for text in own)
    fill(store, keys, encode, "questions", reader.device)
    return store


def _add_texts(store: ArrayStore, reader: QuestionEncoder, questions: set[str]) -> None:
    texts = {state_key(NO_PICTURE, text): text for text in sorted(questions, key=lambda text: (len(text), text))}

    def encode(keys: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(keys), UNSAVED_STATES):
            yield from reader.encode_texts([texts[key] for key in keys[start : start + UNSAVED_STATES]])

    fill(store, (key for key in texts if key not in store), encode, "questions", reader.device)


def encode_with_questions(
    store: FeatureStore, encoder: ImageEncoder, reader: QuestionEncoder, asked: Asked, sources: Mapping[str, Source]
) -> None:
    """Encode `sources` with the reader's tower, and read their questions while each picture's patches are at hand.

    The patches are twenty times the size of the regions, and so are not cached.
    """
    states = cache_for(states_identity(reader), ArrayStore, reader)
    pending = _by_picture(one for one in asked if one[0] in sources)

    def encode(pictures: list[str]) -> Iterator[Regions]:
        unsaved: dict[str, np.ndarray] = {}
        for count, (image, own) in enumerate(_read(reader, {key: pending[key] for key in pictures}, sources), 1):
            unsaved |= own
            if len(unsaved) >= UNSAVED_STATES or count == len(pictures):
                states.add((key, one, None) for key, one in unsaved.items())
                unsaved = {}
            yield from reader.regions(image[None], encoder)

    fill(store, pending, encode, "images", reader.device, Origin)


def _by_picture(asked: Asked) -> dict[str, list[str]]:
    """Pictures with as many questions, of like length, stand together."""
    found: dict[str, list[str]] = {}
    for picture, question in dict.fromkeys(asked):
        found.setdefault(picture, []).append(question)
    return dict(sorted(found.items(), key=lambda one: (len(one[1]), max(map(len, one[1])))))


def _read(
    reader: QuestionEncoder, asked: dict[str, list[str]], sources: Mapping[str, Source]
) -> Iterator[tuple[Tensor, dict[str, np.ndarray]]]:
    """Each encoded picture, and its questions' states by `state_key`."""
    with ThreadPoolExecutor(READERS) as pool:
        for batch in equal_batches(list(asked), lambda key: len(asked[key]), reader.batch_size):
            images = reader.encode_images(list(pool.map(lambda key: pixels_of(sources[key], reader), batch)))
            states = iter(reader.encode_questions(images, [text for key in batch for text in asked[key]]))
            for picture, image in zip(batch, images, strict=True):
                yield image, {state_key(picture, text): next(states) for text in asked[picture]}
