"""Runs the library on the simulated device, and writes what happened as JSON."""

import gc
import json
import sys
from pathlib import Path

import pytest
import simulated_device  # before `transformers`
import torch

# isort: split
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from helpers import QUICK, feature_task, random_batch, tiny_model
from lifecycle import Interrupted, after_steps
from transformers import AutoModelForVisualQuestionAnswering, Trainer

import hf_mcan


def family(name):
    """Train, resume, evaluate and ask. Returns the best answer's score on the device, and on the CPU."""
    sizes = hf_mcan.FAMILIES[name].config_at(16) | {"word_dim": 8, "checkpoint_steps": 1}
    options = task | QUICK | {"model": name, "batch_size": 16, "settings": QUICK["settings"] | sizes}
    with after_steps(2), pytest.raises(Interrupted):
        hf_mcan.train(**options, output=folder / name)
    assert hf_mcan.train(**options, output=folder / name, resume=True)["device"] == "sim"
    assert hf_mcan.evaluate(folder / name, **task)["questions"] == 48
    asked = {"model": folder / name, "image": "0", "question": "which one", "features": task["features"]}
    return [hf_mcan.ask(**asked, device=device)[0]["score"] for device in ("auto", "cpu")]


def default_model(data, picture, **parts):
    """Through a user's `Trainer`, and then fine-tuned by the command."""
    parts["settings"] = parts.get("settings", {}) | {"half_encoders": False}  # the two devices would round differently
    parts = hf_mcan.prepare(data, epochs=1, **parts)
    (trainer := Trainer(**parts.with_recipe(folder / "default", disable_tqdm=True))).train()
    parts.mix()
    trainer.save_model()
    hf_mcan.train(data, folder / "tuned", from_model=folder / "default", epochs=1)
    return [hf_mcan.ask(folder / "tuned", picture, "Is it red?", device=one)[0]["score"] for one in ("auto", "cpu")]


def waits(depth):
    model = tiny_model("mcan", num_hidden_layers=depth).to("sim").train()
    batch = {name: value.to("sim") for name, value in random_batch().items()}
    simulated_device.counts.clear()
    model(**batch).logits.sum().backward()
    return simulated_device.counts["waits"]


def split_over_two_devices():
    (model := tiny_model("mcan-pretrained", mix="softmax")).save_pretrained(folder / "split")
    places = {"model": "sim:0", "classifier": "sim:0", "answer_text": "cpu", "mix": "cpu"}
    split = AutoModelForVisualQuestionAnswering.from_pretrained(folder / "split")
    for name, device in places.items():
        add_hook_to_module(getattr(split, name), AlignDevicesHook(device, place_submodules=True))
    return [one(**random_batch(), labels=torch.tensor([0, 1, 2])).loss.item() for one in (split, model)]


gc.freeze()
folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
task = feature_task(folder)
with pytest.raises(RuntimeError, match="same device"):
    torch.ones(2, device="sim") + torch.ones(2)
found = {name: family(name) for name in hf_mcan.FAMILIES}
found |= {"default": default_model(**options), "split": split_over_two_devices(), "waits": [waits(1), waits(4)]}
(folder / "found.json").write_text(json.dumps(found))
