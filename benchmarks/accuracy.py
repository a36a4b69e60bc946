"""The presets' and the families' tables: python benchmarks/accuracy.py DATA WORK [DATA_SET:MODEL:RUN ...]

DATA holds daquar/, coco-vqa/ and vqa-rad/. A run is a seed and, for the unseen scans, a third of the scans to leave
out; the run `time` times the work on a sample of the pictures. Only the presets are calibrated. The rest hold nothing
out, which gives the weights of the final fit in half the time. Finished runs in WORK are kept, and a cell that has
none there keeps its published figure.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from datasets import Dataset
from measuring import HERE, NOT_RUN, publish_part, scored
from transformers import pipeline

import hf_mcan
from hf_mcan.evaluation.scores import question_score
from hf_mcan.evaluation.summary import percent
from hf_mcan.support.files import read_json, write_json

RUNS, FITS, TIMED_PICTURES = 3, 3, 32
PRESETS = ["fast", "balanced", "best"]
FAMILIES = ["hiecoatt-parallel", "hiecoatt-alternating", "dcn"]
MODELS = {name: {"preset": name} for name in PRESETS} | {name: {"preset": "fast", "model": name} for name in FAMILIES}
MODELS["blind"] = {"preset": "fast", "settings": {"blind": True}}
MODELS["fp32"] = {"preset": "fast", "encoder": "google/siglip-base-patch16-224"}
MODELS["160"] = {"preset": "fast", "image_size": 160}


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


def hundred_labels(load):
    def fewer(data, run):
        training, test = load(data, run)
        return training.select(random.Random(run).sample(range(len(training)), 100)), test

    return fewer


DATA_SETS = {
    "daquar": ("DAQUAR", daquar),
    "coco": ("COCO subset", coco),
    "scans": ("VQA-RAD, unseen scans", unseen_scans),
    "rad": ("VQA-RAD, published split", files("vqa-rad/trainset.json", "vqa-rad/testset.json", "vqa-rad/images")),
}
NEW_PICTURES = ["daquar", "coco", "scans"]
DATA_SETS |= {f"{name}100": (DATA_SETS[name][0], hundred_labels(DATA_SETS[name][1])) for name in NEW_PICTURES}


def untrained(data, work, name, run):
    """BLIP-VQA's own answers, as `label` gives them."""
    test = DATA_SETS[name][1](data, run)[1]
    hf_mcan.label(test.select_columns(["image", "question"]), table := work / f"{name}-blip-{run}.csv")
    pairs = zip(hf_mcan.load_examples(table)["answer"], test["answers"], strict=True)
    write_json(
        table.with_suffix(".json"), {"accuracy": percent([question_score(one or "", right) for one, right in pairs])}
    )


def timed(data, work, name, model):
    """Encoding, from the pace on a few pictures with an empty cache, and a run's fits, from one of full length."""
    training = DATA_SETS[name][1](data, 1)[0]
    pictures = list(dict.fromkeys(training["image"]))
    first, sample = (
        training.filter(part.__contains__, input_columns="image")
        for part in (pictures[:2], pictures[2 : 2 + TIMED_PICTURES])
    )
    # All the answers with the sample's pictures and questions: the same work to fit, and little to encode.
    cycled = sample.select([row % len(sample) for row in range(len(training))])
    stand_in = {"image": cycled["image"][:], "question": cycled["question"][:], "answer": training["answer"][:]}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        record = hf_mcan.train(Dataset.from_dict(stand_in), folder, preset=model, settings={"holdout": 0})
        vqa = pipeline("vqa", model=folder)
        with mock.patch.dict(os.environ, HF_MCAN_CACHE=cache):
            hf_mcan.predict(vqa, first)  # loads the networks
            started = time.perf_counter()
            hf_mcan.predict(vqa, sample)
            encoding = (time.perf_counter() - started) * len(pictures) / TIMED_PICTURES
    fitting = FITS * record["history"][-1]["train_runtime"]
    write_json(work / f"{name}-{model}-time.json", {"encoding": encoding, "fitting": fitting})


def trained(data, work, name, model, run):
    folder, options = work / f"{name}-{model}-{run}", MODELS[model]
    training, test = DATA_SETS[name][1](data, run)
    calibrates = model in PRESETS and name != "rad"
    settings = options.get("settings", {}) | ({"question_only": False} if calibrates else {"holdout": 0})
    scored(folder, training, test, seed=run, **options | {"settings": settings})


def measure(data, work, name, model, run):
    if (work / f"{name}-{model}-{run}.json").exists():
        return
    if run == "time":
        timed(data, work, name, model)
    elif model == "blip":
        untrained(data, work, name, int(run))
    else:
        trained(data, work, name, model, int(run))


def results(work, name, model, run="?"):
    return [read_json(file) for file in sorted(work.glob(f"{name}-{model}-{run}.json"))]


def mean_of_runs(work, name, model, score="accuracy"):
    each = [one[score] for one in results(work, name, model)]
    shown = f" ({', '.join(f'{one:.1f}' for one in each)})" * (len(each) > 1)
    return f"{statistics.mean(each):.1f}{shown}" if each else NOT_RUN


def minutes(work, name, preset):
    for seconds in results(work, name, preset, "time"):
        return f"{seconds['encoding'] / 60:.0f} + {seconds['fitting'] / 60:.0f}"
    return NOT_RUN


def preset_row(work, name, preset):
    times = {row["Work"]: row["Ours (ms)"] for row in read_json(HERE / "results/speed-cpu.json")["rows"]}
    return {
        "Data": DATA_SETS[name][0],
        "Preset": preset,
        "Accuracy": mean_of_runs(work, name, preset),
        "With 100 labels": mean_of_runs(work, f"{name}100", preset),
        "Question only": mean_of_runs(work, name, "blind"),
        "BLIP, untrained": mean_of_runs(work, name, "blip"),
        "Calibration error": mean_of_runs(work, name, preset, "calibration_error"),
        "Encoding + training (min)": minutes(work, name, preset),
        "One answer (ms)": times[f"One question on a new picture: {preset}"],
    }


def publish_tables(work):
    rows = [preset_row(work, name, preset) for name in NEW_PICTURES for preset in PRESETS]
    publish_part("accuracy", rows, "results.md")
    for table, (page, names, models) in COMPARISONS.items():
        rows = [
            {"Model": title} | {DATA_SETS[name][0]: mean_of_runs(work, name, model) for name in names}
            for model, title in models.items()
        ]
        publish_part(table, rows, page)


COMPARISONS = {
    "families": ("results.md", ["coco", "rad"], {"fast": "mcan"} | {name: name for name in FAMILIES}),
    "quicker": (
        "speed.md",
        ["coco", "scans"],
        {"fp32": "fast, in fp32", "fast": "fast", "160": "fast, --image-size 160"},
    ),
}
EVERYTHING = [
    *(f"{name}{few}:{preset}" for name in NEW_PICTURES for few in ("", "100") for preset in PRESETS),
    *(f"{name}:{floor}" for name in NEW_PICTURES for floor in ("blind", "blip")),
    *(f"{name}:{model}" for _, names, models in COMPARISONS.values() for name in names for model in models),
]

if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    everything = [f"{pair}:{run}" for pair in EVERYTHING for run in range(RUNS)]
    everything += [f"{name}:{preset}:time" for name in NEW_PICTURES for preset in PRESETS]
    for one in sys.argv[3:] or everything:
        measure(data, work, *one.split(":"))
    publish_tables(work)
