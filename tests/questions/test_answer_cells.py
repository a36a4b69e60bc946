"""No answer is lost, and no packed score becomes a class."""

import json

import pytest

from hf_mcan import InputError, load_examples


def with_answer(cell):
    return load_examples([{"image_id": "1", "question": "What?", "answer": cell}])[0]


@pytest.mark.parametrize(
    ("cell", "answers", "scores"), [("0.3|!+pet&&0.6|!+dog", ["pet", "dog"], [0.3, 0.6]), ("1|!+2", ["2"], [1])]
)
def test_ofas_scores_are_soft_targets(cell, answers, scores):
    example = with_answer(cell)
    assert (example["answer"], example["answers"], example["answer_scores"]) == (answers[-1], answers, scores)


@pytest.mark.parametrize("cell", ["0.6|!+dog&&pet", "0.6:dog;0.3:pet", "dog (0.6), pet (0.3)", "2:1|3:0.3"])
def test_other_packed_scores_are_refused(cell):
    with pytest.raises(InputError, match="row 1: .*scores packed in it"):
        with_answer(cell)


@pytest.mark.parametrize("cell", ["0.5 cm, 0.3 cm", "1:1, 2:1", "0.5", "R&&D", "1:30.5; 1:45.0"])
def test_numbers_in_an_answer_are_not_scores(cell):
    assert with_answer(cell)["answers"] == [cell]


def label_studio(folder, questions, control):
    result = {"from_name": control, "value": {"text": ["red"]}}
    tasks = [{"id": 1, "data": {"image": "a.png"} | questions, "annotations": [{"result": [result]}]}]
    (folder / "a.json").write_text(json.dumps(tasks))
    return load_examples(folder / "a.json")["answer"][:]


@pytest.mark.parametrize(
    ("questions", "control", "answers"),
    [
        ({"q1": "Colour?", "q2": "Shape?"}, "answer1", ["red", None]),
        ({"q1": "Shape?", "q2": "Colour?"}, "answer2", [None, "red"]),
        ({"q1": "Colour?"}, "reply", ["red"]),
        ({"question": "Colour?"}, "answer1", ["red"]),
    ],
)
def test_label_studios_only_filled_control_keeps_its_answers(questions, control, answers, tmp_path):
    assert label_studio(tmp_path, questions, control) == answers


def test_one_answer_to_several_questions_is_refused(tmp_path):
    with pytest.raises(InputError, match="2 questions and one answer"):
        label_studio(tmp_path, {"q1": "Colour?", "q2": "Shape?"}, "reply")
