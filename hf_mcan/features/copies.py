"""Finds the copies of a picture that were saved again, resized or brightened, by comparing cached thumbnails."""

from collections.abc import Hashable, Sequence

import numpy as np
from PIL import Image

from .cache import cache_for
from .store import ArrayStore

THUMBNAILS = "thumbnails, version 1"
TOLERANCE = 0.5  # in every value of two thumbnails
ROUNDS = 12
SKETCH = 32
# Of different pictures in a group, whichever is more. So many alike are a fixed camera's, and may be held out.
LARGEST_GROUP = 16
LARGEST_SHARE = 0.05
SHADES = 16 * 16
SHADE_FLOOR = 4
COLOUR_SCALE = 48
BRIGHTNESS_SCALE = 80
# What saving again or resizing does to a thumbnail, in levels of 255: a faint noise that is spread all over it.
ROUNDING = 1.5
LOUDEST_NOISE = 3.0
PEAK_TO_NOISE = 4.5


def thumbnail_cache() -> ArrayStore:
    """Its keys are `Questions.pictures`."""
    return cache_for(THUMBNAILS, ArrayStore)


def thumbnail(picture: Image.Image) -> np.ndarray:
    """One row: 16 x 16 standardised shades, 8 x 8 colours, and the brightness."""
    small = picture.resize((16, 16), Image.Resampling.BILINEAR).convert("YCbCr")
    shades = np.asarray(small, np.float32)[..., 0]
    colours = np.asarray(small.reduce(2), np.float32)[..., 1:]
    parts = (
        (shades - shades.mean()) / (shades.std() + SHADE_FLOOR),
        (colours - 128) / COLOUR_SCALE,
        shades.mean() / BRIGHTNESS_SCALE,
    )
    return np.concatenate(parts, axis=None)[None]


def copy_groups(pictures: np.ndarray, labels: Sequence[Hashable] = ()) -> np.ndarray:
    """A number for each of the pictures' hashes, which near copies share, and so do those with equal `labels`."""
    distinct, places = np.unique(pictures, return_inverse=True)
    cache = thumbnail_cache()
    known = np.array([place for place, one in enumerate(distinct.tolist()) if str(one) in cache], int)
    groups = _Groups(len(distinct))
    if len(known) > 1:
        thumbnails = np.concatenate([cache[str(one)] for one in distinct[known].tolist()])
        for place, leader in zip(known.tolist(), known[_leaders(thumbnails)].tolist(), strict=True):
            groups.join(leader, place)
    first: dict[Hashable, int] = {}
    for label, place in zip(labels, places.tolist(), strict=False):
        groups.join(first.setdefault(label, place), place)
    return groups.leaders()[places]


class _Groups:
    """Disjoint sets of the numbers below `count`. The first member of each is its leader."""

    def __init__(self, count: int) -> None:
        self.members = [[number] for number in range(count)]

    def join(self, one: int, other: int, most: float = np.inf) -> None:
        large, small = sorted((self.members[one], self.members[other]), key=len, reverse=True)
        if small is not large and len(small) + len(large) <= most:
            large += small
            for number in small:
                self.members[number] = large

    def leaders(self) -> np.ndarray:
        return np.array([members[0] for members in self.members], int)


def _leaders(thumbnails: np.ndarray) -> np.ndarray:
    """For each thumbnail, the one that stands for its group. A picture counts once, however many copies it has."""
    pairs, distances = _near_pairs(thumbnails)
    pairs = pairs[distances.argsort(kind="stable")]
    originals = _originals(thumbnails, pairs)
    most = max(LARGEST_GROUP, LARGEST_SHARE * len(np.unique(originals)))
    groups = _Groups(len(thumbnails))
    for one, other in originals[pairs].tolist():
        groups.join(one, other, most)
    return groups.leaders()[originals]


def _originals(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each thumbnail, the one that stands for all the files of its very picture."""
    batches = np.array_split(pairs, len(pairs) // 1000 + 1)
    is_same = np.concatenate([_is_same_picture(thumbnails[batch[:, 0]], thumbnails[batch[:, 1]]) for batch in batches])
    groups = _Groups(len(thumbnails))
    for pair in pairs[is_same].tolist():
        # The leaders must match too, or small steps would chain all the frames of a slow movement together.
        one, other = (groups.members[number][0] for number in pair)
        if one != other and _is_same_picture(thumbnails[[one]], thumbnails[[other]])[0]:
            groups.join(one, other)
    return groups.leaders()


def _is_same_picture(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """For pairs of near thumbnails, whether only brightness and noise part them, and no spot of the picture does."""
    is_same = np.ones(len(these), bool)
    clipping = abs(these[:, -1] - those[:, -1]) * BRIGHTNESS_SCALE  # highlights cannot brighten with the rest
    for ours, theirs in zip(_in_levels(these), _in_levels(those), strict=True):
        gain = (ours * theirs).sum(1, keepdims=True) / (np.square(theirs).sum(1, keepdims=True) + 1e-6)
        difference = abs(ours - gain.clip(0.7, 1.4) * theirs)
        noise = np.sqrt(np.square(difference).mean(1))
        highest_peak = np.maximum(ROUNDING, PEAK_TO_NOISE * noise) + clipping
        is_same &= (noise < LOUDEST_NOISE) & (difference.max(1) < highest_peak)
    return is_same


def _in_levels(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shades about their mean, and the colours about grey, before `thumbnail` scaled them."""
    values = thumbnails.astype(np.float32)
    shades = values[:, :SHADES]
    shade_scale = SHADE_FLOOR / (1 - shades.std(1, keepdims=True))
    return shades * shade_scale, values[:, SHADES:-1] * COLOUR_SCALE


def has_copy_in(pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    groups = copy_groups(np.concatenate([pictures, others]))
    return np.isin(groups[: len(pictures)], groups[len(pictures) :])


def _near_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locality-sensitive hashing: sorted by the signs of random projections, near copies become neighbours."""
    random = np.random.default_rng(0)
    values = thumbnails.astype(np.float32)
    centre = values.mean(0)
    pairs = []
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
