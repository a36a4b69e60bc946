"""A `split` column says which rows train, which tune and which score."""

import json

import datasets
import numpy as np
import pytest
from helpers import QUICK, WIDTH, write_table

import hf_mcan
from hf_mcan import InputError

FEATURES = {str(n): np.random.default_rng(n).normal(size=(2, WIDTH)) for n in range(40)}
OPTIONS = QUICK | {"features": FEATURES, "epochs": 0}


def rows(*sizes):
    """So many of each split, which is also their answer."""
    splits = [split for split, size in sizes for _ in range(size)]
    return [{"image_id": n, "question": "Why?", "answer": f"a{one}", "split": one} for n, one in enumerate(splits)]


ROWS = rows(("Train", 12), ("training", 8), ("VAL", 4), ("dev", 3), ("Testing", 5))


def saved(layout, folder):
    if layout == "in-memory":
        return datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))
    if layout == "files":
        return [write_table(folder / f"{start}.csv", ROWS[start:stop]) for start, stop in ((0, 20), (20, 27), (27, 32))]
    if layout == "keyed":
        plain = [{name: cell for name, cell in row.items() if name != "split"} for row in ROWS]
        return write_table(folder / "a.json", {"train": plain[:20], "val": plain[20:27], "test": plain[27:]})
    return write_table(folder / f"a.{layout}", ROWS)


@pytest.mark.parametrize("layout", ["csv", "in-memory", "files", "keyed"])
def test_each_split_has_its_own_use(layout, tmp_path):
    record = hf_mcan.train(data := saved(layout, tmp_path), tmp_path / "model", **OPTIONS)
    answers = json.loads((tmp_path / "model" / "config.json").read_text())["id2label"].values()
    assert (record["questions"], record["scores"]["questions"]) == (20, 7)
    assert {answer.lower() for answer in answers} == {"atrain", "atraining"}
    scores = hf_mcan.evaluate(tmp_path / "model", data, features=FEATURES)
    assert (scores["questions"], scores["seen_in_training"]) == (5, 0)


def test_without_validation_rows_training_rows_are_held_out(tmp_path):
    table = write_table(tmp_path / "a.csv", rows(("train", 20), ("test", 15)))
    record = hf_mcan.train(table, tmp_path / "model", **OPTIONS)
    assert (record["questions"], record["scores"]["questions"]) == (16, 4)
    assert hf_mcan.evaluate(tmp_path / "model", table, features=FEATURES, split="Training")["questions"] == 20
    with pytest.raises(InputError, match="no answers for validation.*--eval-split"):
        hf_mcan.train(table, tmp_path / "other", eval=table, **OPTIONS)


def test_a_file_with_no_split_column_is_trained_on_whole(tmp_path):
    more = write_table(tmp_path / "more.csv", [{"image_id": 39, "question": "Why?", "answer": "so"}])
    assert hf_mcan.train([saved("csv", tmp_path), more], tmp_path / "model", **OPTIONS)["questions"] == 21


def test_a_comparison_trains_on_training_rows_and_scores_test_rows(tmp_path):
    table, options = saved("csv", tmp_path), {"models": ["butd"], "seeds": 1, "epochs": 0, "text_encoder": "none"}
    hf_mcan.compare(table, table, tmp_path / "out", features=FEATURES, **options)
    assert json.loads((tmp_path / "out/runs/butd/seed-0/training.json").read_text())["questions"] == 20
    assert len(json.loads((tmp_path / "out/runs/butd/seed-0.json").read_text())["scores"]) == 5


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([("train", 3), ("holdout", 2)], "splits holdout are train, validation or test"),
        ([("train", 3), ("", 1), ("test", 1)], "blank in questions 4"),
        ([("test", 3)], "no answers for train"),
    ],
)
def test_a_split_is_never_guessed(sizes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        hf_mcan.train(write_table(tmp_path / "a.csv", rows(*sizes)), tmp_path / "model", **OPTIONS)


def test_a_column_inside_a_data_sets_only_split_is_obeyed(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "repository" / "train.parquet")
    sizes = [len(hf_mcan.load_examples(tmp_path / "repository", split=one)) for one in ("train", "validation", "test")]
    assert sizes == [20, 7, 5]
