"""The default model beside each of its experts: python benchmarks/accuracy.py DATA WORK [DATA_SET:LABELS:DRAW ...]

DATA holds daquar/, coco-vqa/ and slake/. Finished runs in WORK are kept. The network alone is the `fast` model of the
same seed, so one run gives both.
"""

import copy
import random
import statistics
import sys
from pathlib import Path

import torch
from measuring import publish

import hf_mcan
from hf_mcan.answering.answerer import Answerer
from hf_mcan.evaluation.scores import question_score
from hf_mcan.evaluation.summary import Outcome, percent
from hf_mcan.features.grounding import grounder_scores, score_keys
from hf_mcan.processing.grounder import DEFAULT_GROUNDER, Grounder
from hf_mcan.questions.answer_list import common_answers
from hf_mcan.support.files import read_json, write_json

DATA_SETS = {  # the title, and each file with how many of its rows are used
    "daquar": ("DAQUAR", ("daquar/train.csv", None), ("daquar/validation.csv", None)),
    "coco": ("COCO", ("coco-vqa/train.jsonl", 3000), ("coco-vqa/validation.jsonl", 900)),
    "slake": ("SLAKE", ("slake/train.csv", None), ("slake/validation.csv", None)),
}
DRAWS = {"100": 3, "360": 3, "all": 1}
TEST_OF_FEW = 600  # the first so many questions score each draw
COLUMNS = {"Default": "accuracy", "Network alone (fast)": "network", "BLIP alone": "blip"}
COLUMNS |= {"Calibration error": "calibration_error"}


def load(data, file, rows):
    examples = hf_mcan.load_examples(data / file)
    return examples.select(range(rows or len(examples)))


def experts_alone(folder, test):
    answerer = Answerer.load(folder)
    questions, processor = answerer.read(test, {}, lambda examples: examples)[0], copy.copy(answerer.processor)
    if mix := answerer.model.mix:
        for name in ("grounder_weight", "probe_weight"):
            getattr(mix, name, torch.empty(0)).zero_()
        mix.bias = torch.where(mix.network_weights > 0, 0, -1e3)
    if not (is_kept := processor.grounder is not None):
        processor.grounder = Grounder.from_name(DEFAULT_GROUNDER).at_its_quickest()
        processor.answers = answerer.model.config.answers + common_answers()
    scores = grounder_scores(processor, questions)
    keys = score_keys(questions)
    best = [processor.answers[scores(key)[0, : len(processor.answers)].argmax()] for key in keys]
    blip = percent(list(map(question_score, best, questions.columns["answers"])))
    return {"blip": blip, "network": percent(Outcome.of(answerer, questions).scores), "is_kept": is_kept}


def measure(data, work, name, labels, draw):
    if (file := work / f"{name}-{labels}-{draw}.json").exists():
        return
    training, test = (load(data, *part) for part in DATA_SETS[name][1:])
    if labels != "all":
        training = training.select(random.Random(int(draw)).sample(range(len(training)), int(labels)))
        test = test.select(range(TEST_OF_FEW))
    folder = file.with_suffix("")
    hf_mcan.train(training, folder, resume=True, settings={"question_only": False})  # which changes no weight
    write_json(file, hf_mcan.evaluate(folder, test) | experts_alone(folder, test))


def table_row(work, name, labels):
    runs = [read_json(file) for file in sorted(work.glob(f"{name}-{labels}-?.json"))]
    means = [f"{statistics.mean(run[key] for run in runs):.1f}" for key in COLUMNS.values()]
    return [DATA_SETS[name][0], labels, *means, f"{sum(run['is_kept'] for run in runs)} of {len(runs)}"]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    cells = [(name, labels) for name in DATA_SETS for labels in DRAWS]
    for one in sys.argv[3:] or [f"{name}:{labels}:{n}" for name, labels in cells for n in range(DRAWS[labels])]:
        measure(data, work, *one.split(":"))
    rows = [table_row(work, name, labels) for name, labels in cells if any(work.glob(f"{name}-{labels}-?.json"))]
    publish("accuracy", ["Data", "Labels", *COLUMNS, "Runs that keep BLIP"], rows, page="results.md")
