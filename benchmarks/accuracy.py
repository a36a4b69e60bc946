"""The accuracy table of docs/results.md: python benchmarks/accuracy.py DATA_FOLDER WORK_FOLDER [DATA_SET:MODEL:RUN ...]

DATA_FOLDER holds daquar/, coco-vqa/ and vqa-rad/. Finished runs in WORK_FOLDER are kept. A run is a seed and, for the
unseen scans, a third of the scans to leave out. Run 0 is calibrated. The rest hold nothing out, which gives the weights
of the final fit in half the time.
"""

import json
import random
import statistics
import sys
from pathlib import Path

from measuring import publish

import hf_mcan
from hf_mcan.support.files import write_json

RUNS = 3
MODELS = {"blind": {"settings": {"blind": True}}, "fast": {"preset": "fast"}, "best": {"preset": "best"}}


def files(train, test, images=None):
    def load(data, run):
        return [hf_mcan.load_examples(data / name, images=images and data / images) for name in (train, test)]

    return load


def unseen_scans(data, run):
    examples = hf_mcan.load_examples(data / "vqa-rad/trainset.json", images=data / "vqa-rad/images")
    scans = sorted(set(examples["image"]))
    random.Random(0).shuffle(scans)
    left_out = set(scans[run::RUNS])
    is_left_out = [scan in left_out for scan in examples["image"]]
    return [examples.select([row for row, one in enumerate(is_left_out) if one == side]) for side in (False, True)]


DATA_SETS = {
    "daquar": ("DAQUAR", files("daquar/train.csv", "daquar/validation.csv")),
    "coco": ("COCO subset", files("coco-vqa/train.jsonl", "coco-vqa/validation.jsonl")),
    "scans": ("VQA-RAD, unseen scans", unseen_scans),
    "rad": ("VQA-RAD, published split", files("vqa-rad/trainset.json", "vqa-rad/testset.json", "vqa-rad/images")),
}


def measure(data, work, name, model, run):
    folder, options = work / f"{name}-{model}-{run}", MODELS[model]
    if not folder.with_suffix(".json").exists():
        training, test = DATA_SETS[name][1](data, run)
        settings = options.get("settings", {}) | (
            {"holdout": 0} if run or model == "blind" else {"question_only": False}
        )
        hf_mcan.train(training, folder, seed=run, resume=True, **options | {"settings": settings})
        write_json(folder.with_suffix(".json"), hf_mcan.evaluate(folder, test))


def row(work, name):
    runs = {
        model: [json.loads(file.read_text()) for file in sorted(work.glob(f"{name}-{model}-?.json"))]
        for model in MODELS
    }

    def accuracy(results):
        each = [one["accuracy"] for one in results]
        shown = f" ({', '.join(f'{one:.1f}' for one in each)})" * (len(each) > 1)
        return f"{statistics.mean(each):.1f}{shown}" if each else "not run"

    commonest = statistics.mean(one["commonest_answer_accuracy"] for one in runs["fast"])
    errors = [f"{runs[model][0]['calibration_error']:.1f}" for model in ("fast", "best") if runs[model]]
    return [DATA_SETS[name][0], f"{commonest:.1f}", *map(accuracy, runs.values()), " / ".join(errors)]


if __name__ == "__main__":
    data, work, *asked = sys.argv[1:]
    everything = [f"{name}:{model}:{run}" for name in DATA_SETS for model in MODELS for run in range(RUNS)]
    for name, model, run in (one.split(":") for one in asked or everything):
        measure(Path(data), Path(work), name, model, int(run))
    header = ["Data", "Commonest answer", "Question only", "fast", "best", "Calibration error, fast / best"]
    done = [name for name in DATA_SETS if Path(work, f"{name}-fast-0.json").exists()]
    publish("accuracy", header, [row(Path(work), name) for name in done], page="results.md")
