"""A model says when its input is unfamiliar, and answers only where it can keep a promised precision."""

import base64
import csv
import json
import urllib.request

import numpy as np
import pytest
import torch
from helpers import COLOURS, QUICK, free_port, write_table
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import load_file
from transformers import pipeline

import hf_mcan
from hf_mcan.evaluation.precision import PRECISIONS, HeldOut, promised_rows
from hf_mcan.models.abstention import CONFIDENCE, OTHER_QUESTIONS
from hf_mcan.sharing.runner import Runner

EASY = "What colour is it?"
HOPELESS = "Is it ripe?"


def checklist(folder, count, seed):
    """The picture settles one of the two questions, and a coin the other."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        name, colour = list(COLOURS.items())[number % 3]
        blotches = random.normal(colour, 20, (4, 4, 3)).clip(0, 255).astype(np.uint8)
        file = folder / f"{seed}-{number}.png"
        Image.fromarray(blotches).resize((32, 32), Image.Resampling.NEAREST).save(file)
        rows.append({"image": file, "question": EASY, "answer": name})
        rows.append({"image": file, "question": HOPELESS, "answer": random.choice(["yes", "no"])})
    return write_table(folder / f"{seed}.csv", rows)


@pytest.fixture(scope="module")
def folder(encoder, text_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checklist")
    options = QUICK | {"epochs": 20, "encoder": encoder, "text_encoder": text_encoder}
    hf_mcan.train(checklist(folder, 90, 0), folder / "model", eval=checklist(folder, 120, 1), **options)
    checklist(folder, 60, 2)
    Image.new("RGB", (32, 32), "white").save(folder / "blank.png")
    return folder


@pytest.fixture(scope="module", params=["pipeline", "export"])
def vqa(request, folder):
    if request.param == "pipeline":
        return pipeline("vqa", model=str(folder / "model"))
    hf_mcan.export(folder / "model", folder / "exported")
    return Runner(folder / "exported")


def test_an_unfamiliar_input_is_marked_and_passes_no_threshold(vqa, folder):
    red = str(folder / "2-0.png")
    blank = str(folder / "blank.png")
    assert vqa(red, EASY, top_k=1, threshold=0)[0].keys() == {"answer", "score"}
    for kind, asked in {"picture": (blank, EASY), "question": (red, "blue green blue green")}.items():
        assert {one["unfamiliar"] for one in vqa(*asked)} == {kind}
        for limit in ({"threshold": 0}, {"precision": 50}):
            answers = vqa(*asked, **limit)
            assert answers == [] and answers.withheld == f"unfamiliar {kind}"


def test_each_recurring_question_has_its_own_promise(vqa, folder):
    red = str(folder / "2-0.png")
    assert [one["answer"] for one in vqa(red, "what colour is it?", precision=95)] == ["red"]
    assert vqa(red, HOPELESS, precision=95).withheld == "no promise for this question"


def test_evaluate_lists_each_question_and_the_model_quotes_none(folder, cli):
    scores = hf_mcan.evaluate(folder / "model", folder / "2.csv")
    easy, hopeless = scores["by_question"]
    assert (easy["question"], easy["accuracy"], easy["floor"]) == (EASY, 100, 33.33) and easy["automated"] > 85
    assert hopeless["automated"] == 0 and scores["promised"]["automated_accuracy"] == 100
    assert scores["unfamiliar"]["picture"] < 10
    assert HOPELESS in cli(f"evaluate {folder}/model {folder}/2.csv")[1]
    assert not any(b"ripe" in file.read_bytes() for file in (folder / "model").glob("*.json"))


def test_ask_says_why_there_is_no_answer(folder, cli):
    asked = f"ask {folder}/model {folder}/blank.png '{EASY}'"
    assert "picture is unlike the model's training data" in cli(asked)[1]
    assert cli(f"{asked} --precision 95")[:2] == (0, "The model does not know: unfamiliar picture.\n")


def test_too_few_labels_promise_nothing_and_say_how_many_are_lacking(folder):
    with pytest.raises(ValueError, match=r"do not support a precision of 99.5%. It needs about [\d,]+ more"):
        hf_mcan.ask(folder / "model", str(folder / "2-0.png"), EASY, precision=99.5)
    with pytest.raises(ValueError, match="a percentage"):
        hf_mcan.ask(folder / "model", str(folder / "2-0.png"), EASY, precision=0.95)


def test_a_promise_lapses_when_the_weights_change(folder):
    vqa = pipeline("vqa", model=str(folder / "model"))
    vqa.model.rescale(2)
    with pytest.raises(ValueError, match="promises no precision"):
        vqa(str(folder / "2-0.png"), EASY, precision=95)


def test_training_pictures_are_no_ground_for_a_promise(folder, encoder, tmp_path):
    hf_mcan.train(folder / "0.csv", tmp_path, eval=folder / "0.csv", encoder=encoder, **QUICK)
    assert json.loads((tmp_path / "config.json").read_text())["promise"] is None


@pytest.mark.parametrize("per_picture", [1, 6])
def test_the_promise_is_kept_as_often_as_it_states(per_picture):
    """A score is here the true chance of being right, and a picture's questions all share one fate."""
    random = np.random.default_rng(0)
    thresholds = []
    for _ in range(20):
        confidence = random.uniform(0.6, 1, 300).repeat(per_picture)
        earned = (random.random(300).repeat(per_picture) < confidence).astype(float)
        questions = list(map(str, range(len(earned))))
        rows = promised_rows(HeldOut.of(confidence, earned, np.arange(300).repeat(per_picture), questions))
        thresholds.append(rows[PRECISIONS.index(85)]["thresholds"][OTHER_QUESTIONS] or 1)
    true_precisions = (np.array(thresholds) + 1) / 2
    assert 100 * np.mean(true_precisions >= 0.85) >= CONFIDENCE
    assert np.median(thresholds) < 0.85  # it does not keep its promise by answering nothing


def test_what_is_withheld_goes_through_review_to_a_model_that_knows_it(folder, browser, cli, tmp_path):
    random = np.random.default_rng(3)
    pictures = tmp_path / "pictures"
    pictures.mkdir()
    for number in range(30):
        blotches = random.normal(235, 20, (4, 4, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(blotches).resize((32, 32), Image.Resampling.NEAREST).save(pictures / f"white-{number}.png")
    (pictures / "red.png").write_bytes((folder / "2-0.png").read_bytes())
    said = cli(f"predict {folder}/model pictures --question '{EASY}' --precision 95 --output answers.csv")[1]
    assert said == "Wrote 1 answers to answers.csv\nWithheld 30: unfamiliar picture\n"

    review = hf_mcan.review("answers.csv", port=free_port(), block=False)
    with browser(review.local_url) as page:
        for done in range(1, 31):
            page.get_by_role("textbox").fill("white")
            page.get_by_role("textbox").press("Enter")
            for _ in range(500):
                if (tmp_path / "answers.csv").read_text().count(",person,") == done:
                    break
                page.wait_for_timeout(10)
            page.wait_for_load_state("networkidle")
    review.close()
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == ["red"] + ["white"] * 30

    hf_mcan.train("answers.csv", "second", from_model=folder / "model", settings={"holdout": 0})
    answers = pipeline("vqa", model="second")(
        [str(pictures / "white-0.png"), str(folder / "2-1.png")], EASY, threshold=0
    )
    assert answers[0][0]["answer"] == "white" and answers[1].withheld is None


def test_the_page_and_the_api_say_why_they_do_not_answer(folder, browser):
    for options, text in (({}, "Do not trust these scores"), ({"precision": 95}, "gives no answer")):
        server = hf_mcan.serve(folder / "model", port=free_port(), block=False, **options)
        with browser(server.local_url) as page:
            page.get_by_label("Question").fill(EASY)
            page.get_by_label("Picture", exact=True).set_input_files(folder / "blank.png")
            expect(page.locator("#doubt")).to_contain_text("This picture is unlike")
            expect(page.locator("#doubt")).to_contain_text(text)
            expect(page.locator("#answers")).to_be_visible(visible=not options)
            page.get_by_label("Picture", exact=True).set_input_files(folder / "2-0.png")
            expect(page.locator("#answers span").first).to_have_text("red")
            expect(page.locator("#doubt")).to_be_hidden()
        image = base64.b64encode((folder / "2-0.png").read_bytes()).decode()
        body = {"inputs": {"image": image, "question": HOPELESS}, "parameters": {"precision": 95}}
        with urllib.request.urlopen(f"{server.local_url}vqa", json.dumps(body).encode()) as reply:
            assert (json.load(reply), reply.headers["X-Withheld"]) == ([], "no promise for this question")
        server.close()


def test_the_saved_statistics_do_not_tell_which_pictures_trained_the_model(tmp_path):
    """The span of 120 rows' own vectors holds them, and none of 40 others. No saved tensor's span may do that."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(160, 24)) @ random.normal(size=(24, 256)) + random.normal(size=(160, 256))
    (tmp_path / "features").mkdir()
    for number, vector in enumerate(vectors):
        np.save(tmp_path / "features" / f"{number}.npy", vector[None].astype(np.float32))
    rows = [{"image_id": number, "question": "what", "answer": f"rare {number}"} for number in range(120)]
    options = QUICK | {"settings": QUICK["settings"] | {"holdout": 0}}
    hf_mcan.train(rows, tmp_path / "model", features=tmp_path / "features", **options)
    saved = load_file(tmp_path / "model" / "model.safetensors")
    centre, radii, axes = (saved[f"familiarity.pictures.{name}"][0] for name in ("centres", "radii", "axes"))

    def told_apart(span, candidates):
        basis = torch.linalg.qr(span.T).Q
        outside = (candidates - candidates @ basis @ basis.T).norm(dim=1) / candidates.norm(dim=1)
        return float((outside[:120, None] < outside[120:]).float().mean())  # the area under the ROC curve

    standard = (torch.tensor(vectors).float() - centre) / radii
    assert told_apart(standard[:120], standard) == 1
    assert len(axes) <= 2 and told_apart(axes, standard) < 0.65
