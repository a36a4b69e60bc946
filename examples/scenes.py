"""python examples/scenes.py FOLDER

Generates scenes of a few objects as region features, each with one question. No picture is drawn and no encoder runs.
The question is drawn first, then its answer, and then scenes until one fits. So the question alone is at chance.
"""

import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hf_mcan

COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["cube", "ball", "cone", "ring"]
NAMES = COLOURS + SHAPES
YES_NO, SIDES, HEIGHTS = ["yes", "no"], ["left", "right"], ["top", "bottom"]
SPLITS = {"train": 20_000, "test": 4_000}
WIDTH, NOISE = 32, 0.1
CLEAR_GAP = 0.1  # a relation is asked only where it is plain


class Thing(NamedTuple):
    colour: str
    shape: str
    x: float
    y: float


def named(scene, name):
    return [thing for thing in scene if name in (thing.colour, thing.shape)]


def only(scene, *names):
    """The one thing of each name, if each has just one and they differ."""
    found = [named(scene, name) for name in names]
    things = [matches[0] for matches in found if len(matches) == 1]
    return things if len(set(things)) == len(names) else None


def yes_no(holds):
    return "yes" if holds else "no"


def colour_of(scene, shape, _):
    return (things := only(scene, shape)) and things[0].colour


def count(scene, name, _):
    return str(len(named(scene, name)))


def more(scene, first, second):
    gap = len(named(scene, first)) - len(named(scene, second))
    return gap and yes_no(gap > 0)


def same_colour(scene, first, second):
    return (things := only(scene, first, second)) and yes_no(things[0].colour == things[1].colour)


def before(axis):
    def answer(scene, first, second):
        gap = (things := only(scene, first, second)) and getattr(things[1], axis) - getattr(things[0], axis)
        return gap and abs(gap) > CLEAR_GAP and yes_no(gap > 0)

    return answer


def side(axis, halves):
    def answer(scene, name, _):
        gap = (things := only(scene, name)) and getattr(things[0], axis) - 0.5
        return gap and abs(gap) > CLEAR_GAP and halves[gap > 0]

    return answer


def nearest(scene, name, _):
    if not (things := only(scene, name)):
        return None
    by_distance = sorted((np.hypot(other.x - things[0].x, other.y - things[0].y), other.shape) for other in scene)
    return by_distance[2][0] - by_distance[1][0] > CLEAR_GAP and by_distance[1][1]


# The question's type, its text, the names that fill it, its answers, and the answer in a scene that has one.
FORMS = [
    ("attribute", "what colour is the {}", SHAPES, COLOURS, colour_of),
    ("attribute", "which side is the {} thing on", NAMES, SIDES, side("x", SIDES)),
    ("attribute", "how high is the {} thing", NAMES, HEIGHTS, side("y", HEIGHTS)),
    ("count", "how many {} things are there", NAMES, ["0", "1", "2", "3"], count),
    ("comparison", "are there more {} things than {} things", NAMES, YES_NO, more),
    ("comparison", "does the {} have the colour of the {}", SHAPES, YES_NO, same_colour),
    ("word order", "is the {} thing left of the {} thing", NAMES, YES_NO, before("x")),
    ("word order", "is the {} thing above the {} thing", NAMES, YES_NO, before("y")),
    ("relation", "what shape is nearest to the {} thing", COLOURS, SHAPES, nearest),
]


def draw(rng):
    """A scene, and a row about it."""
    kind, text, names, answers, answer_in = rng.choice(FORMS)
    pair, answer = rng.sample(names, 2), rng.choice(answers)
    while True:
        size = rng.randint(4, 7)
        scene = [Thing(rng.choice(COLOURS), rng.choice(SHAPES), rng.random(), rng.random()) for _ in range(size)]
        if answer_in(scene, *pair) == answer:
            return scene, {"question": text.format(*pair), "answer": answer, "question_type": kind}


def as_regions(scene, mixing, noise):
    """Like a detector's, the features blend what a thing is with where it is."""
    places = np.array([(thing.x, thing.y) for thing in scene])
    kinds = np.array([[name in (thing.colour, thing.shape) for name in NAMES] for thing in scene])
    features = np.hstack([kinds, 2 * places - 1]) @ mixing + noise.normal(0, NOISE, (len(scene), WIDTH))
    return hf_mcan.Regions(features, np.hstack([0.9 * places, 0.9 * places + 0.1]))


def generate(folder, splits=SPLITS, seed=0):
    """Writes a table for each split, and the store `features`."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    mixing, regions = noise.normal(size=(len(NAMES) + 2, WIDTH)), {}
    folder.mkdir(parents=True, exist_ok=True)
    for split, questions in splits.items():
        with (folder / f"{split}.jsonl").open("w") as table:
            for number in range(questions):
                scene, row = draw(rng)
                regions[key := f"{split}-{number}"] = as_regions(scene, mixing, noise)
                print(json.dumps({"question_id": key, "image_id": key} | row), file=table)
    hf_mcan.FeatureStore.create(folder / "features").add((key, one, None) for key, one in regions.items())


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
