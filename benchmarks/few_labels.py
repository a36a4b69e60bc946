"""Starting from a teacher: python benchmarks/few_labels.py DATA_FOLDER WORK_FOLDER [curve|student]

`curve` replaces more and more of BLIP's answers on DAQUAR with people's. `student` asks five questions of 1,000 COCO
photographs, and scores on a fifth of them.
"""

import random
import statistics
import sys
from pathlib import Path

import torch
from measuring import HERE, alternate, publish, ratio, scored
from new_pictures import blip_asker
from transformers import pipeline

import hf_mcan
from hf_mcan.evaluation.scores import question_score
from hf_mcan.labelling.local_teachers import BlipTeacher
from hf_mcan.labelling.teacher import Asked
from hf_mcan.processing.grounder import DEFAULT_GROUNDER
from hf_mcan.processing.pictures import read_picture
from hf_mcan.support.figures import BLUE, GREY, new_figure

QUESTIONS = [
    "Is there a person in the picture?",
    "Is this indoors or outdoors?",
    "Is there an animal in the picture?",
    "Is there any food in the picture?",
    "Is it day or night?",
]
STYLES = [{"color": BLUE, "marker": "o"}, {"color": "black", "ls": "--"}, {"color": GREY, "marker": "s"}]


def taught(examples, file):
    hf_mcan.label(examples.select_columns(["image", "question"]), file)
    return hf_mcan.load_examples(file)


def curve(data, work):
    people, test = (hf_mcan.load_examples(data / "daquar" / name) for name in ("train.csv", "validation.csv"))
    teachers, order = taught(people, work / "daquar.csv"), random.Random(0).sample(range(len(people)), len(people))
    pairs = zip(taught(test, work / "daquar-test.csv")["answer"], test["answers"], strict=True)
    alone = 100 * statistics.mean(question_score(answer or "", right) for answer, right in pairs)

    def accuracy(name, sources, **settings):
        return scored(work / name, sources, test, settings={"holdout": 0} | settings)["accuracy"]

    rows = []
    for count in (0, 100, 500, len(people)):
        own = [people.select(order[:count])] * bool(count)
        ours, blind = (
            accuracy(f"ours-{count}", [teachers, *own]),
            accuracy(f"blind-{count}", [teachers, *own], blind=True),
        )
        rows.append([count, ours, alone, blind, accuracy(f"people-{count}", own) if 0 < count < len(people) else None])
    header = ["People's answers", "Ours", "The teacher alone", "The question alone", "Ours, without the teacher's rows"]
    with new_figure(6, 3.4, HERE.parent / "docs" / "few-labels.png") as figure:
        axes = figure.subplots()
        for column, style in enumerate(STYLES, 1):
            axes.plot([f"{row[0]:,}" for row in rows], [row[column] for row in rows], label=header[column], **style)
        axes.set(xlabel=header[0], ylabel="Accuracy on new pictures (%)")
        axes.legend()
    cells = [[f"{count:,}", *("" if one is None else f"{one:.1f}" for one in rest)] for count, *rest in rows]
    publish("few-labels", header, cells, page="results.md")


def student(data, work):
    pictures = list(dict.fromkeys(hf_mcan.load_examples(data / "coco-vqa/validation.jsonl")["image"]))
    for name, part in (("coco.csv", pictures[:800]), ("coco-test.csv", pictures[800:])):
        hf_mcan.label(part, work / name, questions=QUESTIONS)
    test = hf_mcan.load_examples(work / "coco-test.csv")
    scores = scored(work / "student", work / "coco.csv", test, settings={"holdout": 0})
    own = [[row["answer"] for row in test if row["question"] == question] for question in QUESTIONS]
    commonest = 100 * sum(answers.count(statistics.mode(answers)) for answers in own) / len(test)
    vqa, teacher = pipeline("vqa", model=str(work / "student")), BlipTeacher(DEFAULT_GROUNDER, torch.device("cpu"))
    asked, published = [Asked(question, None) for question in QUESTIONS], blip_asker()
    seconds = alternate(
        {
            "student": lambda turn: vqa(pictures[turn], QUESTIONS),
            "published": lambda turn: published(pictures[turn], QUESTIONS),
            "teacher": lambda turn: teacher.answer(read_picture(pictures[turn]), asked),
        },
        10,
    )
    cells = {
        "Agreement on new pictures": f"{scores['agreement']:.1f}",
        "Each question's commonest answer": f"{commonest:.1f}",
        "Speed-up over the teacher, as label runs it": f"{ratio(seconds, 'teacher', 'student'):.1f}x",
        "Over BLIP as published": f"{ratio(seconds, 'published', 'student'):.1f}x",
    }
    publish("student", list(cells), [list(cells.values())], page="results.md")


if __name__ == "__main__":
    for study in sys.argv[3:] or ["curve", "student"]:
        {"curve": curve, "student": student}[study](*map(Path, sys.argv[1:3]))
