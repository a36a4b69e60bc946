"""The presets' table: python benchmarks/accuracy.py DATA_FOLDER WORK_FOLDER [DATA_SET:MODEL:RUN ...]

DATA_FOLDER holds daquar/, coco-vqa/ and vqa-rad/. Finished runs in WORK_FOLDER are kept. A run is a seed and, for the
unseen scans, a third of the scans to leave out. Only a preset's run 0 is calibrated. The rest hold nothing out, which
gives the weights of the final fit in half the time.
"""

import json
import random
import statistics
import sys
from pathlib import Path

from measuring import publish

import hf_mcan
from hf_mcan.evaluation.scores import question_score
from hf_mcan.evaluation.summary import percent
from hf_mcan.support.files import write_json

RUNS = 3
PRESETS = ["fast", "balanced", "best"]
MODELS = {name: {"preset": name} for name in PRESETS}
MODELS["blind"] = {"preset": "fast", "settings": {"blind": True}}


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


daquar = files("daquar/train.csv", "daquar/validation.csv")
coco = files("coco-vqa/train.jsonl", "coco-vqa/validation.jsonl")


def hundred_labels(data, run):
    training, test = daquar(data, run)
    return training.select(random.Random(run).sample(range(len(training)), 100)), test


def little_coco(data, run):
    parts = zip(coco(data, run), (300, 150), strict=True)
    kept = ((examples, set(sorted(set(examples["image"]))[:pictures])) for examples, pictures in parts)
    return [examples.filter(names.__contains__, input_columns="image") for examples, names in kept]


DATA_SETS = {
    "daquar": ("DAQUAR", daquar),
    "hundred": ("DAQUAR, 100 labels", hundred_labels),
    "coco": ("COCO subset", coco),
    "little": ("COCO, 300 pictures to 150", little_coco),
    "scans": ("VQA-RAD, unseen scans", unseen_scans),
    "rad": ("VQA-RAD, published split", files("vqa-rad/trainset.json", "vqa-rad/testset.json", "vqa-rad/images")),
}


def untrained(data, work, name, run):
    """BLIP-VQA's own answers, as `label` gives them."""
    test = DATA_SETS[name][1](data, run)[1]
    hf_mcan.label(test.select_columns(["image", "question"]), table := work / f"{name}-blip-{run}.csv")
    pairs = zip(hf_mcan.load_examples(table)["answer"], test["answers"], strict=True)
    write_json(
        table.with_suffix(".json"), {"accuracy": percent([question_score(one or "", right) for one, right in pairs])}
    )


def measure(data, work, name, model, run):
    if model == "blip":
        return untrained(data, work, name, run)
    folder, options = work / f"{name}-{model}-{run}", MODELS[model]
    if not folder.with_suffix(".json").exists():
        training, test = DATA_SETS[name][1](data, run)
        calibrates = not run and model in PRESETS and name not in ("hundred", "little", "rad")
        settings = options.get("settings", {}) | ({"question_only": False} if calibrates else {"holdout": 0})
        hf_mcan.train(training, folder, seed=run, resume=True, **options | {"settings": settings})
        write_json(folder.with_suffix(".json"), hf_mcan.evaluate(folder, test) | {"calibrated": calibrates})
    return None


def results(work, name, model):
    return [json.loads(file.read_text()) for file in sorted(work.glob(f"{name}-{model}-?.json"))]


def accuracy(runs):
    each = [one["accuracy"] for one in runs]
    shown = f" ({', '.join(f'{one:.1f}' for one in each)})" * (len(each) > 1)
    return f"{statistics.mean(each):.1f}{shown}" if each else "not run"


def preset_row(work, name):
    commonest = statistics.mean(one["commonest_answer_accuracy"] for one in results(work, name, "fast"))
    firsts = [one for preset in PRESETS for one in results(work, name, preset)[:1] if one["calibrated"]]
    scores = [accuracy(results(work, name, model)) for model in ("blind", "blip", *PRESETS)]
    return [
        DATA_SETS[name][0],
        f"{commonest:.1f}",
        *scores,
        " / ".join(f"{one['calibration_error']:.1f}" for one in firsts),
    ]


if __name__ == "__main__":
    data, work, *asked = sys.argv[1:]
    data, work = Path(data), Path(work)
    pairs = [f"{name}:{model}" for name in DATA_SETS for model in ("blind", "blip", *PRESETS)]
    for name, model, run in (
        one.split(":") for one in asked or [f"{pair}:{run}" for pair in pairs for run in range(RUNS)]
    ):
        measure(data, work, name, model, int(run))
    header = ["Data", "Commonest answer", "Question only", "BLIP, untrained", *PRESETS, "Calibration error, by preset"]
    publish(
        "accuracy",
        header,
        [preset_row(work, name) for name in DATA_SETS if results(work, name, "fast")],
        page="results.md",
    )
