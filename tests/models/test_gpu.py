"""What `make gpu-check` runs: on a CUDA device, or else on the CPU. It needs no network."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ANSWERS, ROOT, VARIANTS, WIDTH, make_encoder, random_batch, tiny_model, tiny_processor
from torch._dynamo.utils import counters
from torch.testing import assert_close
from transformers import Trainer, pipeline

import hf_mcan
from hf_mcan import Regions
from hf_mcan.answering.predictor import Predictor
from hf_mcan.evaluation.summary import Outcome
from hf_mcan.features import resident
from hf_mcan.features.joining import Questions
from hf_mcan.models.layers import static_shapes
from hf_mcan.planning.recipes import choose_recipe
from hf_mcan.training import trainer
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


def generated(count=256, most_regions=6):
    """The regions' mean tells the answer."""
    random = np.random.default_rng(0)
    regions = {}
    for n in range(count):
        corners = random.random((random.integers(1, most_regions + 1), 2)) / 2
        features = random.normal(n % 2 * 2, 1, (len(corners), WIDTH))
        regions[str(n)] = Regions(features, np.hstack([corners, corners + 0.5]))
    columns = {
        "question": [" ".join(["w1"] * (1 + n % 7)) for n in range(count)],
        "image_id": list(regions),
        "answers": [[f"LABEL_{n % 2}"] for n in range(count)],
    }
    return Questions(columns, regions)


def fitted(model, questions, folder, **settings):
    predictor = Predictor(model.to(DEVICE), tiny_processor())
    train_with_recipe(predictor, replace(choose_recipe(None, None, ["w1"]), **settings), questions, None, folder, 0)
    return predictor


def test_training_learns_on_the_device(tmp_path):
    predictor = fitted(tiny_model("mcan"), questions := generated(), tmp_path, epochs=6, batch_size=32)
    assert predictor.model.device.type == DEVICE and Outcome.of(predictor, questions).scores.mean() > 0.9


class StandInGraph:
    """Where there is no GPU: a step in the shapes and the layout that a graph would have."""

    def __init__(self, step, _):
        self.step = static_shapes()(step)

    def __call__(self, batch):
        return self.step(batch)


@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - {"ban-counter"}))  # its gradient makes the host wait
def test_replayed_steps_on_resident_features_learn_what_plain_steps_do(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if DEVICE == "cpu":
        monkeypatch.setattr(trainer, "GraphedStep", StandInGraph)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    rates = {key: 0.0 for key in tiny_model(name).config.to_dict() if key.endswith(("dropout", "noise"))}
    start, questions = tiny_model(name, **rates, text_encoder_config=None), generated(48, most_regions=20)
    settings = {"epochs": 2, "batch_size": 8, "accumulation_steps": 2, "epsilon": 1e-3}
    weights = []
    for is_quick in (False, True):
        monkeypatch.setattr(trainer, "replays_steps", lambda _, is_quick=is_quick: is_quick)
        monkeypatch.setattr(resident, "free_memory", lambda _, is_quick=is_quick: is_quick * 2**30)
        model = copy.deepcopy(start)
        monkeypatch.setattr(model, "train", lambda mode=True, model=model: without_dropout(model, mode))
        fitted(model, questions, tmp_path / str(is_quick), **settings)
        weights.append(model.cpu().state_dict())
    assert_close(*weights, atol=2e-4, rtol=1e-3)
    assert not torch.allclose(weights[1]["classifier.bias"], start.classifier.bias, atol=1e-3)
    assert DEVICE == "cpu" or (len(replays) >= 20 and len(set(replays)) == 2)  # of 24 steps, in two shapes


def without_dropout(model, mode):
    torch.nn.Module.train(model, mode)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    return model


def test_a_step_that_waits_for_the_device_still_learns(tmp_path):
    losses = []
    model = tiny_model("mcan")
    model.register_forward_hook(lambda _, __, output: losses.append(output.loss.item()))
    fitted(model, generated(), tmp_path, epochs=6, batch_size=32)
    assert len(losses) == 48 and losses[-1] < losses[0] / 2


def test_a_compiled_step_is_one_graph_of_few_shapes(tmp_path):
    """With real generated kernels, on the default model's kind of network."""
    torch.compiler.reset()
    counters.clear()
    model = tiny_model("mcan", question_encoder="linear", word_shortcut=True, bilinear_size=8)
    predictor = fitted(model, questions := generated(), tmp_path, epochs=6, batch_size=32, compile=True)
    assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 1
    assert Outcome.of(predictor, questions).scores.mean() > 0.9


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
