"""Kills and full disks. HF_MCAN_KILLS=20 runs the long form."""

import json
import os
import random
import signal

import pytest
from forked import run
from helpers import feature_task, weights_of, write_table
from torch.testing import assert_close

import hf_mcan
from hf_mcan import InputError

KILLS = int(os.environ.get("HF_MCAN_KILLS", "4"))


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    # Checkpoints in mid-epoch too, with dropout, and every kind of stage: folds, blind fits and a final one.
    settings = {"hidden_size": 32, "word_dim": 16, "checkpoint_steps": 3, "folds": 2}
    options = feature_task(folder) | {"text_encoder": "none", "epochs": 2, "batch_size": 8, "settings": settings}
    status, seconds, _ = run(
        "train", options | {"output": folder / "whole"}, 300, folder / "whole/checkpoints/plan.json"
    )
    assert status == 0
    return options, weights_of(folder / "whole"), seconds


@pytest.mark.parametrize("kill", range(KILLS))
def test_a_killed_run_resumes_to_the_uninterrupted_weights(whole_run, kill, tmp_path):
    options, expected, seconds = whole_run
    moment = seconds * (kill + random.Random(kill).random()) / KILLS
    for attempt in range(20):
        output = tmp_path / str(attempt)
        ending = run("train", options | {"output": output}, moment, output / "checkpoints" / "plan.json")
        if is_unfinished := (output / "checkpoints" / "plan.json").exists():
            break
        moment *= 0.8  # it had already finished
    assert is_unfinished and ending.status == -signal.SIGKILL
    if (output / "config.json").exists():
        assert_close(weights_of(output), expected, atol=0, rtol=0)
    assert run("train", options | {"output": output, "resume": True}).status == 0
    assert_close(weights_of(output), expected, atol=0, rtol=0)


def test_a_full_disk_loses_nothing_that_was_saved(whole_run, tmp_path):
    options, expected, _ = whole_run
    hf_mcan.train(**options, output=tmp_path, seed=1)
    before = weights_of(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    for largest_file in (size // 2, size * 3 // 2):  # the weights fail, and then the optimiser's state
        assert run("train", options | {"output": tmp_path, "overwrite": True}, largest_file=largest_file).status == 28
        assert_close(weights_of(tmp_path), before, atol=0, rtol=0)
    assert run("train", options | {"output": tmp_path, "resume": True}).status == 0
    assert_close(weights_of(tmp_path), expected, atol=0, rtol=0)


def test_a_killed_extraction_leaves_whole_shards_and_goes_on(shapes, encoder, tmp_path):
    options = {"source": shapes / "images", "encoder": encoder}
    assert run("extract", options | {"output": tmp_path / "whole"}).status == 0
    expected = {key: regions.features for key, regions in hf_mcan.load_regions(tmp_path / "whole").items()}
    options["output"] = tmp_path / "store"
    assert run("extract", options, largest_file=1000).status == 28
    assert run("extract", options, kill_at_shard=3).status == -signal.SIGKILL
    assert 0 < len(hf_mcan.load_regions(options["output"])) < len(expected)
    assert_close({key: one.features for key, one in hf_mcan.extract(**options).items()}, expected, atol=2e-3, rtol=0)


def test_a_killed_comparison_goes_on_to_the_same_models_and_table(whole_run, tmp_path):
    options = {name: value for name, value in whole_run[0].items() if name != "batch_size"}
    options |= {"eval": options["data"], "models": ["mcan"], "seeds": 1}
    status, seconds, _ = run("compare", options | {"output": tmp_path / "whole"}, 300, tmp_path / "whole" / "plan.json")
    for kill in range(KILLS // 2):  # each goes on from the one before
        moment = seconds * random.Random(kill).uniform(0.05, 0.25)
        ending = run("compare", options | {"output": tmp_path / "killed"}, moment, tmp_path / "killed" / "plan.json")
        assert kill or (ending.status == -signal.SIGKILL and not (tmp_path / "killed" / "results.json").exists())
    assert status == run("compare", options | {"output": tmp_path / "killed"}).status == 0

    def outcome(folder):
        rows = json.loads((folder / "results.json").read_text())
        return [row["runs"] for row in rows], [weights_of(one) for one in sorted(folder.glob("runs/*/seed-0"))]

    assert_close(outcome(tmp_path / "killed"), outcome(tmp_path / "whole"), atol=0, rtol=0)


def test_an_output_folder_is_never_overwritten_unasked(whole_run, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for flags in ({}, {"resume": True}):
        with pytest.raises(InputError, match="not empty"):
            hf_mcan.train(**whole_run[0], output=tmp_path, **flags)
    hf_mcan.train(**whole_run[0], output=tmp_path, overwrite=True)
    assert (tmp_path / "thesis.txt").read_text() == "mine" and not (tmp_path / "checkpoints").exists()


def test_resuming_as_another_run_is_refused_with_both_sides(whole_run, tmp_path):
    options = whole_run[0] | {"output": tmp_path / "model", "resume": True}
    assert hf_mcan.train(**options) | {"by_question": None} == hf_mcan.train(**options)
    other = write_table(tmp_path / "other.csv", [{"image_id": 1, "question": "q", "answer": "a"}])
    for change, message in (
        ({"data": other}, "data was '48 questions.* is '1 questions"),
        ({"seed": 3}, "seed was 0 and is 3"),
        ({"from_model": options["output"], "text_encoder": None}, "from_model was None and is 'an unnamed model'"),
        ({"epochs": 5}, "epochs was 2 and is 5"),
        ({"model": "ban"}, "model was 'mcan' and is 'ban'"),
    ):
        with pytest.raises(InputError, match=message):
            hf_mcan.train(**options | change)
