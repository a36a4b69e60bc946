"""`evaluate` says which of the pictures a model was trained on, or that it cannot tell."""

import shutil

from helpers import write_table
from transformers import AutoModelForVisualQuestionAnswering

import hf_mcan

UNCHECKED = "could not be checked"


def is_unchecked(scores):
    return any(UNCHECKED in caution for caution in scores["cautions"])


def test_it_says_when_it_cannot_check_for_training_rows(trained, shapes, tmp_path, cli):
    assert not is_unchecked(hf_mcan.evaluate(trained, shapes / "test.csv"))
    shutil.copytree(trained, tmp_path / "alone")
    _, printed, _ = cli(f"evaluate alone {shapes / 'test.csv'} --report report.html")
    assert UNCHECKED in printed and UNCHECKED in (tmp_path / "report.html").read_text()


def test_it_cannot_check_a_model_that_was_trained_further(trained, shapes):
    model = AutoModelForVisualQuestionAnswering.from_pretrained(trained)
    model.classifier.bias.data += 1
    assert is_unchecked(hf_mcan.evaluate(model, shapes / "test.csv"))


def test_it_leads_with_the_score_on_new_pictures(trained, shapes, tmp_path, cli):
    pictures = [*shapes.glob("images/train-red-*"), *shapes.glob("images/test-blue-*")]
    table = write_table(
        tmp_path / "a.csv", [{"image": one, "question": "What colour is it?", "answer": "red"} for one in pictures]
    )
    scores = hf_mcan.evaluate(trained, table)
    new = scores["new_pictures"]
    assert scores["accuracy"] == 75 and new["questions"] == 16 - scores["on_known_pictures"] < 16
    assert new["accuracy"] == round(100 * (1 - 4 / new["questions"]), 2)
    _, printed, _ = cli(f"evaluate {trained} {table} --report report.html")
    assert printed.startswith(f"Accuracy on new pictures: {new['accuracy']:.2f}%")
    assert f"<h1>Accuracy: {new['accuracy']:.1f}% on the" in (tmp_path / "report.html").read_text()
