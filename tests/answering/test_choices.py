"""Questions that offer their own choices."""

import itertools

import pytest
import torch
from helpers import QUICK, VARIANTS, WIDTH, make_encoder, tiny_model, tiny_processor, write_table
from transformers import pipeline

import hf_mcan


@pytest.mark.parametrize("name", VARIANTS)
def test_any_choices_are_scored_whatever_their_order(name):
    model = tiny_model(name, id2label=dict(enumerate(f"w{n}" for n in range(7))))
    vqa = pipeline("vqa", model=model, processor=tiny_processor())
    regions = hf_mcan.Regions(torch.randn(3, WIDTH), [[0, 0, 1, 1]] * 3)
    before = vqa(regions, "w1 w2", top_k=None)
    first, *rest = (
        vqa(regions, "w1 w2", candidate_labels=one) for one in itertools.permutations(["W3", "w9 w4", "w12"])
    )
    assert {one["answer"] for one in first} == {"W3", "w9 w4", "w12"} and all(one == first for one in rest)
    assert sum(one["score"] for one in first) == pytest.approx(1)
    mixed = vqa([{"image": regions, "question": "w1 w2", "choices": own} for own in (["w12", "w1"], None)], top_k=None)
    assert [one["answer"] for one in mixed[1]] == [one["answer"] for one in before] and model.config.num_labels == 7


def test_an_unseen_choice_is_judged_by_the_answers_that_read_like_it(shapes, encoder, text_encoder, picture, cli):
    hf_mcan.train(
        shapes / "train.csv", "model", encoder=encoder, **QUICK | {"epochs": 15, "text_encoder": text_encoder}
    )
    for colour in ("red", "blue"):
        command = (
            f"ask model {picture.replace('red', colour)} 'What colour is it?' --choice 'red red' --choice 'blue blue'"
        )
        assert cli(command)[1].splitlines()[0].endswith(f"{colour} {colour}")


def test_a_sheet_of_choices_is_learnt_by_text_and_not_by_letter(shapes, tmp_path):
    def sheet(split, orders):
        rows = [row for row in hf_mcan.load_examples(shapes / f"{split}.csv") if row["answer_type"] == "open"]
        keyed = [
            {"image": row["image"], "question": row["question"], "answer": "ABC"[order.index(row["answer"])]}
            | dict(zip("ABC", order, strict=True))
            for row, order in zip(rows, itertools.cycle(orders))
        ]
        return write_table(tmp_path / f"{split}.csv", keyed)

    encoder = make_encoder("both", tmp_path / "encoder")
    record = hf_mcan.train(
        sheet("train", [["red", "green", "blue"]]), tmp_path / "model", encoder=encoder, **QUICK | {"epochs": 20}
    )
    scores = hf_mcan.evaluate(tmp_path / "model", sheet("test", [["blue", "red", "green"]]))
    assert record["plan"]["config"]["loss"] == "ce" and (scores["accuracy"], scores["by_chance"]) == (100, 33.33)
    rows = [{"image": str(shapes / "images/test-red-0.png"), "question": "q", "choices": ["pink", "Red"]}]
    [record] = hf_mcan.predict(tmp_path / "model", write_table(tmp_path / "new.jsonl", rows), top_k=5)
    assert {one["answer"] for one in record["top_k"]} == {"pink", "Red"}


def test_a_folder_is_answered_and_a_doubtful_answer_withheld(trained, shapes, picture, cli):
    assert (
        cli(
            f"predict {trained} {shapes}/images -q 'What colour is it? [red|blue]' -q Why --threshold 0.99999 -o a.csv"
        )[0]
        == 0
    )
    rows = hf_mcan.load_examples("a.csv")
    assert len(rows) == 96 and rows[0]["choices"] == ["red", "blue"] and rows[1]["answer"] is None
    assert (
        cli(f"ask {trained} {picture} Why? --threshold 0.999999")[1]
        == "The model does not know: unfamiliar question.\n"
    )
    assert [
        one["answer"] for one in pipeline("vqa", model=str(trained))(picture, "What colour is it?", threshold=0.5)
    ] == ["red"]


def test_an_article_changes_nothing_and_the_model_is_not_grown(fine_tuned, picture):
    vqa = pipeline("vqa", model=str(fine_tuned))
    weights = vqa.model.classifier.weight
    plain, with_articles = (
        vqa(picture, "What colour is it?", candidate_labels=choices)
        for choices in (["red", "blue", "pink"], ["a red", "blue", "The pink"])
    )
    assert [one["score"] for one in with_articles] == pytest.approx([one["score"] for one in plain])
    assert with_articles[0]["answer"] == "a red" and vqa.model.classifier.weight is weights


@pytest.mark.parametrize("model", ["fine_tuned", "trained"])
def test_a_threshold_shows_that_no_choice_fits(model, request, picture):
    model = request.getfixturevalue(model)
    asked = {"image": picture, "question": "What colour is it?", "choices": ["yes", "green"]}
    vqa = pipeline("vqa", model=str(model))
    assert vqa(asked)[0]["score"] >= 0.5 and vqa(asked, threshold=0.4) == []
    assert hf_mcan.ask(model, picture, asked["question"], choices=asked["choices"], threshold=0.4) == []
    assert hf_mcan.predict(model, [asked], threshold=0.4)[0]["answer"] is None
    assert [one["answer"] for one in vqa(asked | {"choices": ["red", "green"]}, threshold=0.4)] == ["red"]


@pytest.mark.parametrize(("model", "message"), [("fine_tuned", "cannot read the choice"), ("trained", "cannot tell")])
def test_choices_that_would_tie_whatever_the_picture_are_refused(model, message, request, picture):
    with pytest.raises(ValueError, match=message):
        hf_mcan.ask(request.getfixturevalue(model), picture, "What colour is it?", choices=["红色", "蓝色"])


def test_a_number_with_a_full_stop_is_a_choice(trained, picture):
    assert {one["answer"] for one in hf_mcan.ask(trained, picture, "Why?", choices=["7.0.", "red"])} == {"7.0.", "red"}


def test_an_article_changes_no_choices_score_not_even_a_digits():
    model = hf_mcan.MCANForVisualQuestionAnswering.from_pretrained(hf_mcan.pretrained())
    processor = hf_mcan.MCANProcessor.from_pretrained(hf_mcan.pretrained())
    worded = {"a truck": "truck", "the 2": "2"}
    rows = hf_mcan.models.answers.rows_for(model, processor, list(worded), lambda names: torch.ones(len(names), 768))
    assert rows.weight.equal(model.classifier.weight[[model.config.label2id[bare] for bare in worded.values()]])


def test_an_unlisted_answer_is_likelier_as_a_choice_than_as_a_new_label(fine_tuned):
    vqa = pipeline("vqa", model=str(fine_tuned))
    rows_for = hf_mcan.models.answers.rows_for
    offered, added = (rows_for(vqa.model, vqa.processor, ["pink"], for_training=one) for one in (False, True))
    assert offered.weight.equal(added.weight) and offered.bias > added.bias == 0
