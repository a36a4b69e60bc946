"""The `best` preset: a pretrained model whose regions come from another image encoder than it was made with."""

import peft
import pytest
import torch
import transformers as hf
from helpers import make_encoder
from PIL import Image
from torch.testing import assert_close

import hf_mcan
from hf_mcan.sharing.runner import Runner
from hf_mcan.training import set_up

QUESTIONS = ["What colour is it?", "Is it red?"]
ONE_FIT = {"final_fit": False, "question_only": False}


def test_it_learns_and_every_way_of_asking_agrees(tiny_presets, shapes, picture, tmp_path):
    folder = tmp_path / "model"
    hf_mcan.train(shapes / "train.csv", folder, preset="best", learning_rate=5e-3, settings=ONE_FIT)
    assert hf_mcan.evaluate(folder, shapes / "test.csv")["accuracy"] > 90
    vqa = hf.pipeline("vqa", model=str(folder))
    assert vqa.model.model.bilinear.tokens.weight.any()

    ranked = vqa(picture, QUESTIONS, top_k=1)
    expected = [[one | {"score": pytest.approx(one["score"], abs=2e-2)} for one in own] for own in ranked]
    hf_mcan.export(folder, tmp_path / "onnx")
    assert Runner(tmp_path / "onnx")(Image.open(picture), QUESTIONS, top_k=1) == expected
    assert [hf_mcan.ask(folder, picture, question, top_k=1) for question in QUESTIONS] == expected
    assert hf_mcan.explain(folder, picture, QUESTIONS[0]).answers[0]["answer"] == "red"
    with pytest.raises(ValueError, match="input_ids"):
        vqa.model(**dict(vqa.processor(picture, "what")) | {"input_ids": None})

    hf_mcan.train(shapes / "test.csv", tmp_path / "again", from_model=folder, epochs=0)
    assert hf.pipeline("vqa", model=str(tmp_path / "again"))(picture, QUESTIONS, top_k=1) == expected


def test_any_encoder_starts_as_the_pretrained_model_does_on_mean_regions(tiny_presets, pretrained, shapes, tmp_path):
    hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1])).save_pretrained(tmp_path)
    parts = hf_mcan.prepare(shapes / "test.csv", preset="balanced", encoder=tmp_path, image_size=32, device="cpu")
    batch = parts["data_collator"]([parts["train_dataset"][row] for row in range(4)])
    del batch["labels"]
    logits = parts["model"].eval()(**batch).logits

    start = hf.AutoModelForVisualQuestionAnswering.from_pretrained(pretrained, dtype=torch.float32)
    means = start.model.standardizer.mean.expand(*batch["visual_feats"].shape[:2], -1)
    assert batch["visual_feats"].shape[2] != means.shape[2]
    assert_close(logits[:, : start.config.num_labels], start(**dict(batch) | {"visual_feats": means}).logits)


def test_new_rows_come_from_the_question_encoder_beside_a_text_tower(tiny_presets, default_parts, picture):
    rows = [{"image": picture, "question": "What?", "answer": answer} for answer in ("red", "pink")]
    own, other = (
        hf_mcan.prepare(rows, preset="balanced", encoder=name)["model"] for name in (None, default_parts["encoder"])
    )
    assert other.config.answers[-1] == "pink" and other.config.bilinear_tokens
    assert_close(other.classifier.weight, own.classifier.weight)


def test_the_size_is_the_image_encoders_and_a_shared_tower_follows_it(tiny_presets, blip, shapes):
    def sizes(**options):
        plan = set_up(shapes / "test.csv", None, {"preset": "best"} | options).plan
        return plan.encoder.image_size, plan.question_encoder.image_size

    for network in ({}, {"model": "ban"}):
        assert sizes(**network) == (32, 384)
        assert sizes(image_size=64, **network) == (64, 384)
        assert sizes(encoder=blip, **network) == (384, 384)
        assert sizes(encoder=blip, image_size=64, **network) == (64, 64)


def test_a_start_whose_words_see_no_picture_is_not_kept(tiny_preset, shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(hf_mcan.planning.recipes.PRESETS, "tiny", tiny_preset)
    assert (
        set_up(shapes / "test.csv", None, {"preset": "tiny", "encoder": make_encoder("vit", tmp_path)}).parent is None
    )


def test_an_adapter_does_not_take_the_start_for_its_base(tiny_presets, shapes, picture, tmp_path):
    parts = hf_mcan.prepare(shapes / "test.csv", preset="best")
    peft.get_peft_model(parts["model"], peft.LoraConfig(target_modules=["text_proj"])).save_pretrained(tmp_path)
    parts["processing_class"].save_pretrained(tmp_path)
    with pytest.raises(hf_mcan.InputError, match="names no base model"):
        hf_mcan.ask(tmp_path, picture, QUESTIONS[0])
