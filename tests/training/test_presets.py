"""The default: a pretrained model over a question encoder that reads the picture, and what the options make of it."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import LISTED, make_encoder, weights_of, write_table
from PIL import Image

import hf_mcan
from hf_mcan import InputError
from hf_mcan.planning import encoders
from hf_mcan.planning.encoders import DataSummary
from hf_mcan.planning.parent import Parent
from hf_mcan.planning.resolver import resolve
from hf_mcan.sharing.runner import Runner
from hf_mcan.training import set_up

QUESTIONS = ["What colour is it?", "Is it red?"]
ONE_FIT = {"final_fit": False, "question_only": False}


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


def test_it_learns_and_is_one_network_with_one_copy_of_its_encoders(fine_tuned, pretrained, shapes):
    assert hf_mcan.evaluate(fine_tuned, shapes / "test.csv")["accuracy"] > 90
    assert {name for name in weights_of(fine_tuned) if "familiarity" not in name} == weights_of(pretrained).keys()
    assert [file.parent.name for file in fine_tuned.glob("*/model.safetensors")] == ["question_encoder"]


def test_the_command_prints_the_floors_the_start_and_the_result(tiny_presets, shapes, cli, monkeypatch):
    monkeypatch.setattr(hf_mcan.planning.recipes, "MOST_EPOCHS", 2)
    status, out, log = cli(f"train {shapes}/train.csv -o model --set folds=1")
    assert status == 0 and "Preset balanced." in log and "\x1b" not in log
    for line in ("Always answering", "From the question alone", "The model that it started from", "This model"):
        assert line in out


def test_the_question_only_floor_cannot_see_pictures_through_the_word_states(tiny_presets, shapes, tmp_path):
    hf_mcan.train(shapes / "train.csv", tmp_path, settings=ONE_FIT | {"blind": True, "hidden_size": 8, "word_dim": 8})
    vqa = hf.pipeline("vqa", model=str(tmp_path))
    red, blue = (vqa(str(shapes / "images" / f"test-{one}-0.png"), QUESTIONS[0]) for one in ("red", "blue"))
    assert red == blue


def test_each_picture_goes_through_one_tower_once(fine_tuned, tiny_presets, shapes, picture, tmp_path, pictures_seen):
    hf_mcan.train(shapes / "test.csv", tmp_path / "model", epochs=1, settings=ONE_FIT)
    assert len(pictures_seen) == 12
    hf_mcan.predict(fine_tuned, shapes / "train.csv")
    assert len(pictures_seen) == len(list(shapes.glob("images/*")))
    pictures_seen.clear()
    vqa = hf.pipeline("vqa", model=str(fine_tuned))
    assert len(vqa(picture, QUESTIONS * 20) + vqa(picture, QUESTIONS)) == 42 and len(pictures_seen) == 1


@pytest.mark.parametrize("int8", [False, True])
def test_the_regions_stay_the_same_without_the_question_encoder(fine_tuned, picture, int8):
    processor = hf_mcan.MCANProcessor.from_pretrained(fine_tuned)
    processor.encoder = processor.encoder.in_half(int8, int8)
    processor.question_encoder = processor.question_encoder.in_half(int8, int8)
    [shared] = processor.to_regions([picture])
    processor.question_encoder = None
    [alone] = processor.to_regions([picture])
    assert (shared.encoder, shared.grid, shared.whole) == (alone.encoder, alone.grid, alone.whole)
    np.testing.assert_allclose(np.c_[shared.features, shared.boxes], np.c_[alone.features, alone.boxes], atol=1e-5)


def test_it_never_answers_without_its_pictures(fine_tuned, tiny_presets, shapes, encoder, picture, tmp_path):
    store = hf_mcan.extract(shapes / "images", tmp_path / "store", encoder=encoder)
    vqa = hf.pipeline("vqa", str(fine_tuned))
    with pytest.raises(InputError, match="needs the pictures"):
        vqa(next(iter(store.values())), "what")
    with pytest.raises(InputError, match="these features come from"):
        hf_mcan.predict(fine_tuned, shapes / "test.csv", features=store.folder)
    with pytest.raises(ValueError, match="text_feats"):
        vqa.model(**dict(vqa.processor(picture, "what")) | {"text_feats": None})
    with pytest.raises(InputError, match="Leave out --features"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", features=store.folder, preset="best")


def test_the_export_has_one_tower_and_the_pipelines_answers(fine_tuned, picture, tmp_path):
    hf_mcan.export(fine_tuned, tmp_path / "onnx")
    runner = Runner(tmp_path / "onnx")
    assert runner.graphs["question_encoder"].get_inputs()[0].name == "patches"
    ranked = hf.pipeline("vqa", model=str(fine_tuned))(picture, QUESTIONS, top_k=1)
    expected = [[one | {"score": pytest.approx(one["score"], abs=2e-2)} for one in own] for own in ranked]
    assert runner(Image.open(picture), QUESTIONS, top_k=1) == expected
    with pytest.raises(ValueError, match="this model reads 256"):
        runner(picture, "is it " * 200)


@pytest.mark.parametrize(
    ("asked", "tower", "reads_pictures", "is_pretrained"),
    [
        ({}, ("blip", 224, 3), True, True),
        ({"preset": "best", "grid": 2}, ("siglip_vision_model", 32, 2), True, True),
        ({"preset": "best", "model": "ban"}, ("siglip_vision_model", 32, 3), True, False),
        ({"image_size": 64, "settings": {"dropout": 0.2}}, ("blip", 64, 3), True, True),
        ({"model": "ban"}, ("blip", 224, 3), True, False),
        ({"settings": {"num_hidden_layers": 2}}, ("blip", 224, 3), True, False),
        ({"settings": {"pretrained": False}}, ("blip", 224, 3), True, False),
        ({"settings": {"tuned_blocks": 1}}, ("siglip", 32, 3), True, False),
        ({"settings": {"answer_mentions": True}}, ("siglip", 32, 3), True, False),
        ({"text_encoder": "none"}, ("siglip", 32, 3), False, False),
    ],
)
def test_what_the_options_make_of_the_default(
    asked, tower, reads_pictures, is_pretrained, tiny_presets, default_parts, shapes, monkeypatch
):
    monkeypatch.setattr(encoders, "DEFAULT_ENCODER", default_parts["encoder"])
    parts = hf_mcan.prepare(shapes / "test.csv", **asked)
    model, processor = parts["model"], parts["processing_class"]
    assert (processor.encoder.model_type, processor.encoder.image_size, processor.encoder.grid) == tower
    assert (processor.question_encoder is not None, model.config.text_rows) == (reads_pictures, is_pretrained)
    assert model.cpu()(**parts["data_collator"]([parts["train_dataset"][row] for row in range(3)])).loss.isfinite()


def test_naming_a_default_changes_nothing(tiny_presets, blip, shapes, cli, caplog):
    caplog.set_level(logging.INFO)
    plans = []
    for flags in ("", f"--encoder {blip} --text-encoder {blip} --recipe small-data", f"--set grounder={blip}"):
        status, out, _ = cli(f"train {shapes}/test.csv -o model --overwrite --epochs 0 --json {flags}")
        plans.append(json.loads(out)["plan"])
    assert plans[0] == plans[1] == plans[2] and plans[0]["from_weights"] and plans[0]["half_encoders"]


def test_naming_an_encoder_changes_nothing_else(encoder, text_encoder, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "DEFAULT_ENCODER", encoder)
    other = make_encoder("dinov2", tmp_path)
    options = {"preset": "fast", "text_encoder": text_encoder}
    default, named = (set_up(shapes / "test.csv", None, options | own).plan for own in ({}, {"encoder": other}))
    assert default.settings() == named.settings() and named.encoder.model_type == "dinov2"
    assert named.encoder.half and named.encoder.precision == default.encoder.precision


def test_the_user_overrules_the_saved_plan_which_overrules_the_start_and_the_default(pretrained):
    data = DataSummary(["what"] * 5000, 1000)
    parent = Parent.load(pretrained)
    before = parent.processor.to_dict()

    def planned_epochs(parent, saved, **options):
        options |= {"from_model": pretrained} if parent else {"encoder": pretrained / "question_encoder"}
        return resolve(options, data, "fast", parent, saved, torch.device("cpu")).training.epochs

    saved = {"name": "small-data", "model": "mcan", "epochs": 2}
    assert planned_epochs(None, {}) != planned_epochs(parent, {}) != planned_epochs(parent, saved) == 2
    assert planned_epochs(parent, saved, epochs=1) == 1
    assert parent.processor.to_dict() == before


def test_the_answers_take_the_labels_spelling_and_new_ones_follow(tiny_presets, picture):
    rows = [{"image": picture, "question": "What?", "answer": one} for one in ("YES", "red_blue", "a green", "pink")]
    answers = hf_mcan.prepare(rows)["model"].config.answers
    assert answers == ["YES", "no", "red", "a green", "blue", "red_blue", "what", "pink"] and len(LISTED) == 7


def test_every_label_and_every_weight_has_a_gradient(tiny_presets, shapes):
    parts = hf_mcan.prepare(shapes / "test.csv")
    model = parts["model"].train()
    model.cpu()(**parts["data_collator"]([parts["train_dataset"][row] for row in range(8)])).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert model.classifier.weight.grad.any(1).all()


def test_states_and_attentions_have_their_usual_names(pretrained, picture):
    inputs = hf.AutoProcessor.from_pretrained(pretrained)(picture, QUESTIONS)
    batch, words = inputs.input_ids.shape
    asked = {"output_hidden_states": True, "output_attentions": True}
    trunk = hf.AutoModel.from_pretrained(pretrained)
    head = hf.AutoModelForVisualQuestionAnswering.from_pretrained(pretrained)(**inputs, **asked)
    torch.testing.assert_close(trunk(**inputs).last_hidden_state, head.hidden_states[-1])
    assert head.hidden_states[-1].shape == (batch, words, 32) and head.attentions[0].shape == (batch, 4, words, words)


def test_held_out_answers_do_not_help_to_score_themselves(tiny_presets, shapes, tmp_path):
    files = sorted(shapes.glob("images/train-*"))
    rows = [{"image": file, "question": "What?", "answer": f"thing{n}"} for n, file in enumerate(files)]
    record = hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", epochs=1, settings=ONE_FIT)
    assert record["scores"]["answers_covered"] == 0 == record["scores"]["accuracy"]
