"""Each kind of model of format 5 gives the answers that were recorded when it was saved."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

import hf_mcan

FORMAT_5 = Path(__file__).parent / "fixtures" / "format-5"
TRAINED = FORMAT_5.parent / "format-1" / "trained"
RECORDED = json.loads((FORMAT_5 / "answers.json").read_text())
ASKED = [one | {"image": str(TRAINED / one["image"])} for one in RECORDED["asked"]]
MODELS = ["fast", "balanced", "balanced-without-blip", "best", "best-without-blip", "fine-tuned"]


def check_answers(ranked, name, tolerance=1e-4):
    for answers, recorded in zip(ranked, RECORDED[name], strict=True):
        assert {one["answer"]: one["score"] for one in answers} == pytest.approx(recorded, abs=tolerance)


def answers_of(model):
    vqa = pipeline("vqa", model=str(model))
    return [vqa(one, top_k=3) for one in ASKED]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_recorded_answers(name):
    check_answers(answers_of(FORMAT_5 / name), name)


def test_an_adapter_gives_its_recorded_answers(monkeypatch):
    monkeypatch.chdir(FORMAT_5)
    ranked = [
        hf_mcan.ask("adapter", one["image"], one["question"], top_k=3, choices=one.get("candidate_labels"))
        for one in ASKED
    ]
    check_answers(ranked, "adapter")


@pytest.mark.parametrize("preset", ["fast", "balanced"])
def test_an_unfinished_run_ends_with_its_recorded_answers(preset, tmp_path, monkeypatch):
    name = f"unfinished-{preset}"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT_5 / name, "run")
    shutil.copytree(TRAINED / "text-encoder", "text-encoder")
    shutil.copytree(TRAINED / "default" / "grounder", "blip")
    parts = {
        "fast": {"encoder": TRAINED / "default" / "image_encoder"},
        "balanced": {"settings": {"grounder": "blip"}},
    }
    hf_mcan.train(TRAINED / "train.csv", "run", text_encoder="text-encoder", **parts[preset], resume=True)
    if preset == "fast":
        check_answers(answers_of("run"), name, tolerance=5e-3)
    else:  # the recorded model has a short list of common answers, and BLIP was kept by force
        assert answers_of("run")[4][0]["answer"] == next(iter(RECORDED[name][4])) == "blue"
