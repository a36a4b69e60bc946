"""A model's accuracy beside that of its int8 export: python benchmarks/int8_accuracy.py MODEL DATA"""

import argparse
import tempfile
from itertools import groupby

import hf_mcan
from hf_mcan.evaluation.scores import question_score
from hf_mcan.evaluation.summary import percent
from hf_mcan.sharing.runner import Runner

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--images")
    options = parser.parse_args()
    examples = hf_mcan.load_examples(options.data, images=options.images).sort("image")
    with tempfile.TemporaryDirectory() as folder:
        hf_mcan.export(options.model, folder, int8=True)
        runner = Runner(folder)
    pictures = groupby(examples, lambda row: row["image"])
    int8 = [
        best["answer"] for image, rows in pictures for [best] in runner(image, [row["question"] for row in rows], 1)
    ]
    exact = [one["answer"] for one in hf_mcan.predict(options.model, examples)]
    before, after = (percent(list(map(question_score, answers, examples["answers"]))) for answers in (exact, int8))
    changed = sum(one != other for one, other in zip(exact, int8, strict=True))
    print(f"{before} becomes {after} in int8; {changed} of {len(examples):,} answers change")
