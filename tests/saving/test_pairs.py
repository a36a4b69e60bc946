"""A loaded model gets what was saved with it, and an adapter finds its base without naming a path."""

import shutil
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor, Trainer, pipeline

import hf_mcan

ANOTHER_MODEL = Path(__file__).parents[1] / "fixtures" / "format-5" / "fast"
load = AutoModelForVisualQuestionAnswering.from_pretrained


@pytest.fixture
def base(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "secret-project" / "base")


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)


def best_score(model, picture):
    return pytest.approx(hf_mcan.ask(model, picture, "Is it red?")[0]["score"], abs=1e-4)


def test_a_subfolder_and_a_change_of_directory_keep_the_pair(base, picture, tmp_path, monkeypatch):
    shutil.copytree(ANOTHER_MODEL, base.parent, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    model = load("secret-project", subfolder="base")
    monkeypatch.chdir(base)
    assert hf_mcan.ask(model, picture, "Is it red?") == hf_mcan.ask(base, picture, "Is it red?")


def test_a_folder_that_was_saved_over_gives_no_processor_and_no_fingerprints(trained, shapes, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    model = load(folder)
    shutil.rmtree(folder)
    shutil.copytree(ANOTHER_MODEL, folder)
    shutil.copytree(f"{ANOTHER_MODEL}.private", tmp_path / "model.private")
    with pytest.raises(hf_mcan.InputError, match="saved over"):
        hf_mcan.evaluate(model, shapes / "train.csv")
    scores = hf_mcan.evaluate((model, AutoProcessor.from_pretrained(trained)), shapes / "train.csv")
    assert scores["on_known_pictures"] is None


@pytest.mark.parametrize("saver", ["peft", "Trainer"])
def test_an_adapter_names_no_path_and_still_loads(saver, base, shapes, picture, tmp_path):
    folder = tmp_path / "adapter"
    if saver == "peft":
        adapted = peft.get_peft_model(load(base), lora())
        adapted.save_pretrained(folder)
    else:
        parts = hf_mcan.prepare(shapes / "test.csv", from_model=base)
        adapted = parts["model"] = peft.get_peft_model(parts["model"], lora())
        Trainer(**parts.with_recipe(folder)).save_model()
    assert not [file for file in folder.rglob("*.*") if b"secret-project" in file.read_bytes()]
    expected = best_score(adapted, picture)
    assert hf_mcan.ask(folder, picture, "Is it red?")[0]["score"] == expected != best_score(base, picture).expected
    assert pipeline("vqa", model=str(folder))(picture, "Is it red?")[0]["score"] == expected


def test_an_adapter_finds_its_base_beside_it_and_takes_no_other(base, trained, picture, tmp_path):
    peft.get_peft_model(load(base), lora()).save_pretrained(tmp_path / "adapter")
    expected = best_score(tmp_path / "adapter", picture)
    shutil.rmtree(base)
    shutil.copytree(ANOTHER_MODEL, base)
    with pytest.raises(hf_mcan.InputError, match="beside the adapter"):
        hf_mcan.ask(tmp_path / "adapter", picture, "Is it red?")
    shutil.copytree(trained, tmp_path / "renamed")
    assert hf_mcan.ask(tmp_path / "adapter", picture, "Is it red?")[0]["score"] == expected
