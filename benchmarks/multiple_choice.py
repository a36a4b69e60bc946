"""The pretrained model among four choices: python benchmarks/multiple_choice.py COCO_FOLDER

The wrong choices are the answers of random questions in the same file, so they are as common, and as often unseen, as
right ones. They come from any question, or from those with the same first two words. Yes/no questions are left out.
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
from hf_mcan.training.distilling import UNLISTED_ANSWERS, read_pool


def with_choices(file, words):
    rows = [row | {"answer": label_key(row["answer"])} for row in hf_mcan.load_examples(file)]
    rows = [row for row in rows if row["answer"] not in ("yes", "no")]
    by_type, rng, made = defaultdict(list), random.Random(0), []
    for row in rows:
        by_type[type_of(row, words)].append(row["answer"])
    for row in rows:
        pool = by_type[type_of(row, words)]
        if len(choices := list(dict.fromkeys([row["answer"], *rng.sample(pool, len(pool))]))[:4]) == 4:
            made.append(
                {name: row[name] for name in ("image", "question", "answer")} | {"choices": rng.sample(choices, 4)}
            )
    return made


def type_of(row, words):
    return tuple(row["question"].lower().split()[:words])


def with_articles(rows, share):
    draw = random.Random(1)

    def worded(choice):
        return f"{draw.choice(['a', 'the'])} {choice}" if draw.random() < share else choice

    for row in rows:
        choices = [worded(choice) for choice in row["choices"]]
        yield row | {"choices": choices, "answer": choices[row["choices"].index(row["answer"])]}


def accuracy(rows):
    given = hf_mcan.predict("mcan-base", Dataset.from_list(rows))
    return sum(one["answer"] == row["answer"] for one, row in zip(given, rows, strict=True)) / len(rows)


def figures(rows):
    share = accuracy(rows)
    low, high = wilson_interval(share, len(rows))
    worded = [f"{100 * accuracy(list(with_articles(rows, part))):.1f}" for part in (0.5, 1)]
    return [f"{len(rows):,}", f"{100 * share:.1f} ({low:.0f} to {high:.0f})", *worded]


if __name__ == "__main__":
    data = Path(sys.argv[1])
    validation = data / "validation.jsonl"
    listed = hf_mcan.MCANConfig.from_pretrained(hf_mcan.pretrained()).answers
    pool = read_pool(data / "more-questions.csv.gz", hf_mcan.load_examples(validation)["question"][:])
    kinds = dict.fromkeys(pool.answers_beside(listed, UNLISTED_ANSWERS), "distilled by its text")
    kinds |= dict.fromkeys(map(label_key, listed), "listed")
    table = []
    for source, words in {"any question": 0, "similar questions": 2}.items():
        by_kind = {"listed": [], "distilled by its text": [], "kept out of distillation": []}
        for row in with_choices(validation, words):
            by_kind[kinds.get(row["answer"], "kept out of distillation")].append(row)
        table += [[source, kind, *figures(rows)] for kind, rows in by_kind.items()]
    header = ["Wrong choices from", "The right answer is", "Questions", "Accuracy", "Articles on half", "On all"]
    publish("multiple-choice", header, table, page="results.md")
