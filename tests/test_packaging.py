"""The package as a user installs it, and the scripts in examples/."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, feature_task, run_python

import hf_mcan

SHIPPED = (".py", ".json", ".jinja", ".jpg", ".md", ".safetensors")


def test_the_installed_wheel_trains_and_reports_outside_the_checkout(shapes, encoder, tmp_path):
    leave_out = shutil.ignore_patterns(".*", "*.egg-info", "build", "demo-model", "tests")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leave_out)
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site := tmp_path / "site", source)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    flags = ["--output", "model", "--encoder", encoder, "--text-encoder", "none", "--epochs", 1, "--set", "folds=1"]
    assert (
        "Saved in model"
        in run_python(site / "bin" / "hf-mcan", "train", shapes / "train.csv", *flags, **options).stdout
    )
    shipped = {file.relative_to(site) for file in site.glob("hf_mcan*/**/*")}
    assert {file.relative_to(source) for file in source.glob("hf_mcan*/**/*.*") if file.suffix in SHIPPED} <= shipped
    for name in ("mcan-base", "mcan-tiny"):
        [weights] = site.glob(f"hf_mcan/checkpoints/{name}/*.safetensors")
        assert weights.stat().st_size < 20e6 and not list(weights.parent.glob("*.py"))


def test_the_demo_asks_the_pretrained_model_and_then_fine_tunes_it(tiny_presets, tmp_path):
    asked = []
    result = hf_mcan.demo(tmp_path / "model", train_images=4, test_images=2, on_answer=lambda *one: asked.append(one))
    assert len(asked) == 4 and result["heatmap"].read_bytes().startswith(b"\x89PNG")
    assert result["scores"]["on_known_pictures"] == 0 and len(result["answers"]) == 3


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_pipeline_and_auto_model_examples(example, trained, picture):
    assert "Is it red? yes" in example("ask_with_pipeline.py", trained, picture, "What colour is it?", "Is it red?")
    assert "Answer: red" in example("ask_with_auto_model.py", trained, picture, "What colour is it?")


def test_the_trainer_example(example, shapes, encoder, tmp_path):
    example("train_with_trainer.py", shapes / "train.csv", shapes / "images", tmp_path, encoder)
    assert hf_mcan.evaluate(tmp_path, shapes / "test.csv")["accuracy"] > 90


def test_the_accelerate_example(example, shapes, pretrained, tmp_path):
    assert "held-out pictures" in example("train_with_accelerate.py", shapes / "train.csv", tmp_path, pretrained)
    before, after = (hf_mcan.evaluate(one, shapes / "test.csv")["accuracy"] for one in (pretrained, tmp_path))
    assert after > before + 20


def test_the_ablations_example(example, tmp_path, monkeypatch):
    from hf_mcan_cli.app import app

    monkeypatch.setattr(subprocess, "call", lambda command: app(list(map(str, command[3:])), standalone_mode=False))
    monkeypatch.syspath_prepend(ROOT / "examples")
    task = feature_task(tmp_path, images=4)
    (vectors := tmp_path / "glove.txt").write_text("which 1 2 3\none 3 2 1\n")
    data = [task["data"], "--eval", task["data"], "--features", task["features"], "--output", tmp_path / "out"]
    quick = ["--seeds", 1, "--epochs", 0, "--text-encoder", "none", "--set", "hidden_size=8"]
    assert example("ablations.py", *data, *quick, "--vectors", vectors).count("| hiecoatt") == 2 * 7
    assert [len(json.loads((tmp_path / "out" / name / "results.json").read_text())) for name in ("mcan", "glove")] == [
        10,
        5,
    ]
