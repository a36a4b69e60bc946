"""Saved data keeps opening. What is under fixtures/ is only added to, with a folder for each format version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, feature_task, weights_of, write_table
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor, pipeline

import hf_mcan

FIXTURES = Path(__file__).parent / "fixtures"
TRAINED = FIXTURES / "format-1" / "trained"
RECORDED = json.loads((TRAINED / "recorded.json").read_text())
FEW_FITS = {"folds": 1, "question_only": False, "hidden_size": 16}
MODELS = sorted(FIXTURES.glob("format-*/models/*"))


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parts[-3]}-{folder.name}")
def test_saved_models_give_the_same_outputs(folder):
    root = folder.parents[1]
    model, report = AutoModelForVisualQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    regions = hf_mcan.load_regions(root / "store")
    inputs = AutoProcessor.from_pretrained(root / "processor")(regions=list(regions.values()), text=["w1 w2 w3", "W4?"])
    assert not any(report.values())
    assert_close(model(**inputs).logits, load_file(root / "logits.safetensors")[folder.name], atol=1e-5, rtol=1e-4)


def test_every_family_has_a_fixture():
    saved = {json.loads((folder / "config.json").read_text())["model_type"] for folder in MODELS}
    assert saved == {family.model_class.config_class.model_type for family in hf_mcan.FAMILIES.values()}


def test_a_saved_store_gives_the_same_regions():
    store = hf_mcan.load_regions(FIXTURES / "format-1" / "store")
    assert list(store) == ["42", "007"] and store["42"].grid == (1, 2) and store["007"].features.shape == (3, 10)
    np.testing.assert_array_equal(store["42"].features, np.arange(20).reshape(2, 10) / 8)
    np.testing.assert_array_equal(store["42"].boxes, [[0, 0, 0.5, 1], [0.5, 0, 1, 1]])


def test_a_saved_training_checkpoint_goes_on_with_its_own_recipe(tmp_path):
    """This run was stopped after 4 of its 6 steps, and began with settings that are not the defaults."""
    task, root = feature_task(tmp_path), FIXTURES / "format-1"
    run = shutil.copytree(root / "unfinished-run", tmp_path / "run")
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        hf_mcan.train(**task, output=run, text_encoder="none", resume=True)
    assert len(steps) == 2
    matrices = load_file(root / "finished-run.safetensors")
    first_used = AutoProcessor.from_pretrained(run).tokenizer("which one is it the first").input_ids
    assert first_used != sorted(first_used)
    weights = weights_of(run)
    weights["model.words.weight"] = weights["model.words.weight"][[0, 1, *first_used]]
    assert_close({name: weights[name] for name in matrices}, matrices, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["fast", "tuned-blocks"])
def test_trained_models_give_their_recorded_answers(name, monkeypatch):
    monkeypatch.chdir(TRAINED)
    ranked = pipeline("vqa", model=name)(RECORDED["asked"], top_k=3)
    for answers, recorded in zip(ranked, RECORDED[name]["answers"], strict=True):
        assert {one["answer"]: one["score"] for one in answers} == pytest.approx(recorded, abs=1e-4)


def test_a_model_with_a_grounder_is_migrated_and_loses_no_accuracy(tmp_path, monkeypatch):
    monkeypatch.chdir(TRAINED)
    pipeline("vqa", model="default").save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 6
    assert not any("grounded_prior" in name for name in weights_of(tmp_path))  # it held training questions' states
    scores = [hf_mcan.evaluate(model, "train.csv")["accuracy"] for model in ("default", tmp_path)]
    assert scores[0] == scores[1] >= RECORDED["default"]["accuracy"]
    ranked = pipeline("vqa", model="default")(RECORDED["asked"], top_k=1)
    assert [best["answer"] for [best] in ranked] == [next(iter(one)) for one in RECORDED["default"]["answers"]]


def test_a_reviewed_table_keeps_its_answers_and_whose_they_are():
    rows = hf_mcan.load_examples(TRAINED / "reviewed.csv").select_columns(["answer", "labelled_by", "review"])
    assert rows.to_list() == RECORDED["reviewed"]


def test_an_unfinished_default_run_resumes_to_a_finished_model(tmp_path):
    run = shutil.copytree(TRAINED / "unfinished-default", tmp_path / "run")
    parts = {"encoder": TRAINED / "default" / "image_encoder", "text_encoder": TRAINED / "text-encoder"}
    settings = {"grounder": str(shutil.copytree(TRAINED / "default" / "grounder", tmp_path / "blip"))}
    hf_mcan.train(TRAINED / "train.csv", run, **parts, settings=settings | FEW_FITS, epochs=4, resume=True)
    assert not (run / "checkpoints").exists()
    assert hf_mcan.evaluate(run, TRAINED / "train.csv")["accuracy"] > 50


@pytest.mark.parametrize("name", ["default", "fast"])
def test_an_old_model_is_a_start_that_learns(name, tmp_path):
    rows = [{"image": TRAINED / "images" / "0.png", "question": "Is it ripe?", "answer": "very"}]
    hf_mcan.train(table := write_table(tmp_path / "a.csv", rows), tmp_path / "tuned", from_model=TRAINED / name)
    assert hf_mcan.evaluate(tmp_path / "tuned", table)["accuracy"] == 100


@pytest.mark.parametrize("name", ["default", "best", "tiny", "chat"])
def test_a_model_of_format_6_gives_its_recorded_answers(name, monkeypatch):
    monkeypatch.chdir(TRAINED)
    ranked = pipeline("vqa", model=str(FIXTURES / "format-6" / name))(RECORDED["asked"], top_k=3)
    recorded = json.loads((FIXTURES / "format-6" / "recorded.json").read_text())[name]
    for answers, expected in zip(ranked, recorded, strict=True):
        assert {one["answer"]: one["score"] for one in answers} == pytest.approx(expected, abs=1e-4)


def test_an_old_model_still_knows_what_it_was_trained_on():
    assert hf_mcan.evaluate(TRAINED / "fast", TRAINED / "train.csv")["seen_in_training"] == 336


def test_an_old_model_is_replaced_whole_and_alone(tmp_path):
    old = shutil.copytree(TRAINED / "default", tmp_path / "model")
    code = {"modeling_mcan.py": "from .gone import x", "gone.py": ""}
    mine = dict.fromkeys(["model-best-backup.safetensors", "modeling_mine.py", "rehearsal/notes.txt"], "mine")
    for name, text in (code | mine | {"README.md": "My card"}).items():
        (old / name).write_text(text)
    hf_mcan.train(**feature_task(tmp_path) | QUICK, output=old, overwrite=True)
    saved = json.loads((old / ".saved-with-config.json").read_text())
    assert {str(file.relative_to(old)) for file in old.rglob("[!.]*") if file.is_file()} - saved.keys() == mine.keys()
    assert [file.read_text() for file in tmp_path.glob("model.private/README*")] == ["My card"]
