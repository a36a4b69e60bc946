"""The record and the card say what happened, and no more."""

import json
import shutil

import numpy as np
import pytest
from helpers import QUICK, ROOT, WIDTH, write_table
from huggingface_hub import ModelCard
from transformers import pipeline

import hf_mcan
from hf_mcan import InputError
from hf_mcan.saving.card import model_card

FEATURES = {str(n): np.random.default_rng(n).normal(n % 2 * 2, 1, (2, WIDTH)) for n in range(400)}


def rows(images, question="Which one?", **more):
    return [{"image_id": n, "question": question, "answer": ["first", "second"][n % 2]} | more for n in images]


@pytest.fixture
def train(tmp_path):
    """Trains on rows or a table. Returns the record and the card."""

    def run(data, name="model", **options):
        data = write_table(tmp_path / f"{name}.csv", data) if isinstance(data, list) else data
        record = hf_mcan.train(data, tmp_path / name, features=FEATURES, **QUICK | options)
        del record["by_question"]
        assert record == json.loads((tmp_path / name / "training.json").read_text())
        return record, ModelCard.load(tmp_path / name / "README.md")

    return run


@pytest.mark.parametrize("others", [["train"], ["Train", "val"], ["learn"]])
def test_the_split_to_score_is_never_trained_on(train, others):
    table = rows(range(20), split=others[0]) + rows(range(20, 30), split="test") + rows([30], split=others[-1])
    record, card = train(table, eval_split="test")
    assert record["questions"] == 22 - len(others) and record["scores"]["seen_in_training"] == 0
    assert "set aside from training" in card.text


def test_an_unclear_training_split_is_refused(train):
    with pytest.raises(InputError, match="splits a, b.*--split"):
        train(rows([0], split="a") + rows([1], split="b") + rows([2], split="test"), eval_split="test")


def test_a_comparison_does_not_train_on_the_split_that_it_scores(tmp_path):
    table = write_table(tmp_path / "a.csv", rows(range(20), split="train") + rows(range(20, 30), split="test"))
    options = {"features": FEATURES, "models": ["butd"], "seeds": 1, "epochs": 1, "text_encoder": "none"}
    hf_mcan.compare(table, table, tmp_path / "out", eval_split="test", **options)
    assert json.loads((tmp_path / "out/runs/butd/seed-0/training.json").read_text())["questions"] == 20


@pytest.mark.parametrize(
    ("scored", "claim", "has_headline"),
    [
        (rows(range(120)), "Training included 120 of them", False),
        (rows(range(120), "What else?"), "included the pictures of 120", False),
        (rows(range(200, 320)), "set aside from training", True),
        (rows(range(200, 203)), "only 3 questions", False),
    ],
    ids=["a copy", "the same pictures", "new pictures", "three questions"],
)
def test_the_card_says_how_the_scored_rows_stand_to_the_trained(train, scored, claim, has_headline, tmp_path):
    record, card = train(rows(range(120)), eval=write_table(tmp_path / "scored.csv", scored))
    assert claim in card.text and ("set aside" in card.text) == (scored[0]["image_id"] == 200)
    headlines = [one.metric_value for one in card.data.eval_results or []]
    assert headlines == [record["scores"]["accuracy"]] * has_headline


def test_a_final_fit_does_not_take_the_first_fits_score_for_its_own(train):
    record, card = train(rows(range(400)), settings={"holdout": 0.5, "hidden_size": 8})
    assert record["refitted"] and record["weights"] != record["scored_weights"]
    assert "a first fit's" in card.text and not card.data.eval_results


@pytest.mark.parametrize(("final_fit", "seen"), [(False, 32), (True, 40)])
def test_only_what_was_trained_on_counts_as_seen(train, final_fit, seen, tmp_path):
    train(rows(range(40)), settings={"final_fit": final_fit, "hidden_size": 8, "folds": 1})
    again = write_table(tmp_path / "again.csv", rows(range(40), "which  ONE"))
    for table in (tmp_path / "model.csv", again):
        assert hf_mcan.evaluate(tmp_path / "model", table, features=FEATURES)["seen_in_training"] == seen


def test_answers_that_only_the_held_out_rows_give_are_not_covered(train):
    record, _ = train([row | {"answer": f"only {row['image_id']}"} for row in rows(range(40))])
    assert record["scores"]["answer_coverage"] == record["scores"]["accuracy"] == 0


def test_a_score_on_few_questions_says_so(cli, tmp_path):
    for key in range(180):
        np.save(tmp_path / f"{key}.npy", FEATURES[str(key)])
    write_table(tmp_path / "a.csv", rows(range(180)))
    printed = cli("train a.csv --features . --output model --text-encoder none --epochs 1 --set holdout=0.5")[1]
    assert "only 180 questions" in printed and "score at least" not in printed


@pytest.mark.parametrize("needs_picture", [True, False])
def test_the_score_stands_beside_the_question_alone(train, needs_picture):
    table = [row | ({} if needs_picture else {"question": f"Say {row['answer']}"}) for row in rows(range(400))]
    record, card = train(table, epochs=3, settings={"hidden_size": 16, "holdout": 0.25})
    scores = record["scores"]
    assert (scores["folds"], scores["questions"], scores["calibrated"]) == (2, 200, True) and scores["accuracy"] > 95
    assert (scores["question_only_accuracy"] < 65) == needs_picture != ("never sees the pictures" in card.text)


def test_no_fold_is_scored_by_a_fit_that_saw_it(train):
    noise = [row | {"answer": "ab"[n * n % 7 % 2], "question": f"w{n}"} for n, row in enumerate(rows(range(40)))]
    settings = {"hidden_size": 32, "holdout": 0.5, "question_only": False, "feature_noise": 0}
    record, _ = train(noise, epochs=40, learning_rate=0.01, settings=settings)
    last_loss = [row["loss"] for row in record["history"] if "loss" in row][-1]
    assert record["scores"]["questions"] == 40 and record["scores"]["accuracy"] < 80 and last_loss < 0.1


@pytest.mark.parametrize("rare", [0, 4])
def test_a_score_that_one_answer_would_get_is_no_achievement(train, rare):
    record, card = train([row | {"answer": "no" if row["image_id"] < rare else "yes"} for row in rows(range(400))])
    assert record["scores"]["commonest_answer_accuracy"] >= record["scores"]["accuracy"] > 90
    assert "Always answering 'yes'" in card.text


def test_a_fine_tuned_card_counts_all_its_data_and_names_nothing_local(train, text_encoder, tmp_path):
    train(
        rows(range(40)),
        "first",
        text_encoder=shutil.copytree(text_encoder, tmp_path / "my-bert"),
        settings={"folds": 1},
    )
    tuning = {"text_encoder": None, "settings": {"folds": 1}}
    train(rows(range(40, 70)), "second", from_model=tmp_path / "first", **tuning)
    record, card = train(rows(range(30), "And now?"), "third", from_model=tmp_path / "second", **tuning)
    assert "40 questions from local data" in card.text and card.text.count("Started from") == 2
    assert not any(name in card.text + json.dumps(record) for name in (".csv", "my-bert"))
    assert record["scores"] is None and not card.data.eval_results


def test_what_a_model_with_no_record_has_seen_is_not_guessed(train, tmp_path):
    train(rows(range(40)), "first")
    shutil.rmtree(tmp_path / "first.private")
    (tmp_path / "first" / "training.json").unlink()
    _, card = train(rows(range(40)), from_model=tmp_path / "first", text_encoder=None, settings={"folds": 1})
    assert "is not known" in card.text and "model, trained on unknown data" in card.text


def test_the_card_names_every_part_and_has_a_licence(fine_tuned):
    card = ModelCard.load(fine_tuned / "README.md")
    assert card.data.license == "other" and "this-model" not in card.data.to_yaml()
    assert "also reads the picture" in card.text and "frozen encoders" in card.text

    ensemble = pipeline("vqa", model=str(ROOT / "tests" / "fixtures" / "format-5" / "balanced"))
    text = model_card(ensemble.model.config, ensemble.processor, None)
    assert "# MCAN in an ensemble" in text and "kernel regression" in text
