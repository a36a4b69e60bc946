"""Accuracy on new pictures: python benchmarks/accuracy.py DATA WORK [SET:LABELS:RUN:PRESET ...]

DATA holds daquar/, coco-vqa/, slake/ and pathvqa/. A run is a draw of few labels, or else a seed. With 0 labels, it
scores the pretrained model and its teacher. Finished runs in WORK are kept.
"""

import random
import statistics
import sys
from pathlib import Path

from measuring import publish

import hf_mcan
from hf_mcan.features.joining import QuestionReader
from hf_mcan.planning.recipes import DEFAULT_PRESET, PRESETS, TINY
from hf_mcan.processing.grounder import Grounder
from hf_mcan.processing.question_encoder import BLIP_VQA
from hf_mcan.support.files import read_json, write_json
from hf_mcan.training.distilling import teacher_accuracy

RUNS = 3
FEW = ("100", "360")
TEST_OF_FEW = 600  # the first so many questions score each draw
DATA_SETS = {  # the title, the files, and how many training rows are used
    "daquar": ("DAQUAR", "daquar/train.csv", "daquar/validation.csv", None),
    "slake": ("SLAKE", "slake/train.csv", "slake/validation.csv", None),
    "pathvqa": ("PathVQA", "pathvqa/train.csv", "pathvqa/validation.csv", None),
    "coco": ("COCO", "coco-vqa/train.jsonl", "coco-vqa/validation.jsonl", 3000),
}


def untrained(test, preset):
    if preset != DEFAULT_PRESET:
        return hf_mcan.evaluate(PRESETS[preset].start, test)
    processor = hf_mcan.MCANProcessor.from_pretrained(hf_mcan.pretrained())
    teacher = Grounder.from_name(BLIP_VQA).in_half(processor.encoder.half, processor.encoder.int8)
    questions = QuestionReader({}).join(test, processor.encoder, teacher)
    answers = hf_mcan.MCANConfig.from_pretrained(hf_mcan.pretrained()).answers
    return hf_mcan.evaluate("mcan-base", test) | {
        "blip": teacher_accuracy(teacher, answers, questions),
        "on_test_of_few": hf_mcan.evaluate("mcan-base", test.select(range(TEST_OF_FEW)))["accuracy"],
    }


def measure(data, work, name, labels, run, preset):
    file = work / f"{name}-{labels}-{preset}-{run}.json"
    if file.exists():
        return
    _, training_file, test_file, rows = DATA_SETS[name]
    test = hf_mcan.load_examples(data / test_file)
    if labels == "0":
        write_json(file, untrained(test, preset))
        return
    training = hf_mcan.load_examples(data / training_file)
    training = training.select(range(rows or len(training)))
    seed = int(run)
    if labels != "all":
        training = training.select(random.Random(seed).sample(range(len(training)), int(labels)))
        test = test.select(range(TEST_OF_FEW))
        seed = 0
    folder = file.with_suffix("")
    settings = {"question_only": False}  # that baseline changes no weight
    record = hf_mcan.train(training, folder, overwrite=True, preset=preset, seed=seed, settings=settings)
    write_json(file, hf_mcan.evaluate(folder, test) | {"tuned_share": record["tuned_share"]})


def finished(work, name, labels, preset=DEFAULT_PRESET):
    return [read_json(file) for file in sorted(work.glob(f"{name}-{labels}-{preset}-?.json"))]


def mean(runs, key="accuracy"):
    return f"{statistics.mean(run[key] for run in runs):.1f}"


def with_each(runs):
    return f"{mean(runs)} ({', '.join(mean([run]) for run in runs)})" if len(runs) > 1 else mean(runs) if runs else ""


def publish_tables(work):
    pretrained = []
    tuned = []
    presets = []
    for name, (title, *_) in DATA_SETS.items():
        start = finished(work, name, "0")
        if not start:
            continue
        tiny = with_each(finished(work, name, "0", TINY))
        pretrained.append([title, mean(start), mean(start, "blip"), mean(start, "calibration_error"), tiny])
        for labels in (*FEW, "all"):
            runs = finished(work, name, labels)
            if runs:
                before = mean(start, "accuracy" if labels == "all" else "on_test_of_few")
                figures = [before, with_each(runs), mean(runs, "calibration_error"), mean(runs, "tuned_share")]
                tuned.append([title, labels, *figures])
        if any(finished(work, name, "all", preset) for preset in PRESETS if preset != DEFAULT_PRESET):
            presets.append([title, *(with_each(finished(work, name, "all", preset)) for preset in PRESETS)])
    tables = {
        "pretrained": (["Data", "mcan-base", "BLIP-VQA", "mcan-base's calibration error", "mcan-tiny"], pretrained),
        "accuracy": (["Data", "Labels", "Before", "After", "Calibration error", "Share of tuned weights"], tuned),
        "presets": (["Data", *PRESETS], presets),
    }
    for name, (header, rows) in tables.items():
        if rows:
            publish(name, header, rows, page="results.md")


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    cells = [(name, labels, DEFAULT_PRESET) for name in DATA_SETS for labels in (*FEW, "all")]
    cells += [(name, "all", preset) for name in ("daquar", "slake", "pathvqa") for preset in PRESETS]
    everything = [f"{name}:0:0:{preset}" for name in DATA_SETS for preset in (DEFAULT_PRESET, TINY)]
    everything += [f"{name}:{labels}:{run}:{preset}" for name, labels, preset in cells for run in range(RUNS)]
    for one in sys.argv[3:] or everything:
        measure(data, work, *one.split(":"))
    publish_tables(work)
