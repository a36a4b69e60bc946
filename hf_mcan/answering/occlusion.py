"""Where the evidence for an answer lies: how far its log-odds fall when a part of the picture or a word is hidden.

The whole model is asked again each time (Zeiler and Fergus 2014), so what the frozen encoders see counts too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageStat

from ..processing.pictures import Picture
from ..processing.processor import Encoded
from ..processing.regions import Regions, grid_boxes

WINDOW = 0.5  # a window's side, as a share of the picture's
STEPS = 3  # how many windows overlap along each side
CELLS = 20
SMOOTHNESS = 0.15
NOISE = 0.03
LONGEST_SIDE = 640
WINDOWS = np.array(
    [
        [x, y, x + WINDOW, y + WINDOW]
        for y in np.linspace(0, 1 - WINDOW, STEPS)
        for x in np.linspace(0, 1 - WINDOW, STEPS)
    ]
)

Logits = Callable[
    [Sequence[Picture | Encoded], Sequence[str]], np.ndarray
]  # the answer's, for pairs of an image and a question


def picture_evidence(logits: Logits, picture: Image.Image, question: str) -> np.ndarray:
    """(CELLS, CELLS)."""
    picture = picture.copy()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    colour = tuple(map(round, ImageStat.Stat(picture).mean))
    hidden = [picture.copy() for _ in WINDOWS]
    for one, window in zip(hidden, WINDOWS, strict=True):
        one.paste(colour, tuple((window * (picture.size * 2)).round().astype(int).tolist()))
    return _located(_falls(logits([picture, *hidden], [question] * (1 + len(hidden)))))


def region_evidence(logits: Logits, regions: Regions, question: str) -> np.ndarray | None:
    """The same for ready-made regions, of which those in a window become their mean. None if they have no places."""
    boxes = boxes_of(regions)
    if boxes is None or not len(boxes):
        return None
    inside = np.zeros((len(WINDOWS), len(regions.features)), bool)
    features = regions.features
    inside[:, : len(boxes)] = _covers(WINDOWS, boxes) & (np.arange(len(boxes)) != regions.whole)
    hidden = [replace(regions, features=np.where(one[:, None], features.mean(0), features)) for one in inside]
    return _located(_falls(logits([regions, *hidden], [question] * (1 + len(hidden)))))


def word_evidence(logits: Logits, regions: Encoded, words: list[str]) -> list[tuple[str, float]]:
    questions = [" ".join(words), *(" ".join(words[:place] + words[place + 1 :]) for place in range(len(words)))]
    return list(zip(words, _falls(logits([regions] * len(questions), questions)).tolist(), strict=True))


def boxes_of(regions: Regions) -> np.ndarray | None:
    return (
        grid_boxes(*regions.grid)[: len(regions.features)] if regions.boxes is None and regions.grid else regions.boxes
    )


def painted(boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(CELLS, CELLS), in which each box spreads its weight over its area."""
    covers = _covers(boxes, grid_boxes(CELLS, CELLS))
    return (weights / covers.sum(1).clip(min=1) @ covers).reshape(CELLS, CELLS)


def _falls(logits: np.ndarray) -> np.ndarray:
    return logits[0] - logits[1:]


def _covers(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(windows, boxes): whether the box's centre is inside."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((windows[:, None, :2] <= centres) & (centres <= windows[:, None, 2:])).all(-1)


def _located(falls: np.ndarray) -> np.ndarray:
    """The smooth map whose mean over each window is its fall, by Gaussian process regression.

    It peaks where the windows that matter overlap. Their plain average would peak at the picture's edge.
    """
    cells = grid_boxes(CELLS, CELLS)
    covers = _covers(WINDOWS, cells)
    means = covers / covers.sum(1, keepdims=True)
    prior = np.exp(-np.square(cells[:, None, :2] - cells[:, :2]).sum(-1) / (2 * SMOOTHNESS**2))
    weights = np.linalg.solve(means @ prior @ means.T + NOISE * np.eye(len(means)), falls)
    return (prior @ means.T @ weights).reshape(CELLS, CELLS).astype(np.float32)
