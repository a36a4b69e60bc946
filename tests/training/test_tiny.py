"""The `tiny` preset: a pretrained model over a question encoder that reads text alone."""

import shutil

import pytest
import transformers as hf
from helpers import ROOT, weights_of
from PIL import Image

import hf_mcan
from hf_mcan.planning.recipes import PRESETS
from hf_mcan.processing.question_encoder import TextNetwork
from hf_mcan.sharing.runner import Runner

QUESTIONS = ["What colour is it?", "Is it red?"]
ONE_FIT = {"final_fit": False, "question_only": False}


@pytest.fixture(scope="module", autouse=True)
def with_the_preset(tiny_preset):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, "tiny", tiny_preset)
        yield


@pytest.fixture(scope="module")
def tiny(with_the_preset, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "model"
    hf_mcan.train(shapes / "train.csv", folder, preset="tiny", epochs=20, learning_rate=5e-3, settings=ONE_FIT)
    return folder


def test_it_learns_and_holds_no_weight_of_its_encoders(tiny, tiny_preset, shapes):
    scores = hf_mcan.evaluate(tiny, shapes / "test.csv")
    assert scores["accuracy"] > 90 and scores["shuffled_accuracy"] < 70
    assert {name for name in weights_of(tiny) if "familiarity" not in name} == weights_of(tiny_preset.start).keys()
    assert not any(name.startswith("model.words") for name in weights_of(tiny))


def test_a_question_is_read_once_for_all_pictures(tiny, shapes, tmp_path, monkeypatch):
    read, encode = [], TextNetwork.encode_questions
    monkeypatch.setattr(TextNetwork, "encode_questions", lambda *given: read.extend(given[2]) or encode(*given))
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    hf_mcan.evaluate(tiny, shapes / "train.csv")
    assert len(read) == len(set(hf_mcan.load_examples(shapes / "train.csv")["question"]))


def test_ready_made_regions_serve_in_place_of_pictures(tiny, tiny_preset, shapes, picture, tmp_path):
    store = hf_mcan.extract(shapes / "images", tmp_path / "store", encoder=tiny_preset.encoder)
    assert hf_mcan.evaluate(tiny, shapes / "test.csv", features=store.folder)["accuracy"] > 90
    hf_mcan.train(shapes / "test.csv", tmp_path / "model", preset="tiny", features=store.folder, settings=ONE_FIT)
    vqa = hf.pipeline("vqa", model=str(tiny))
    assert vqa(vqa.processor.to_regions([picture])[0].features, QUESTIONS[0], top_k=1)[0]["answer"] == "red"


def test_it_is_exported_and_explained_wherever_it_is_moved(tiny, picture, tmp_path):
    moved = shutil.copytree(tiny, tmp_path / "moved")
    hf_mcan.export(moved, tmp_path / "onnx")
    ranked = hf.pipeline("vqa", model=str(moved))(picture, QUESTIONS, top_k=1)
    expected = [[one | {"score": pytest.approx(one["score"], abs=2e-2)} for one in own] for own in ranked]
    assert Runner(tmp_path / "onnx")(Image.open(picture), QUESTIONS, top_k=1) == expected
    assert hf_mcan.explain(moved, picture, QUESTIONS[0]).answers[0]["answer"] == "red"


@pytest.mark.parametrize(
    ("asked", "is_pretrained"), [({}, True), ({"settings": {"dropout": 0.2}}, True), ({"model": "ban"}, False)]
)
def test_another_network_keeps_the_presets_image_encoder(asked, is_pretrained, tiny_preset, shapes):
    parts = hf_mcan.prepare(shapes / "test.csv", preset="tiny", text_encoder=tiny_preset.question_encoder, **asked)
    assert parts["processing_class"].encoder.model_type == "dinov2"
    assert parts["model"].config.text_rows == is_pretrained


@pytest.mark.hub
def test_the_shipped_model_answers_about_a_photograph():
    vqa = hf.pipeline("vqa", model=hf_mcan.pretrained("mcan-tiny"))
    assert vqa(str(ROOT / "hf_mcan" / "training" / "coffee.jpg"), "What is in the cup?")[0]["answer"] == "coffee"
