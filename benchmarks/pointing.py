"""Does the heatmap point at the right place? python benchmarks/pointing.py COCO_TABLE NAME=MODEL...

Four photographs make a square, and the model is asked the colour of a thing. The table asks about that thing in one of
the photographs, and says nothing of it in the other three. Models with the same NAME are averaged.
"""

import random
import re
import sys
from pathlib import Path

import numpy as np
from measuring import publish
from PIL import Image, ImageStat
from transformers import pipeline

import hf_mcan

SQUARES, SIDE = 100, 224
FIGURES = ["Heatmap's peak is right (%)", "The answer's score", "Hottest fifth hidden", "Random fifth hidden"]
THINGS = "cat dog horse sheep cow elephant bear zebra giraffe bird bus train plane boat motorcycle truck pizza cake "
THINGS += "sandwich banana donut toilet bed laptop clock hydrant kite surfboard skateboard umbrella bench vase"


def squares(table):
    """Each with its question, and the number of its right quarter."""
    texts, asked, draw = {}, {}, random.Random(0)
    for row in hf_mcan.load_examples(table):
        texts[row["image"]] = f"{texts.get(row['image'], '')} {row['question']} {row['answer']}".lower()
        # After "the", the question takes for granted that the thing is there.
        if found := re.search(rf"\bthe ({'|'.join(THINGS.split())})s?\b", row["question"].lower()):
            asked.setdefault(row["image"], found[1])
    for number, (image, thing) in enumerate(draw.sample(sorted(asked.items()), SQUARES)):
        files = draw.sample([one for one, text in texts.items() if thing not in text], 3)
        files.insert(place := number % 4, image)
        square = Image.new("RGB", (2 * SIDE, 2 * SIDE))
        for quarter, file in enumerate(files):
            square.paste(Image.open(file).resize((SIDE, SIDE)), (quarter % 2 * SIDE, quarter // 2 * SIDE))
        yield square, f"What color is the {thing}?", place


def hidden(square, heat):
    """Without the fifth that is hottest."""
    pixels = np.array(square)
    pixels[heat >= np.quantile(heat, 0.8)] = ImageStat.Stat(square).mean
    return Image.fromarray(pixels)


def quarter_of(heat):
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    return 2 * (2 * row // heat.shape[0]) + 2 * column // heat.shape[1]


def measure(model, cases):
    vqa, draw, results = pipeline("visual-question-answering", model=model), np.random.default_rng(0), []
    for square, question, place in cases:
        explanation = hf_mcan.explain(vqa, square, question)
        heat, best = explanation.heatmap, explanation.answers[0]
        elsewhere = np.roll(heat, draw.integers(2 * SIDE, size=2), (0, 1))  # the same shape, in a random place
        ranked = vqa([hidden(square, one) for one in (heat, elsewhere)], question, top_k=None)
        after = [next(one["score"] for one in own if one["answer"] == best["answer"]) for own in ranked]
        results.append([quarter_of(heat) == place, best["score"], *after])
    return 100 * np.mean(results, 0)


def summary(runs):
    right, *scores = (f"{one:.0f}" for one in np.mean(runs, 0))
    return [f"{right} ({', '.join(f'{run[0]:.0f}' for run in runs)})", *scores]


if __name__ == "__main__":
    cases, runs = list(squares(Path(sys.argv[1]))), {}
    for name, model in (one.split("=") for one in sys.argv[2:]):
        runs.setdefault(name, []).append(measure(model, cases))
    publish("pointing", ["Model", *FIGURES], [[name, *summary(own)] for name, own in runs.items()], page="results.md")
