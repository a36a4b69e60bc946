"""The presets, and the default beside its experts: python benchmarks/accuracy.py DATA WORK [SET:LABELS:RUN:PRESET ...]

DATA holds daquar/, coco-vqa/, slake/ and vqa-rad/. A run is a draw of few labels, or else a seed and, for VQA-RAD,
a third of the scans to score on. Finished runs in WORK are kept. Each preset has its own cache there, which is empty
for the first run on a data set.
"""

import copy
import os
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from hf_mcan.features.grounding import grounder_scores, score_keys
from measuring import publish

import hf_mcan
from hf_mcan.answering.predictor import Predictor
from hf_mcan.evaluation.scores import question_score
from hf_mcan.evaluation.summary import Outcome, percent
from hf_mcan.planning.recipes import DEFAULT_PRESET, PRESETS
from hf_mcan.processing.grounder import DEFAULT_GROUNDER, Grounder
from hf_mcan.questions.answer_list import common_answers
from hf_mcan.support.files import read_json, write_json

RUNS, LABELS = 3, ("all", "360", "100")
TEST_OF_FEW = 600  # the first so many questions score each draw
COLUMNS = {"Default": "accuracy", "Network alone": "network", "BLIP alone": "blip"}
COLUMNS |= {"Calibration error": "calibration_error"}


def files(*parts):
    """Each part is a file, and how many of its rows are used."""

    def load(data, run):
        loaded = ((hf_mcan.load_examples(data / file), rows) for file, rows in parts)
        return [examples.select(range(rows or len(examples))) for examples, rows in loaded]

    return load


def unseen_scans(data, run):
    examples = hf_mcan.load_examples(data / "vqa-rad/trainset.json", images=data / "vqa-rad/images")
    random.Random(0).shuffle(scans := sorted(set(images := examples["image"][:])))
    left_out = set(scans[run::RUNS])
    return [examples.select([n for n, one in enumerate(images) if (one in left_out) == side]) for side in (False, True)]


DATA_SETS = {  # the title, the training and test rows, and the numbers of labels and presets that are tried
    "daquar": ("DAQUAR", files(("daquar/train.csv", None), ("daquar/validation.csv", None)), LABELS, PRESETS),
    "coco": ("COCO", files(("coco-vqa/train.jsonl", 3000), ("coco-vqa/validation.jsonl", 900)), LABELS, ()),
    "slake": ("SLAKE", files(("slake/train.csv", None), ("slake/validation.csv", None)), LABELS, PRESETS),
    "scans": ("VQA-RAD", unseen_scans, LABELS[:1], PRESETS),
}


def experts_alone(folder, test):
    predictor = Predictor.load(folder)
    questions, processor = predictor.read(test, {}, lambda examples: examples)[0], copy.copy(predictor.processor)
    if mix := predictor.model.mix:
        for name in ("grounder_weight", "probe_weight"):
            getattr(mix, name, torch.empty(0)).zero_()
        mix.bias = torch.where(mix.network_weights > 0, 0, -1e3)
    if not (is_kept := processor.grounder is not None):
        processor.grounder = Grounder.from_name(DEFAULT_GROUNDER).at_its_quickest()
        processor.answers = predictor.model.config.answers + common_answers()
    scores = grounder_scores(processor, questions)
    keys = score_keys(questions)
    best = [processor.answers[scores(key)[0, : len(processor.answers)].argmax()] for key in keys]
    blip = percent(list(map(question_score, best, questions.columns["answers"])))
    return {"blip": blip, "network": percent(Outcome.of(predictor, questions).scores), "is_kept": is_kept}


def measure(data, work, name, labels, run, preset):
    if (file := work / f"{name}-{labels}-{preset}-{run}.json").exists():
        return
    os.environ["HF_MCAN_CACHE"] = str(work / f"cache-{preset}")
    (training, test), seed = DATA_SETS[name][1](data, int(run)), int(run)
    if labels != "all":
        training, seed = training.select(random.Random(seed).sample(range(len(training)), int(labels))), 0
        test = test.select(range(TEST_OF_FEW))
    settings = {"question_only": (labels, run) == ("all", "0")}  # it changes no weight, so only the timed run has it
    folder, started = file.with_suffix(""), time.process_time()
    hf_mcan.train(training, folder, overwrite=True, preset=preset, seed=seed, settings=settings)
    results = {"minutes": (time.process_time() - started) / 60} | hf_mcan.evaluate(folder, test)
    write_json(file, results | (experts_alone(folder, test) if preset == DEFAULT_PRESET else {}))


def finished(work, name, labels, preset):
    return [read_json(file) for file in sorted(work.glob(f"{name}-{labels}-{preset}-?.json"))]


def mean(runs, key):
    return f"{statistics.mean(run[key] for run in runs):.1f}"


def publish_tables(work):
    experts, presets = [], []
    for name, (title, _, sizes, tried) in DATA_SETS.items():
        for labels in reversed(sizes):
            if runs := finished(work, name, labels, DEFAULT_PRESET):
                kept = f"{sum(run['is_kept'] for run in runs)} of {len(runs)}"
                experts.append([title, labels, *(mean(runs, key) for key in COLUMNS.values()), kept])
        for preset in tried:
            if runs := finished(work, name, "all", preset):
                each = ", ".join(mean([run], "accuracy") for run in runs)
                presets.append([title, preset, mean(runs, "accuracy"), each, mean(runs[:1], "minutes")])
    publish("accuracy", ["Data", "Labels", *COLUMNS, "Runs that keep BLIP"], experts, page="results.md")
    publish("presets", ["Data", "Preset", "Accuracy", "Runs", "Core-minutes"], presets, page="results.md")


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    cells = [(name, labels, DEFAULT_PRESET) for name, row in DATA_SETS.items() for labels in row[2]]
    cells += [(name, "all", preset) for name, row in DATA_SETS.items() for preset in row[3]]
    for one in sys.argv[3:] or [f"{name}:{size}:{n}:{preset}" for name, size, preset in cells for n in range(RUNS)]:
        measure(data, work, *one.split(":"))
    publish_tables(work)
