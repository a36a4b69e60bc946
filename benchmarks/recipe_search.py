"""The search behind each family's small-data settings: python benchmarks/recipe_search.py VQA_RAD_FOLDER WORK_FOLDER

Every family gets the same trials, at a third of the usual length, on a fifth of the training file's questions.
"""

import sys
from pathlib import Path

from measuring import publish

import hf_mcan

PLAIN = {"output_scale": 1, "learning_rate": 2e-3}
TRIALS = {"As MCAN's": {}, "output_scale=8": {"output_scale": 8}}


def held_out_accuracy(data, work, model, trial):
    settings = PLAIN | TRIALS[trial] | {"holdout": 0.2, "final_fit": False, "question_only": False, "calibrate": False}
    options = {"images": data / "images", "group_by": "qid", "preset": "fast", "epochs": 8, "resume": True}
    folder = work / f"{model}-{list(TRIALS).index(trial)}"
    return hf_mcan.train(data / "trainset.json", folder, model=model, settings=settings, **options)["scores"][
        "accuracy"
    ]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    rows = [
        [model, *(f"{held_out_accuracy(data, work, model, trial):.1f}" for trial in TRIALS)]
        for model in sys.argv[3:] or hf_mcan.FAMILIES
    ]
    publish("recipe-search", ["Family", *TRIALS], rows, page="results.md")
