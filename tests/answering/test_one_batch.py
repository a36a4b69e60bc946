"""Every way of asking a model gives it the same batch, with a cache and without."""

import base64
import json
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import free_port
from torch.testing import assert_close

import hf_mcan
from hf_mcan.processing.encoder import FrozenEncoder

QUESTIONS = ["What colour is it?", "Is it red?"]


@pytest.fixture
def batches(monkeypatch):
    """What each call of a model was given, with a row for each question."""
    seen = []
    forward = hf_mcan.VQAForAnswering.forward

    def recording(model, **inputs):
        tensors = {
            name: value for name, value in inputs.items() if isinstance(value, torch.Tensor) and name != "labels"
        }
        index = tensors.pop("image_index", slice(None))
        rows = {
            name: value[index] if "visual" in name or "region" in name else value for name, value in tensors.items()
        }
        seen.append({name: value.float() for name, value in rows.items()})
        return forward(model, **inputs)

    monkeypatch.setattr(hf_mcan.VQAForAnswering, "forward", recording)
    return seen


def through_the_server(vqa, rows):
    server = hf_mcan.serve(vqa.model.name_or_path, port=free_port(), block=False)
    for row in rows:
        inputs = {"image": base64.b64encode(Path(row["image"]).read_bytes()).decode(), "question": row["question"]}
        urllib.request.urlopen(f"{server.local_url}vqa", json.dumps({"inputs": inputs}).encode()).close()
    server.close()


def through_the_collator(vqa, examples):
    vqa.model(**hf_mcan.VQACollator(vqa.processor, vqa.model.config)(list(examples)))


WAYS = {
    "pipeline": lambda vqa, rows: vqa(rows),
    "ask": lambda vqa, rows: [hf_mcan.ask(vqa, row["image"], row["question"]) for row in rows],
    "server": through_the_server,
    "collator": through_the_collator,
    "map": lambda vqa, rows: through_the_collator(vqa, hf_mcan.load_examples(rows).map(vqa.processor)),
    "predict": hf_mcan.predict,
    "evaluate": hf_mcan.evaluate,
}


@pytest.mark.parametrize("name", ["fine_tuned", "trained"])
@pytest.mark.parametrize("way", WAYS)
def test_the_batch_is_the_processors(name, way, request, picture, batches, tmp_path, monkeypatch):
    vqa = hf.pipeline("vqa", model=str(request.getfixturevalue(name)))
    rows = [{"image": picture, "question": QUESTIONS[0], "answer": "red"}]
    expected = {name: value.float() for name, value in vqa.processor(picture, QUESTIONS[0]).items()}
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    for _ in ("with an empty cache", "with a full one"):
        batches.clear()
        WAYS[way](vqa, rows)
        assert_close(batches[0], expected, atol=1e-3, rtol=1e-3, check_device=False)  # the cache holds fp16
        hf_mcan.evaluate(vqa, rows)


def test_examples_are_read_from_the_cache_and_new_questions_from_their_pictures(fine_tuned, picture, monkeypatch):
    vqa = hf.pipeline("vqa", model=str(fine_tuned))
    hf_mcan.evaluate(vqa, [{"image": picture, "question": QUESTIONS[0], "answer": "red"}])
    asked = [QUESTIONS[0], "is it pink is it"]
    expected = vqa.processor(picture, asked)
    assert_close(dict(vqa.processor({"image": [picture] * 2, "question": asked})), dict(expected), atol=0.05, rtol=0.05)
    monkeypatch.delattr(FrozenEncoder, "resize")
    assert "text_feats" in vqa.processor({"image": picture, "question": QUESTIONS[0]})
