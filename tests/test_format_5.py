"""Each kind of model of format 5 gives the answers that were recorded when it was saved."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
from safetensors.torch import load_file
from transformers import pipeline

import hf_mcan
from hf_mcan.sharing import publishing
from hf_mcan.sharing.runner import Runner

FORMAT_5 = Path(__file__).parent / "fixtures" / "format-5"
TRAINED = FORMAT_5.parent / "format-1" / "trained"
RECORDED = json.loads((FORMAT_5 / "answers.json").read_text())
ASKED = [one | {"image": str(TRAINED / one["image"])} for one in RECORDED["asked"]]
ONE_FIT = {"final_fit": False, "question_only": False}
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


def test_an_unfinished_fast_run_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT_5 / "unfinished-fast", "run")
    shutil.copytree(TRAINED / "text-encoder", "text-encoder")
    encoder = TRAINED / "default" / "image_encoder"
    hf_mcan.train(TRAINED / "train.csv", "run", text_encoder="text-encoder", encoder=encoder, resume=True)
    for answers, recorded in zip(answers_of("run"), RECORDED["unfinished-fast"], strict=True):
        assert [one["answer"] for one in answers] == list(recorded)  # the scores have today's calibration


def test_an_unfinished_ensemble_run_starts_again_as_todays_default(tiny_presets, tmp_path, caplog):
    caplog.set_level("INFO")
    run = shutil.copytree(FORMAT_5 / "unfinished-balanced", tmp_path / "run")
    record = hf_mcan.train(TRAINED / "train.csv", run, epochs=1, settings=ONE_FIT, resume=True)
    assert "starts again" in caplog.text and record["fine_tuned"] and not (run / "checkpoints").exists()


@pytest.mark.parametrize("name", ["balanced", "balanced-without-blip"])
def test_a_probe_is_never_passed_on(name, tmp_path, caplog):
    model = FORMAT_5 / name
    frequencies = load_file(model / "model.safetensors")["probe.frequencies"].numpy().tobytes()[:64]
    hf_mcan.train(TRAINED / "train.csv", tmp_path / "tuned", from_model=model, epochs=0)
    hf_mcan.export(model, tmp_path / "exported")
    vqa = pipeline("vqa", model=str(model))
    with mock.patch.object(publishing, "HfApi") as hub, mock.patch.object(publishing, "published_files", lambda *_: []):
        hub().upload_folder = lambda folder_path, **_: shutil.copytree(folder_path, tmp_path / "published")
        hub().create_repo().repo_id = "a/b"
        vqa.push_to_hub("a/b", token="secret")
    assert caplog.text.count("probe would give away") == 3
    assert not any(frequencies in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    check_answers([vqa(one, top_k=3) for one in ASKED], name)

    asked = ASKED[0]["image"], ASKED[0]["question"]
    [published] = hf_mcan.ask(tmp_path / "published", *asked, top_k=1)
    assert Runner(tmp_path / "exported")(*asked, top_k=1) == [pytest.approx(published, abs=1e-3)]


def test_an_ensemble_keeps_its_grounder_as_a_start_and_every_answer_learns(tmp_path):
    parts = hf_mcan.prepare(TRAINED / "train.csv", from_model=FORMAT_5 / "balanced")
    model = parts["model"]
    batch = parts["data_collator"]([parts["train_dataset"][row] for row in range(8)])
    model(**batch).loss.backward()
    assert model.classifier.bias.grad.all() and "grounded_feats" in batch

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["fc1"], modules_to_save=["classifier"]))
    adapted.save_pretrained(tmp_path)
    parts["processing_class"].save_pretrained(tmp_path)
    expected = hf_mcan.ask((adapted, parts["processing_class"]), ASKED[0]["image"], "what", choices=["red", "pink"])
    ranked = pipeline("vqa", model=str(tmp_path))(ASKED[0]["image"], "what", candidate_labels=["red", "pink"])
    assert ranked == [pytest.approx(one, abs=1e-4) for one in expected]
