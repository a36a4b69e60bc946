"""These need a CUDA device, and neither `datasets` nor the Hub."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ANSWERS, VARIANTS, WIDTH, make_encoder, random_batch, tiny_model, tiny_processor
from torch.testing import assert_close

from hf_mcan import Regions
from hf_mcan.answering.answerer import Answerer
from hf_mcan.evaluation.summary import Outcome
from hf_mcan.features.joining import Questions
from hf_mcan.training.recipes import choose_recipe
from hf_mcan.training.trainer import fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_gpu(batch):
    return {name: value.cuda() for name, value in batch.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_the_cpus_and_bf16_trains(name):
    model, batch = tiny_model(name), random_batch((5, 0, 7), (4, 12, 0))
    expected = model(**batch).logits
    assert_close(model.cuda()(**on_gpu(batch)).logits.cpu(), expected, atol=5e-3, rtol=5e-3)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model.train()(**on_gpu(batch), labels=torch.rand(3, ANSWERS).cuda()).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_depth_adds_no_host_synchronisation():
    counts = []
    for depth in (1, 1, 4):
        model, batch = tiny_model("mcan", num_hidden_layers=depth).cuda(), on_gpu(random_batch())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            model(**batch).logits.sum().backward()
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(caught))
    assert counts[1] == counts[2]


def test_images_are_encoded_on_the_device(tmp_path):
    encoder, picture = make_encoder("siglip", tmp_path), np.full((9, 9, 3), 90, np.uint8)
    processor = tiny_processor(encoder).to("cuda")
    expected = tiny_processor(encoder)(images=picture, text="w1").visual_feats
    assert_close(processor(images=picture, text="w1").visual_feats, expected, atol=1e-2, rtol=1e-2)
    assert next(processor.encoder.network.parameters()).is_cuda


@pytest.mark.parametrize("compile", [False, True])
def test_training_learns_on_the_device(compile, tmp_path):
    regions = {str(n): Regions(np.random.default_rng(n).normal(n % 2 * 2, 1, (2 + n % 5, WIDTH))) for n in range(256)}
    columns = {
        "question": ["w1 w2"] * 256,
        "image_id": list(regions),
        "answers": [[f"LABEL_{n % 2}"] for n in range(256)],
    }
    answerer, questions = Answerer(tiny_model("mcan"), tiny_processor()), Questions(columns, regions)
    fit(
        answerer,
        replace(choose_recipe(None, None, ["w1"]), epochs=20, compile=compile),
        questions,
        None,
        tmp_path,
        seed=0,
    )
    assert answerer.model.device.type == "cuda" and Outcome.of(answerer, questions).scores.mean() > 0.9
