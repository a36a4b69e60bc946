import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_mcan
from hf_mcan import vqa_score

VARIANTS = ["official-2021", "mcan-vqa", "mmf", "lmms-eval", "vizwiz"]


def test_all_cases_of_the_official_evaluator(real_data):
    cases = [json.loads(line) for line in (real_data / "reference" / "accuracy_cases.jsonl").read_text().splitlines()]
    assert len(cases) == 180
    assert [vqa_score(case["prediction"], case["answers"]) for case in cases] == pytest.approx(
        [case["accuracy"] for case in cases]
    )


@pytest.mark.parametrize(
    ("references", "prediction", "expected"),
    [
        (["yes"] * 10, "Yes", [0, 1, 1, 1, 1]),
        (["2"] * 10, "two", [0, 1, 1, 1, 1]),
        (["t-shirt"] * 10, "t-shirt", [1, 0, 1, 1, 0]),
        (["t-shirt"] * 10, "t shirt", [0, 0, 1, 1, 0]),
        (["t-shirt"] * 9 + ["top"], "t shirt", [1, 1, 1, 1, 0]),
        (["none"] * 10, "0", [0, 0, 1, 1, 0]),
        (["none"] + ["red"] * 9, "none", [0.3, 0, 0.3, 0.3, 0]),
        (["two"] * 2 + ["2"] * 2 + ["3"] * 6, "2", [1, 0.6, 1, 1, 0.6]),
        (["a dog"] * 4 + ["cat"] * 6, "dog", [1, 0, 1, 1, 0]),
        (["red,blue"] * 4 + ["x"] * 6, "red blue", [1, 1, 0, 1, 0]),
    ],
)
def test_each_variant_matches_its_source(references, prediction, expected):
    assert [vqa_score(prediction, references, variant) for variant in VARIANTS] == expected


def test_the_score_is_not_a_third_for_each_match():
    assert [vqa_score("x", ["x"] * n + ["y"] * (10 - n)) for n in range(6)] == [0, 0.3, 0.6, 0.9, 1, 1]


@pytest.mark.parametrize(
    ("prediction", "reference", "score"), [(" b+ ", "B+", 1), ("B-", "B+", 0), ("7", "007", 0), ("a", "A", 1)]
)
def test_one_reference_means_exact_match(prediction, reference, score):
    assert vqa_score(prediction, [reference]) == score


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("1,000-2,000", "10002000"),
        ("a - b-c", "bc"),
        ("3.", "3"),
        (".5", ".5"),
        ("No one", "no 1"),
        ("dont", "don't"),
        ("Im", "im"),
    ],
)
def test_the_normalisation_keeps_the_official_quirks(answer, normal):
    assert hf_mcan.normalize_answer(answer) == normal


@given(
    st.text(max_size=8), st.lists(st.text("ab ,.-1", max_size=4), min_size=1, max_size=12), st.sampled_from(VARIANTS)
)
def test_scores_stay_in_range_and_ignore_order(prediction, references, variant):
    assert 0 <= vqa_score(prediction, references, variant) == vqa_score(prediction, references[::-1], variant) <= 1


def test_the_metric_loads_through_evaluate():
    import evaluate

    metric = evaluate.load(hf_mcan.METRIC_PATH)
    result = metric.compute(predictions=["2", "Yes"], references=[["two"] * 3 + ["3"] * 7, ["yes"] * 10], variant="mmf")
    assert result == {"accuracy": pytest.approx(95), "metric": "VQA accuracy (mmf)"}
    assert metric.compute(predictions=["B+", "B+"], references=["b+", "B-"])["accuracy"] == 50
