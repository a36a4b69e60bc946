"""The default model's network and grounder read one image tower."""

import json
import shutil

import numpy as np
import pytest
import transformers as hf
from helpers import QUICK
from PIL import Image

import hf_mcan
from hf_mcan.sharing.runner import Runner
from hf_mcan.training import choosing, run

QUESTIONS = ["What colour is it?", "Is it red?"]


@pytest.fixture(scope="module")
def options(default_parts):
    return {name: value for name, value in default_parts.items() if name != "encoder"} | {"preset": "balanced"}


@pytest.fixture(scope="module")
def model(options, blip, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    settings = QUICK["settings"] | {"grounder": str(shutil.copytree(blip, folder / "blip"))}
    hf_mcan.train(shapes / "train.csv", folder / "model", **options | {"settings": settings, "epochs": 20})
    shutil.rmtree(folder / "blip")
    return folder / "model"


@pytest.fixture
def pictures_seen(tmp_path, monkeypatch):
    """By any BLIP tower, from an empty cache."""
    seen, forward = [], hf.BlipVisionModel.forward

    def counting(tower, pixel_values, **keywords):
        seen.extend(pixel_values)
        return forward(tower, pixel_values, **keywords)

    monkeypatch.setattr(hf.BlipVisionModel, "forward", counting)
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    return seen


def test_it_learns_with_every_expert_and_saves_the_checkpoint_once(model, shapes):
    assert hf_mcan.evaluate(model, shapes / "test.csv")["accuracy"] > 90
    assert len(hf.AutoConfig.from_pretrained(model).probe_shape) == 4
    assert [file.parent.name for file in model.glob("*/model.safetensors")] == ["grounder"]


def test_each_picture_goes_through_one_tower_once(model, options, shapes, picture, tmp_path, pictures_seen):
    hf_mcan.train(shapes / "test.csv", tmp_path / "model", **options, epochs=1)
    assert len(pictures_seen) == 12
    hf_mcan.predict(model, shapes / "train.csv")
    assert len(pictures_seen) == len(list(shapes.glob("images/*")))
    pictures_seen.clear()
    vqa = hf.pipeline("vqa", model=str(model))
    assert len(vqa(picture, QUESTIONS) + vqa(picture, QUESTIONS)) == 4 and len(pictures_seen) == 1


def test_the_cache_and_the_pipeline_agree_also_on_new_questions_about_known_pictures(model, shapes, pictures_seen):
    rows = hf_mcan.load_examples(shapes / "test.csv").select_columns(["image", "question"]).to_list()
    vqa = hf.pipeline("vqa", model=str(model))
    for asked in (rows[::3], rows):
        cached = [one["score"] for one in hf_mcan.predict(model, asked, scores=True)]
        assert [best["score"] for [best] in vqa(asked, top_k=1)] == pytest.approx(cached, abs=5e-3)


@pytest.mark.parametrize("int8", [False, True])
def test_the_regions_stay_the_same_without_the_grounder(model, picture, int8):
    processor = hf_mcan.MCANProcessor.from_pretrained(model)
    processor.encoder, processor.grounder = (one.in_half(int8, int8) for one in (processor.encoder, processor.grounder))
    [shared], processor.grounder = processor.to_regions([picture]), None
    [alone] = processor.to_regions([picture])
    assert (shared.encoder, shared.grid, shared.whole) == (alone.encoder, alone.grid, alone.whole)
    np.testing.assert_allclose(np.c_[shared.features, shared.boxes], np.c_[alone.features, alone.boxes], atol=1e-5)


def test_the_export_has_one_tower_and_the_pipelines_answers(model, picture, tmp_path):
    hf_mcan.export(model, tmp_path / "onnx")
    runner, ranked = Runner(tmp_path / "onnx"), hf.pipeline("vqa", model=str(model))(picture, QUESTIONS, top_k=2)
    assert runner.grounders[0].get_inputs()[0].name == "patches"
    expected = [[one | {"score": pytest.approx(one["score"], abs=5e-3)} for one in own] for own in ranked]
    assert runner(Image.open(picture), QUESTIONS, top_k=2) == expected


@pytest.mark.parametrize(
    ("asked", "settings", "expected"),
    [
        ({"preset": "best", "grid": 2}, {}, ("blip", 384, 2)),
        ({"preset": "fast"}, {}, ("siglip", 32, 3)),
        ({"image_size": 64}, {}, ("siglip", 64, 3)),
        *(
            ({}, one, ("siglip", 32, 3))
            for one in ({"shared_tower": False}, {"tuned_blocks": 1}, {"answer_prior": True})
        ),
    ],
)
def test_what_its_tower_cannot_give_comes_from_the_default_encoder(
    asked, settings, expected, options, default_parts, shapes, monkeypatch
):
    monkeypatch.setattr(choosing, "DEFAULT_ENCODER", default_parts["encoder"])
    parts = hf_mcan.prepare(shapes / "test.csv", **options | asked | {"settings": options["settings"] | settings})
    encoder = parts["processing_class"].encoder
    assert (encoder.model_type, encoder.image_size, encoder.grid) == expected


def test_a_run_that_began_with_two_towers_ends_with_them(options, default_parts, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "DEFAULT_ENCODER", default_parts["encoder"])
    settings = options["settings"] | {"holdout": 0}
    with monkeypatch.context() as patch, pytest.raises(TypeError, match="not callable"):
        patch.setattr(run, "Fitter", None)
        hf_mcan.train(shapes / "test.csv", tmp_path, **options | {"settings": settings | {"shared_tower": False}})
    plan = json.loads((file := tmp_path / "checkpoints" / "plan.json").read_text())
    file.write_text(json.dumps({name: value for name, value in plan.items() if name != "shared_tower"}))
    hf_mcan.train(shapes / "test.csv", tmp_path, **options | {"settings": settings}, resume=True)
    assert hf_mcan.MCANProcessor.from_pretrained(tmp_path).encoder.model_type == "siglip"
