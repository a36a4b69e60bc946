"""What a model refuses, and whether it keeps its promise: python benchmarks/abstention.py DATA WORK

It takes the default models that accuracy.py trains in WORK.
"""

import random
import sys
from pathlib import Path

import numpy as np
from accuracy import DATA_SETS, measure
from measuring import publish
from PIL import Image

import hf_mcan
from hf_mcan.answering.predictor import Predictor
from hf_mcan.evaluation.precision import PRECISIONS, HeldOut, promised_rows
from hf_mcan.evaluation.summary import Outcome
from hf_mcan.models.abstention import OTHER_QUESTIONS

FIELDS = ("slake", "daquar", "pathvqa")
SAMPLED = 200
SPLITS = 20
NEAR = ["Is there a giraffe in the picture?", "What colour is the giraffe?", "How many giraffes are there?"]
FOREIGN = ["Was ist auf dem Bild zu sehen?", "¿Qué hay en la imagen?", "图片里有什么?", "Что на картинке?"]


def empty_pictures(folder):
    draw = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for number in range(20):
        colour = [255 * number // 9] * 3 if number < 10 else draw.integers(256, size=3).tolist()
        Image.new("RGB", (256, 256), tuple(colour)).save(folder / f"blank-{number}.png")
        shape = (256, 256, 3) if number % 2 else (256, 256)
        Image.fromarray(draw.integers(256, size=shape, dtype=np.uint8)).save(folder / f"noise-{number}.png")
    return {kind: [str(file) for file in sorted(folder.glob(f"{kind}-*"))] for kind in ("blank", "noise")}


def unfamiliar(predictor, rows):
    questions, _ = predictor.read(rows, {}, lambda examples: examples)
    return [ranked[0].unfamiliar for ranked in predictor.answers(questions)]


def flagged_pictures(predictor, rows):
    one_each = {row["image"]: {name: row[name] for name in ("image", "question")} for row in rows}
    return f"{100 * np.mean([kind == 'picture' for kind in unfamiliar(predictor, list(one_each.values()))]):.1f}"


def flagged_questions(predictor, own_rows, texts):
    """Each is asked about one of the model's own kind of pictures, which is itself familiar."""
    pictures = sorted({row["image"] for row in own_rows})[:20]
    rows = [{"image": pictures[n % len(pictures)], "question": text} for n, text in enumerate(texts)]
    return f"{100 * np.mean([kind == 'question' for kind in unfamiliar(predictor, rows) if kind != 'picture']):.1f}"


def familiarity(predictor, name, tests, empty):
    pictures = [flagged_pictures(predictor, rows) for rows in (*tests.values(), *empty.values())]
    drawn = {
        other: random.Random(0).sample([row["question"] for row in rows], SAMPLED) for other, rows in tests.items()
    }
    questions = [flagged_questions(predictor, tests[name], drawn[other]) for other in FIELDS if other != name]
    own = [kind == "question" for kind in unfamiliar(predictor, tests[name]) if kind != "picture"]
    questions.insert(FIELDS.index(name), f"{100 * np.mean(own):.1f}")
    return pictures, questions + [flagged_questions(predictor, tests[name], texts * 5) for texts in (FOREIGN, NEAR)]


def promises(predictor, rows):
    """Each split makes the promise on half of the pictures, and is judged on the other half."""
    questions, _ = predictor.read(rows, {}, lambda examples: examples)
    outcome = Outcome.of(predictor, questions)
    held = HeldOut.of(outcome.open_confidence, outcome.scores, questions.groups(), questions.columns["question"])
    results = {90: [], 95: []}
    for seed in range(SPLITS):
        promising = np.random.default_rng(seed).permutation(held.groups.max() + 1)[held.groups] % 2 == 0
        promise = promised_rows(held.select(promising & outcome.is_familiar))
        for precision, own in results.items():
            thresholds = promise[PRECISIONS.index(precision)]["thresholds"]
            least = np.array([thresholds.get(key, thresholds[OTHER_QUESTIONS]) for key in held.keys], float)
            answered = ~promising & outcome.is_familiar & (held.confidence >= least)
            own.append(
                (answered.sum() / (~promising).sum(), held.earned[answered].mean() if answered.any() else np.nan)
            )
    for precision, own in results.items():
        answered, right = 100 * np.array(own).T
        kept = f"{SPLITS - (right < precision).sum()} of {SPLITS}"
        yield [precision, kept, int((answered == 0).sum()), f"{answered.mean():.0f}", f"{np.nanmean(right):.1f}"]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    tests = {name: hf_mcan.load_examples(data / DATA_SETS[name][2]).to_list() for name in FIELDS}
    empty = {
        kind: [{"image": file, "question": "What is this?"} for file in files]
        for kind, files in empty_pictures(work / "empty").items()
    }
    titles = [DATA_SETS[name][0] for name in FIELDS]
    pictures, questions, predictors = [], [], {}
    for name, title in zip(FIELDS, titles, strict=True):
        measure(data, work, name, "all", "0", "balanced")
        predictors[name] = Predictor.load(work / f"{name}-all-balanced-0")
        of_pictures, of_questions = familiarity(predictors[name], name, tests, empty)
        pictures.append([title, *of_pictures])
        questions.append([title, *of_questions])
    publish("unfamiliar-pictures", ["Trained on", *titles, "Blank", "Noise"], pictures, page="results.md")
    publish(
        "unfamiliar-questions", ["Trained on", *titles, "Other languages", "Giraffes"], questions, page="results.md"
    )
    header = ["Precision", "Splits that keep it", "Splits that answer nothing", "Answered", "Right"]
    publish("promise", header, list(promises(predictors["slake"], tests["slake"])), page="results.md")
