"""Four-way choices from the COCO subset: python benchmarks/multiple_choice.py COCO_FOLDER WORK_FOLDER

A question's type is its first two words. Its wrong choices are the answers of random questions of that type in its own
file, so they are as common, and as often unseen, as right ones. Yes/no questions are left out.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

from datasets import Dataset
from measuring import publish

import hf_mcan
from hf_mcan.evaluation.summary import wilson_interval
from hf_mcan.models.answers import label_key


def with_choices(file):
    rows = [row | {"answer": label_key(row["answer"])} for row in hf_mcan.load_examples(file)]
    rows = [row for row in rows if row["answer"] not in ("yes", "no")]
    by_type, rng, made = defaultdict(list), random.Random(0), []
    for row in rows:
        by_type[type_of(row)].append(row["answer"])
    for row in rows:
        pool = by_type[type_of(row)]
        if len(choices := list(dict.fromkeys([row["answer"], *rng.sample(pool, len(pool))]))[:4]) == 4:
            made.append(
                {name: row[name] for name in ("image", "question", "answer")} | {"choices": rng.sample(choices, 4)}
            )
    return made


def type_of(row):
    return tuple(row["question"].lower().split()[:2])


def answers(model, rows):
    return [one["answer"] for one in hf_mcan.predict(model, Dataset.from_list(rows))]


def figures(model, test):
    known = set(map(label_key, hf_mcan.MCANConfig.from_pretrained(model).id2label.values()))
    given, cells = answers(model, test), []
    for is_seen in (True, False):
        right = [
            one == row["answer"] for one, row in zip(given, test, strict=True) if (row["answer"] in known) == is_seen
        ]
        share = sum(right) / len(right)
        cells.append(
            "{:.1f} ({:.0f} to {:.0f}) on {:,}".format(100 * share, *wilson_interval(share, len(right)), len(right))
        )
    reversed_given = answers(model, [row | {"choices": row["choices"][::-1]} for row in test])
    return [*cells, sum(one != other for one, other in zip(given, reversed_given, strict=True))]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:])
    training = {"choices": Dataset.from_list(with_choices(data / "train.jsonl")), "open answers": data / "train.jsonl"}
    folders = {"choices": work / "coco-choices", "open answers": work / "coco-open"}
    for name, examples in training.items():
        hf_mcan.train(examples, folders[name], preset="fast", seed=1, resume=True, settings={"holdout": 0})
    test = with_choices(data / "validation.jsonl")
    header = ["Trained on", "Right answer seen in training", "Not seen", "Changed by reversing the choices"]
    publish(
        "multiple-choice",
        header,
        [[name, *figures(folder, test)] for name, folder in folders.items()],
        page="results.md",
    )
