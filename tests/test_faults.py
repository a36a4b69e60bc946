"""Kills and full disks. HF_MCAN_KILLS=20 runs the long form."""

import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
from helpers import feature_task, weights_of, write_table
from torch.testing import assert_close

import hf_mcan
from hf_mcan import InputError
from hf_mcan.data import store

KILLS = int(os.environ.get("HF_MCAN_KILLS", "4"))

# Forked from a server that has done the slow imports, so that a kill lands in our code and not in an import.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["hf_mcan", "hf_mcan.training.trainer", "datasets", "matplotlib.figure", "torch._dynamo"]
)


def call(name, options, started, largest_file):
    store.SHARD_BYTES = 1000
    if largest_file:  # writes past this size fail, as they do on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    started.set()
    try:
        getattr(hf_mcan, name)(**options)
    except OSError:
        os._exit(28)


def run(name, options, kill_after=None, largest_file=None):
    """Returns the exit status and the seconds that the call took."""
    process = processes.Process(target=call, args=(name, options, started := processes.Event(), largest_file))
    process.start()
    assert started.wait(300)
    began = time.monotonic()
    process.join(300 if kill_after is None else kill_after)
    process.kill()
    process.join()
    return process.exitcode, time.monotonic() - began


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = {"hidden_size": 32, "word_dim": 16, "checkpoint_steps": 3}  # mid-epoch too, with dropout and a final fit
    options = feature_task(folder) | {"text_encoder": "none", "epochs": 4, "batch_size": 8, "settings": settings}
    status, seconds = run("train", options | {"output": folder / "whole"})
    assert status == 0
    return options, weights_of(folder / "whole"), seconds


@pytest.mark.parametrize("kill", range(KILLS))
def test_a_killed_run_resumes_to_the_uninterrupted_weights(whole_run, kill, tmp_path):
    options, expected, seconds = whole_run
    moment = seconds * (kill + random.Random(kill).random()) / KILLS
    while run("train", options | {"output": (output := tmp_path / str(moment))}, kill_after=moment)[0] == 0:
        moment *= 0.9  # it had already finished
    if (output / "config.json").exists():
        assert_close(weights_of(output), expected, atol=0, rtol=0)
    assert run("train", options | {"output": output, "resume": True})[0] == 0
    assert_close(weights_of(output), expected, atol=0, rtol=0)


def test_a_full_disk_loses_nothing_that_was_saved(whole_run, tmp_path):
    options, expected, _ = whole_run
    hf_mcan.train(**options, output=tmp_path, seed=1)
    before = weights_of(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    for largest_file in (size // 2, size * 3 // 2):  # the weights fail, and then the optimiser's state
        assert run("train", options | {"output": tmp_path, "overwrite": True}, largest_file=largest_file)[0] == 28
        assert_close(weights_of(tmp_path), before, atol=0, rtol=0)
    assert run("train", options | {"output": tmp_path, "resume": True})[0] == 0
    assert_close(weights_of(tmp_path), expected, atol=0, rtol=0)


def test_a_killed_extraction_leaves_whole_shards_and_goes_on(shapes, encoder, tmp_path):
    options = {"source": shapes / "images", "encoder": encoder}
    _, seconds = run("extract", options | {"output": tmp_path / "whole"})
    expected = {key: regions.features for key, regions in hf_mcan.load_regions(tmp_path / "whole").items()}
    options["output"] = tmp_path / "store"
    assert run("extract", options, largest_file=1000)[0] == 28
    for share in (0.6, 0.8, 0.9):
        run("extract", options, kill_after=seconds * share)
    assert_close({key: one.features for key, one in hf_mcan.extract(**options).items()}, expected, atol=2e-3, rtol=0)


def test_an_output_folder_is_never_overwritten_unasked(whole_run, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for flags in ({}, {"resume": True}):
        with pytest.raises(InputError, match="not empty"):
            hf_mcan.train(**whole_run[0], output=tmp_path, **flags)
    hf_mcan.train(**whole_run[0], output=tmp_path, overwrite=True)
    assert (tmp_path / "thesis.txt").read_text() == "mine" and not (tmp_path / "checkpoints").exists()


def test_resuming_as_another_run_is_refused_with_both_sides(whole_run, tmp_path):
    options = whole_run[0] | {"output": tmp_path / "model", "resume": True}
    assert hf_mcan.train(**options) == hf_mcan.train(**options)
    other = write_table(tmp_path / "other.csv", [{"image_id": 1, "question": "q", "answer": "a"}])
    for change, message in (
        ({"data": other}, "data was '48 questions.* is '1 questions"),
        ({"seed": 3}, "seed was 0 and is 3"),
    ):
        with pytest.raises(InputError, match=message):
            hf_mcan.train(**options | change)
