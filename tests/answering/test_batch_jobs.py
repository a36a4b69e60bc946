"""`predict` as a long job, streams of data, and the cache's size."""

import csv
import io
import json
import shutil
import tarfile
from itertools import count, islice

import datasets
import pytest
from helpers import QUICK, run_python, run_two_pythons, write_table
from transformers import pipeline

import hf_mcan
from hf_mcan.answering import parts, predicting

QUESTION = "What colour is it?"
KILLED_AT_THE_SECOND_PART = """
import os, sys
from hf_mcan.answering.journal import Journal
from hf_mcan_cli.app import main
add, added = Journal.add, []
Journal.add = lambda *arguments: os._exit(9) if added else added.append(add(*arguments))
main()
"""


@pytest.fixture
def table(shapes, tmp_path):
    """Three parts of rows."""
    shutil.copytree(shapes / "images", tmp_path / "images")
    files = sorted(file.name for file in (tmp_path / "images").iterdir())
    rows = [{"image": f"images/{file}", "question": "Is it red?" + "?" * n} for n in range(7) for file in files]
    return write_table(tmp_path / "asked.csv", rows)


@pytest.fixture
def answered_parts(monkeypatch):
    sizes = []
    answers = parts.Part.answers
    monkeypatch.setattr(parts.Part, "answers", lambda part, *rest: sizes.append(len(part.rows)) or answers(part, *rest))
    return sizes


def stop_before_writing(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(predicting, "write_table", lambda *_: 1 / 0)
        hf_mcan.predict(*arguments, **options)


def test_a_killed_job_goes_on_in_two_processes_and_writes_the_same_table(trained, table, tmp_path):
    hf_mcan.predict(trained, table, tmp_path / "whole.csv", scores=True)
    command = ["predict", trained, table, "--output", tmp_path / "parts.csv", "--scores"]
    assert run_python("-c", KILLED_AT_THE_SECOND_PART, *command, check=False).returncode == 9
    assert not (tmp_path / "parts.csv").exists()
    assert "An earlier run was stopped" in run_two_pythons("-m", "hf_mcan", *command).stderr
    assert (tmp_path / "parts.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    assert not list(tmp_path.rglob("*.sqlite*"))


def test_only_parts_whose_model_and_pictures_are_the_same_are_kept(
    trained, fine_tuned, table, answered_parts, tmp_path
):
    output = tmp_path / "answers.csv"
    stop_before_writing(trained, table, output)
    assert answered_parts == [128, 128, 80]
    shutil.copy(tmp_path / "images/test-red-0.png", tmp_path / "images/test-blue-0.png")
    stop_before_writing(trained, table, output)
    assert answered_parts[3:] == [128]
    assert hf_mcan.predict(fine_tuned, table, output) == hf_mcan.predict(fine_tuned, table)
    assert answered_parts[4:7] == [128, 128, 80]


def test_a_broken_picture_costs_its_own_row_and_is_named(trained, table, cli, tmp_path):
    broken = tmp_path / "images/test-blue-1.png"
    broken.write_bytes(broken.read_bytes()[:99])
    status, said, warned = cli(f"predict {trained} images --question '{QUESTION}' --output answers.csv")
    assert (status, said) == (0, "Wrote 47 answers to answers.csv\nWithheld 1: unreadable picture\n")
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        [row] = (row for row in csv.DictReader(file) if not row["answer"])
    assert broken.name in row["withheld"] and broken.name in warned and row["image"] == "images/test-blue-1.png"


def test_answering_leaves_the_cache_empty_and_pruning_empties_it(fine_tuned, shapes, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    answers = hf_mcan.predict(fine_tuned, shapes / "test.csv")
    assert hf_mcan.cache()["stores"] == []
    scores = hf_mcan.evaluate(fine_tuned, shapes / "test.csv")
    held = sum(store["bytes"] for store in hf_mcan.cache()["stores"])
    assert hf_mcan.predict(fine_tuned, shapes / "test.csv") == answers and f"{tmp_path}/cache holds" in cli("cache")[1]
    assert hf_mcan.cache(prune_to=1)["freed_bytes"] == 0 < hf_mcan.cache(prune_to=0)["freed_bytes"] <= held
    assert hf_mcan.evaluate(fine_tuned, shapes / "test.csv") == scores


@pytest.fixture(scope="module")
def shards(shapes, tmp_path_factory):
    """The test table as WebDataset stores it."""
    file = tmp_path_factory.mktemp("shards") / "0.tar"
    with tarfile.open(file, "w") as archive:
        for number, row in enumerate(hf_mcan.load_examples(shapes / "test.csv")):
            archive.add(row["image"], f"{number}.png")
            text = json.dumps({"question": row["question"], "answer": row["answer"]}).encode()
            entry = tarfile.TarInfo(f"{number}.json")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    return datasets.load_dataset("webdataset", data_files=str(file), split="train", streaming=True)


def test_a_stream_gives_what_its_table_gives(shards, trained, shapes, encoder, tmp_path):
    table = shapes / "test.csv"
    assert hf_mcan.predict(trained, shards, tmp_path / "answers.jsonl") == hf_mcan.predict(trained, table)
    assert hf_mcan.evaluate(trained, shards)["accuracy"] == hf_mcan.evaluate(trained, table)["accuracy"] > 90
    assert len(hf_mcan.prepare(shards, eval=table, encoder=encoder, **QUICK)["train_dataset"]) == 24
    assert len(hf_mcan.extract(shards, tmp_path / "store", encoder=encoder)) == 12
    asked = hf_mcan.predict(trained, shards.select_columns(["__key__", "png"]), questions=[QUESTION])
    assert [row["answer"] for row in asked] == ["red"] * 8 + ["green"] * 8 + ["blue"] * 8


def test_the_pipeline_reads_an_endless_generator_only_as_far_as_it_must(trained, picture):
    taken = count()
    answers = pipeline("vqa", model=str(trained))((picture for _ in taken), QUESTION, top_k=1, batch_size=4)
    assert [best["answer"] for [best] in islice(answers, 5)] == ["red"] * 5 and next(taken) == 8


def test_a_job_that_was_killed_once_its_table_was_in_place_can_run_again(trained, shapes, tmp_path):
    killed = "import os; replace = os.replace\n"
    killed += "os.replace = lambda old, new: (replace(old, new), str(new).endswith('/answers.csv') and os._exit(9))\n"
    killed += "from hf_mcan_cli.app import main; main()"
    command = ["predict", trained, shapes / "test.csv", "--output", tmp_path / "answers.csv"]
    assert run_python("-c", killed, *command, check=False).returncode == 9
    assert len(hf_mcan.predict(trained, shapes / "test.csv", tmp_path / "answers.csv", scores=True)) == 24
