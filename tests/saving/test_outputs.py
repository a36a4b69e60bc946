"""No output is lost, mixed with another, or written over an input."""

import hashlib
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from helpers import QUICK, feature_task, weights_of
from lifecycle import Interrupted, after_steps
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering

import hf_mcan
from hf_mcan import InputError


@pytest.fixture
def task(tmp_path):
    return feature_task(tmp_path) | QUICK | {"output": tmp_path / "model"}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_overwriting_leaves_nothing_of_the_old_model(task, shapes, encoder, text_encoder, tmp_path):
    hf_mcan.train(
        shapes / "test.csv", task["output"], encoder=encoder, text_encoder=text_encoder, model="ban", epochs=1
    )
    (task["output"] / "adapter_config.json").write_text("{}")
    hf_mcan.train(**task | {"epochs": 0}, overwrite=True)
    hf_mcan.train(**task | {"epochs": 0, "output": tmp_path / "clean"})
    assert contents(task["output"]).keys() ^ contents(tmp_path / "clean").keys() == {Path("adapter_config.json.1.bak")}
    assert len(list(tmp_path.glob("model.private/*"))) == 1


def test_overwriting_loses_no_file_of_the_users(task):
    hf_mcan.train(**task)
    mine = ["model-best-backup.safetensors", "modeling_mine.py", "image_encoder/notes.txt", "README.md", "counter.py"]
    for name in mine:
        (task["output"] / name).parent.mkdir(exist_ok=True)
        (task["output"] / name).write_text(f"my {name}")
    hf_mcan.train(**task, model="ban", overwrite=True)
    kept = {str(file): content for file, content in contents(task["output"]).items() if content.startswith(b"my ")}
    assert list(map(kept.get, [*mine[:3], "README.md.1.bak", "counter.py.1.bak"])) == [
        f"my {one}".encode() for one in mine
    ]


@pytest.mark.parametrize("name", ["README.md", "pipeline.py", "config.json"])
def test_a_folder_with_no_model_keeps_its_files_of_our_names(task, name):
    task["output"].mkdir()
    (task["output"] / name).write_text("{}")
    with pytest.raises(InputError, match=f"holds {name}, which hf_mcan did not save"):
        hf_mcan.train(**task, overwrite=True)
    assert contents(task["output"]) == {Path(name): b"{}"}


def test_a_list_of_files_cannot_reach_out_of_its_folder(task):
    hf_mcan.train(**task)
    digest = hashlib.sha256(table := task["data"].read_bytes()).hexdigest()
    (task["output"] / "up").symlink_to(task["data"].parent)
    saved = json.loads((file := task["output"] / ".saved-with-config.json").read_text())
    file.write_text(json.dumps(saved | dict.fromkeys(["../train.jsonl", "up/train.jsonl", str(task["data"])], digest)))
    hf_mcan.train(**task, overwrite=True)
    assert task["data"].read_bytes() == table


def test_an_export_replaces_the_old_one_and_nothing_else(task, cli, tmp_path):
    hf_mcan.train(**task)
    (tmp_path / "onnx").mkdir()
    for name in ("export.json", "image_encoder.onnx", "model.onnx.mine"):
        (tmp_path / "onnx" / name).touch()
    assert "Saved in onnx" in cli(f"export {task['output']} --output onnx --overwrite")[1]
    assert not (tmp_path / "onnx" / "image_encoder.onnx").exists() and (tmp_path / "onnx" / "model.onnx.mine").exists()


@pytest.mark.parametrize(
    "line",
    [
        "evaluate model test.csv --report test.csv",
        "evaluate model test.csv --report link.html",
        "evaluate model test.csv --report images/test-red-0.png",
        "predict model test.csv --output model/config.json",
        "predict model test.csv --output train.csv --expect train.csv",
        "ask model images/test-red-0.png why --plot images/test-red-0.png",
        "export model --output model --overwrite",
        "train test.csv --from model --output model --overwrite",
    ],
)
def test_no_output_overwrites_an_input(cli, line, shapes, trained, tmp_path):
    shutil.copytree(shapes, tmp_path, dirs_exist_ok=True)
    shutil.copytree(trained, tmp_path / "model")
    (tmp_path / "link.html").hardlink_to(tmp_path / "test.csv")
    before = contents(tmp_path)
    status, _, error = cli(line)
    assert status == 1 and "is the data or the model" in error and contents(tmp_path) == before


@pytest.mark.parametrize(
    "line",
    [
        "predict {model} {data} --output {output}.csv",
        "evaluate {model} {data} --report {output}.html",
        "train {data} --output {output} --encoder {encoder} --text-encoder none",
        "compare {data} --eval {data} --output {output} --encoder {encoder} --text-encoder none",
    ],
)
def test_an_unwritable_output_is_found_before_the_work(cli, line, shapes, trained, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a-file").touch()
    status, _, error = cli(line.format(model=trained, data=shapes / "test.csv", output="a-file/out", encoder=encoder))
    assert status == 1 and "Cannot write to a-file/out" in error and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_get_the_usual_permissions(task, umask, tmp_path):
    before = os.umask(umask)
    try:
        hf_mcan.train(**task)
        hf_mcan.extract(task["features"], tmp_path / "store")
        AutoModelForVisualQuestionAnswering.from_pretrained(task["output"]).save_pretrained(tmp_path / "again")
    finally:
        os.umask(before)
    files = [file for name in ("model", "store", "again") for file in (tmp_path / name).rglob("*.*")]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o666 & ~umask}


def test_a_folder_belongs_to_one_run_at_a_time(task):
    refusals = []

    def start_another(*_):
        hook.remove()
        try:
            hf_mcan.train(**task, seed=1, overwrite=True)
        except InputError as error:
            refusals.append(str(error))

    hook = register_optimizer_step_post_hook(start_another)
    hf_mcan.train(**task)
    assert len(refusals) == 1 and "Another run is writing" in refusals[0]
    assert json.loads((task["output"] / "training.json").read_text())["plan"]["seed"] == 0
    hf_mcan.train(**task, overwrite=True)  # the lock has gone


@pytest.mark.parametrize("pattern", ["*.safetensors", "store.json"])
def test_a_damaged_cache_is_rebuilt(trained, shapes, pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    expected = hf_mcan.evaluate(trained, shapes / "test.csv")
    answers = hf_mcan.predict(trained, shapes / "test.csv")
    assert len(files := list(tmp_path.rglob(pattern))) == 2  # of the regions, and of the thumbnails
    for file in files:
        (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-10])
        cut.replace(file)
    assert hf_mcan.predict(trained, shapes / "test.csv") == answers
    assert hf_mcan.evaluate(trained, shapes / "test.csv") == expected


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json", "rng_state.pth"])
def test_a_damaged_checkpoint_is_trained_again(task, name, tmp_path, caplog):
    task |= {"settings": QUICK["settings"] | {"checkpoint_steps": 2}}
    with after_steps(3), pytest.raises(Interrupted):
        hf_mcan.train(**task)
    [file] = task["output"].rglob(name)
    file.write_bytes(file.read_bytes()[:-50])
    hf_mcan.train(**task, resume=True)
    hf_mcan.train(**task | {"output": tmp_path / "whole"})
    assert f"{name} is damaged" in caplog.text
    assert_close(weights_of(task["output"]), weights_of(tmp_path / "whole"), atol=0, rtol=0)


def test_a_damaged_feature_file_can_be_skipped(task, tmp_path):
    (task["features"] / "7.npy").write_bytes(b"not an array")
    record = hf_mcan.train(**task, skip_missing=True)
    assert record["questions"] + record["scores"]["questions"] == 46
    assert len(hf_mcan.extract(task["features"], tmp_path / "store", skip_missing=True)) == 23


def test_a_users_own_checkpoints_are_not_taken_for_a_runs(tmp_path):
    (mine := tmp_path / "model" / "checkpoints" / "final" / "weights.pt").parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="not from a run of hf_mcan"):
        hf_mcan.train(**feature_task(tmp_path) | QUICK, output=tmp_path / "model", overwrite=True)
    assert mine.read_text() == "mine"
