"""Finds the copies of a picture that were saved again, resized or brightened, by comparing cached thumbnails."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from PIL import Image

from .cache import cache_for
from .store import ArrayStore

TOLERANCE = 0.5  # in every value of two thumbnails
ROUNDS, SKETCH = 12, 32
LARGEST_GROUP, LARGEST_SHARE = 16, 0.05  # whichever is more; so many alike are a fixed camera's pictures, not copies


def thumbnail_cache() -> ArrayStore:
    """Its keys are `Questions.pictures`."""
    return cache_for("thumbnails, version 1", ArrayStore)


def thumbnail(picture: Image.Image) -> np.ndarray:
    """One row: 16 x 16 standardised shades, 8 x 8 colours, and the brightness."""
    small = picture.resize((16, 16), Image.Resampling.BILINEAR).convert("YCbCr")
    shades, colours = np.asarray(small, np.float32)[..., 0], np.asarray(small.reduce(2), np.float32)[..., 1:]
    parts = (shades - shades.mean()) / (shades.std() + 4), (colours - 128) / 48, shades.mean() / 80
    return np.concatenate(parts, axis=None)[None]


def copy_groups(pictures: np.ndarray, labels: Sequence[Hashable] = ()) -> np.ndarray:
    """A number for each of the pictures' hashes, which near copies share, and so do those with equal `labels`."""
    distinct, places = np.unique(pictures, return_inverse=True)
    cache = thumbnail_cache()
    known = np.array([place for place, one in enumerate(distinct.tolist()) if str(one) in cache], int)
    groups = [[place] for place in range(len(distinct))]

    def merge(pairs: Iterable, most: float) -> None:
        for pair in pairs:
            small, large = sorted((groups[place] for place in pair), key=len)
            if small is not large and len(small) + len(large) <= most:
                large += small
                for place in small:
                    groups[place] = large

    if len(known) > 1:
        pairs, distances = _near_pairs(np.concatenate([cache[str(one)] for one in distinct[known].tolist()]))
        merge(known[pairs[distances == 0]].tolist(), np.inf)
        merge(known[pairs[distances.argsort(kind="stable")]].tolist(), max(LARGEST_GROUP, LARGEST_SHARE * len(known)))
    first: dict[Hashable, int] = {}
    merge(((first.setdefault(label, place), place) for label, place in zip(labels, places, strict=False)), np.inf)
    return np.array([group[0] for group in groups], int)[places]


def has_copy_in(pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    groups = copy_groups(np.concatenate([pictures, others]))
    return np.isin(groups[: len(pictures)], groups[len(pictures) :])


def _near_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locality-sensitive hashing: sorted by the signs of random projections, near copies become neighbours."""
    random, values = np.random.default_rng(0), thumbnails.astype(np.float32)
    centre, pairs = values.mean(0), []
    for _ in range(ROUNDS):
        planes = random.standard_normal((values.shape[1], SKETCH), np.float32)
        sketch = values @ planes - centre @ planes
        order = np.lexsort((sketch[:, 0], np.packbits(sketch > 0, axis=1).view(">u4")[:, 0]))
        sketch = sketch[order]
        for gap in (1, 2, 3):
            # The sketches give the Euclidean distance, which spares nearly all the comparisons of whole thumbnails.
            is_close = np.square(sketch[gap:] - sketch[:-gap]).mean(1) < values.shape[1] * (TOLERANCE / 2) ** 2
            pairs.append(np.stack([order[gap:], order[:-gap]], 1)[is_close])
    found = np.unique(np.sort(np.concatenate(pairs), 1), axis=0)
    batches = np.array_split(found, len(found) // 1000 + 1)
    distances = np.concatenate([abs(values[batch[:, 0]] - values[batch[:, 1]]).max(1) for batch in batches])
    return found[distances < TOLERANCE], distances[distances < TOLERANCE]
