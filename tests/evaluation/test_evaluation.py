import csv
import html
import json
import re
import shutil

import numpy as np
import pytest
from helpers import QUICK, WIDTH, feature_task, write_table
from transformers import pipeline

import hf_mcan
from hf_mcan import InputError
from hf_mcan.models.configuration_vqa import FORMAT_VERSION

COLOUR = "What colour is it?"


@pytest.fixture
def table(picture, tmp_path):
    def write(*rows, name="data.json"):
        return write_table(tmp_path / name, [{"image": picture, "question": COLOUR} | row for row in rows])

    return write


def test_the_figures_of_a_known_outcome(trained, table):
    rows = [("RED ", "Open"), ("red", "open "), ("blue", "Open"), ("mauve", "rare")]
    scores = hf_mcan.evaluate(trained, table(*({"answer": answer, "answer_type": kind} for answer, kind in rows)))
    assert [scores[key] for key in ("accuracy", "questions", "metric", "answer_coverage")] == [50, 4, "exact match", 75]
    assert scores["interval_95"] == pytest.approx([5.46, 94.54], abs=0.01)  # one picture is one trial
    assert scores["by_answer_type"] == {
        "Open": {"accuracy": 66.67, "questions": 3},
        "rare": {"accuracy": 0, "questions": 1},
    }
    assert scores["calibration_error"] == pytest.approx(scores["calibration"][0]["confidence"] - 50, abs=0.01)


def test_shuffling_the_pictures_shows_that_the_model_looks(trained, shapes):
    scores = hf_mcan.evaluate(trained, shapes / "test.csv")
    assert scores["accuracy"] == 100 and scores["shuffled_accuracy"] < 70 and scores["seen_in_training"] == 0


def test_each_threshold_is_the_highest_that_answers_its_share(trained, shapes):
    confidence = np.array([row["score"] for row in hf_mcan.predict(trained, shapes / "test.csv", scores=True)])
    answered = {one: 100 * np.mean(confidence >= one) for one in confidence}  # tied answers go in together
    thresholds = {max(one for one in answered if answered[one] >= share) for share in (10, 25, 50, 75, 90, 100)}
    rows = hf_mcan.evaluate(trained, shapes / "test.csv")["accuracy_at_coverage"]
    assert {row["threshold"]: row["coverage"] for row in rows} == pytest.approx(
        {one: answered[one] for one in thresholds}, abs=0.01
    )


@pytest.mark.parametrize(("variant", "accuracy"), [("official-2021", 45), ("mmf", 95)])
def test_ten_answers_get_the_named_vqa_score(trained, table, variant, accuracy):
    scores = hf_mcan.evaluate(
        trained, table({"answers": ["red"] * 3 + ["x"] * 7}, {"answers": ["Red"] * 10}), variant=variant
    )
    assert (scores["accuracy"], scores["metric"]) == (accuracy, f"VQA accuracy ({variant})")


def test_training_data_is_reported(trained, shapes, caplog):
    assert hf_mcan.evaluate(trained, shapes / "train.csv")["seen_in_training"] == 56
    assert "was trained on" in caplog.text


def test_a_long_question_is_read_whole_or_refused(trained, table):
    filler = "what " * 70
    asked = table({"question": filler + "Is it red?"}, {"question": filler + COLOUR})
    first, second = hf_mcan.predict(trained, asked, scores=True)
    assert first["score"] != second["score"]
    with pytest.raises(InputError, match="300 tokens, and this model reads 256"):
        hf_mcan.predict(trained, table({"question": "red " * 300}))


@pytest.mark.parametrize("loss", ["bce", "ce"])
def test_training_calibrates_the_saved_model(loss, tmp_path):
    random = np.random.default_rng(0)
    features = {str(n): random.normal(size=(2, WIDTH)) for n in range(900)}
    rows = [{"image_id": key, "question": "which", "answer": str(random.integers(3))} for key in features]
    train, validation, test = (write_table(tmp_path / f"{n}.json", rows[n : n + 300]) for n in (0, 300, 600))
    errors = []
    for calibrate in (False, True):
        options = QUICK | {
            "epochs": 25,
            "learning_rate": 0.01,
            "settings": QUICK["settings"] | {"calibrate": calibrate, "feature_noise": 0, "loss": loss},
        }
        hf_mcan.train(train, tmp_path / "model", eval=validation, features=features, overwrite=True, **options)
        errors.append(hf_mcan.evaluate(tmp_path / "model", test, features=features)["calibration_error"])
    assert errors[1] < errors[0] / 2


def test_predictions_keep_order_and_agree_with_the_pipeline(trained, shapes, tmp_path):
    examples = hf_mcan.load_examples([shapes / "train.csv"]).remove_columns(
        ["answer", "answers"]
    )  # 72: a partial last batch
    records = hf_mcan.predict(trained, examples, tmp_path / "out.json", scores=True, top_k=2)
    assert json.loads((tmp_path / "out.json").read_text()) == records and [
        one["question_id"] for one in records
    ] == list(range(72))
    expected = pipeline("vqa", model=str(trained))(examples, top_k=1)
    assert [one["answer"] for one in records] == [best["answer"] for [best] in expected]
    assert [one["score"] for one in records] == pytest.approx([best["score"] for [best] in expected], abs=5e-3)


@pytest.mark.parametrize(
    ("format", "given", "expected"),
    [
        (None, "007", {"question_id": "007", "answer": "red"}),
        (None, 12, {"question_id": "12", "answer": "red"}),
        ("vqa", "12", {"question_id": 12, "answer": "red"}),
        ("gqa", "12", {"questionId": "12", "prediction": "red"}),
        ("vizwiz", 12, {"image": "test-red-0.png", "answer": "red"}),
    ],
)
def test_submission_formats(trained, table, format, given, expected):
    assert hf_mcan.predict(trained, table({"question_id": given}), format=format) == [expected]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question_id": 1}, {"question_id": 1}], "1 ids are repeated: 1"),
        ([{"question_id": 1}, {}], "1 questions have no question_id"),
        ([{}], "needs a question_id"),
        ([{"question_id": "a"}], "whole numbers"),
        ([{"question_id": 1, "split": "test-dev2015"}], "all of test2015"),
        ([{"question_id": 1}], "1 ids are missing: 2"),
        ([{"question_id": n} for n in (1, 2, 3)], "1 ids are not expected: 3"),
    ],
)
def test_a_submissions_ids_are_checked_first(trained, table, rows, message, tmp_path):
    expect = table({"question_id": 1}, {"question_id": 2}, name="all.json")
    with pytest.raises(InputError, match=message):
        hf_mcan.predict(trained, table(*rows), tmp_path / "out.json", format="vqa", expect=expect)
    assert not (tmp_path / "out.json").exists()


def test_users_text_stays_text(encoder, picture, table, tmp_path):
    awkward = ["<script>alert(1)</script>", "$x^$", "a|b", "=1+1"]
    data = table(
        *({"question": f"```{one}", "answer": one, "answer_type": one, "question_id": f"@{one}"} for one in awkward)
    )
    hf_mcan.train(data, model := tmp_path / "model", eval=data, encoder=encoder, **QUICK)

    hf_mcan.predict(model, data, tmp_path / "out.csv", top_k=4)
    [_, row, *_] = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert row[0] == f"'@{awkward[0]}" and sorted(row[2:10:2]) == sorted([*awkward[:3], "'=1+1"])

    hf_mcan.evaluate(model, data, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and all(one in html.unescape(page) for one in awkward) and "data:image/jpeg" in page

    before, _, after = (model / "README.md").read_text().split("```")
    assert not any(one in before + after for one in awkward[:3]) and all(one in html.unescape(after) for one in awkward)

    figure = hf_mcan.explain(model, picture, "$x^$ or $\\y$").plot(tmp_path / "plot.png")
    assert "$x^$" in [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "truncated"),
        (
            "config.json",
            lambda content: content.replace(b'"format_version": %d' % FORMAT_VERSION, b'"format_version": 99'),
            f"version 99.*up to {FORMAT_VERSION}",
        ),
        (
            "config.json",
            lambda content: content.replace(b'"num_hidden_layers": 1', b'"num_hidden_layers": 2'),
            "is missing",
        ),
        ("config.json", lambda content: content.replace(b'"word_dim": 16', b'"word_dim": 8'), "16\\), not \\(.*8\\)"),
        (
            "tokenizer.json",
            lambda content: content.replace(b'"what":', b'"new": 7, "what":'),
            "8 words, and its weights 7",
        ),
    ],
)
def test_a_damaged_model_is_refused(trained, picture, file, spoil, message, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    (copy / file).write_bytes(spoil((copy / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        hf_mcan.ask(copy, picture, COLOUR)


def test_compare_writes_a_table_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    task = feature_task(tmp_path)
    options = task | {
        "eval": task["data"],
        "output": tmp_path / "out",
        "seeds": 2,
        "text_encoder": "none",
        "epochs": 15,
    }
    options |= {"models": ["mcan:layer=id-ga", "butd"], "settings": {"hidden_size": 32}}
    started, train = [], hf_mcan.training.comparison.train

    def interrupted(data, folder, **keywords):
        started.append(folder)
        if len(started) == 4:
            raise KeyboardInterrupt
        return train(data, folder, **keywords)

    monkeypatch.setattr(hf_mcan.training.comparison, "train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hf_mcan.compare(**options)
    rows = hf_mcan.compare(**options)
    assert len(started) == 7 and len(set(started)) == 6
    assert [(row["model"], row["accuracy"]) for row in rows[:2]] == [("commonest answer", 25), ("question only", 50)]
    assert all(row["accuracy"] > 75 and row["parameters"] > 0 < row["questions_per_second"] for row in rows[2:])
    assert {file.suffix for file in (tmp_path / "out").glob("results.*")} == {".md", ".csv", ".json", ".png"}
    with pytest.raises(InputError, match="epochs was 15 and is 3"):
        hf_mcan.compare(**options | {"epochs": 3})


def test_the_interval_widens_where_a_pictures_questions_stand_or_fall_together(trained, shapes, tmp_path):
    examples = hf_mcan.load_examples(shapes / "train.csv").select(range(0, 72, 2))
    widths = []
    for is_right in (lambda picture, _: picture % 2, lambda _, repeat: repeat % 2):
        rows = [
            {"image": row["image"], "question": COLOUR, "answer": row["answer"] if is_right(picture, repeat) else "2"}
            for picture, row in enumerate(examples)
            for repeat in range(10)
        ]
        scores = hf_mcan.evaluate(trained, write_table(tmp_path / "a.csv", rows))
        widths.append(np.ptp(scores["interval_95"]))
    assert widths == pytest.approx([31, 10.3], abs=2)  # of 36 independent trials, and of 360
    assert {kind: one["accuracy"] for kind, one in scores["by_answer_type"].items()} == {"number": 0, "other": 100}


def test_the_report_marks_the_weakest_type_and_tells_thresholds_apart(trained, table, browser, tmp_path):
    kinds = [("red", "recognition"), ("tan", "abnormalities")] * 10 + [("tan", "rare"), ("tan", "rarer")]
    rows = [{"answer": answer, "answer_type": kind} for answer, kind in kinds]
    hf_mcan.evaluate(trained, table(*rows), report=(report := tmp_path / "report.html"))
    with browser(report.as_uri(), 390) as page:
        assert page.locator(".weakest td:first-child").all_inner_texts() == ["abnormalities (weakest)"]
        assert page.locator("figure").first.locator("img").count() == 2  # in colour, and under its heatmap
        assert re.fullmatch(r"Accuracy: 45.5% on 22 questions, for model on \w+\.\w+", page.locator("h1").inner_text())
        assert re.search(
            r"evidence for its answer.*\w+\.\w+, row \d, test-red-0.png",
            page.locator("figure").first.inner_text(),
            re.S,
        )
        assert (
            page.get_by_text("no threshold can be chosen").is_visible()
            and not page.get_by_text("Answering only").count()
        )
        lines = "td => { const r = new Range(); r.selectNode(td.firstChild); return r.getClientRects().length }"
        assert page.locator(".weakest td").first.evaluate(lines) == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    close = [{"threshold": one} for one in (0.99999, 0.999984, 0.9997)]
    assert hf_mcan.evaluation.calibration.threshold_texts(close) == ["0.99999", "0.99998", "0.99970"]
