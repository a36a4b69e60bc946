"""A student of BLIP: python benchmarks/few_labels.py DATA_FOLDER WORK_FOLDER

It asks five questions of 1,000 COCO photographs, and scores on a fifth of them.
"""

import statistics
import sys
from pathlib import Path

import torch
from measuring import alternate, publish, ratio, scored
from new_pictures import blip_asker
from transformers import pipeline

import hf_mcan
from hf_mcan.labelling.local_teachers import BlipTeacher
from hf_mcan.labelling.teacher import Asked
from hf_mcan.processing.pictures import read_picture
from hf_mcan.processing.question_encoder import BLIP_VQA

QUESTIONS = [
    "Is there a person in the picture?",
    "Is this indoors or outdoors?",
    "Is there an animal in the picture?",
    "Is there any food in the picture?",
    "Is it day or night?",
]


def student(data, work):
    pictures = list(dict.fromkeys(hf_mcan.load_examples(data / "coco-vqa/validation.jsonl")["image"]))
    for name, part in (("coco.csv", pictures[:800]), ("coco-test.csv", pictures[800:])):
        hf_mcan.label(part, work / name, questions=QUESTIONS)
    test = hf_mcan.load_examples(work / "coco-test.csv")
    scores = scored(work / "student", work / "coco.csv", test, settings={"holdout": 0})
    own = [[row["answer"] for row in test if row["question"] == question] for question in QUESTIONS]
    commonest = 100 * sum(answers.count(statistics.mode(answers)) for answers in own) / len(test)
    vqa, teacher = pipeline("vqa", model=str(work / "student")), BlipTeacher(BLIP_VQA, torch.device("cpu"))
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
    student(*map(Path, sys.argv[1:3]))
