"""What `make gpu-check` runs: on a CUDA device, or else on the CPU. It needs no network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ANSWERS, ROOT, VARIANTS, WIDTH, make_encoder, random_batch, tiny_model, tiny_processor
from torch.testing import assert_close
from transformers import Trainer, pipeline

import hf_mcan
from hf_mcan import Regions
from hf_mcan.answering.predictor import Predictor
from hf_mcan.evaluation.summary import Outcome
from hf_mcan.features.joining import Questions
from hf_mcan.planning.recipes import choose_recipe
from hf_mcan.training.trainer import train_with_recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULT = ROOT / "tests" / "fixtures" / "format-6" / "default"
OLD = ROOT / "tests" / "fixtures" / "format-1" / "trained"


def on_gpu(batch):
    return {name: value.to(DEVICE) for name, value in batch.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_the_cpus_and_bf16_trains(name):
    model, batch = tiny_model(name), random_batch((5, 0, 7), (4, 12, 0))
    expected = model(**batch).logits
    assert_close(model.to(DEVICE)(**on_gpu(batch)).logits.cpu(), expected, atol=5e-3, rtol=5e-3)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model.train()(**on_gpu(batch), labels=torch.rand(3, ANSWERS).to(DEVICE)).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_images_are_encoded_on_the_device(tmp_path):
    encoder, picture = make_encoder("siglip", tmp_path), np.full((9, 9, 3), 90, np.uint8)
    processor = tiny_processor(encoder).to(DEVICE)
    expected = tiny_processor(encoder)(images=picture, text="w1").visual_feats
    assert_close(processor(images=picture, text="w1").visual_feats, expected, atol=1e-2, rtol=1e-2)
    assert next(processor.encoder.network.parameters()).device.type == DEVICE


@pytest.mark.parametrize("compile", [False, True] if DEVICE == "cuda" else [False])
def test_training_learns_on_the_device(compile, tmp_path):
    regions = {str(n): Regions(np.random.default_rng(n).normal(n % 2 * 2, 1, (2 + n % 5, WIDTH))) for n in range(256)}
    columns = {
        "question": ["w1 w2"] * 256,
        "image_id": list(regions),
        "answers": [[f"LABEL_{n % 2}"] for n in range(256)],
    }
    predictor, questions = Predictor(tiny_model("mcan").to(DEVICE), tiny_processor()), Questions(columns, regions)
    train_with_recipe(
        predictor,
        replace(choose_recipe(None, None, ["w1"]), epochs=6, batch_size=32, compile=compile),
        questions,
        None,
        tmp_path,
        seed=0,
    )
    assert predictor.model.device.type == DEVICE and Outcome.of(predictor, questions).scores.mean() > 0.9


def test_the_default_model_answers_on_the_device_as_on_the_cpu():
    asked = str(OLD / "images" / "0.png"), ["What colour is it?", "Is it red?"]
    [expected, answers] = (pipeline("vqa", model=str(DEFAULT), device=one)(*asked, top_k=1) for one in ("cpu", DEVICE))
    assert [best for [best] in answers] == [pytest.approx(best, abs=1e-2) for [best] in expected]


def test_the_default_model_is_fine_tuned_on_the_device(tmp_path):
    pytest.importorskip("datasets")
    rows = [{"image": OLD / "images" / f"{n}.png", "question": "Is it pink?", "answer": "very"} for n in range(4)]
    parts = hf_mcan.prepare(rows, from_model=DEFAULT, device=DEVICE)
    Trainer(**parts.with_recipe(tmp_path / "own", save_strategy="no")).train()
    parts.mix()
    hf_mcan.train(rows, tmp_path / "model", from_model=DEFAULT, device=DEVICE)
    assert parts["model"].device.type == DEVICE
    for model in (tmp_path / "model", (parts["model"], parts["processing_class"])):
        assert hf_mcan.evaluate(model, rows, device=DEVICE)["accuracy"] == 100
