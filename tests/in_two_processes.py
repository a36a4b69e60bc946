"""Runs one of these jobs under a launcher, and writes down what it gave in this process."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
from lifecycle import go_through_it_all

import hf_mcan
from hf_mcan.processing.backbones import PixelsToRegions


def train_and_extract(folder, options):
    encoded, forward = [], PixelsToRegions.forward
    PixelsToRegions.forward = lambda self, pixels: encoded.append(len(pixels)) or forward(self, pixels)
    record = hf_mcan.train(**options, output=folder / "two")
    done = {
        "world_size": torch.distributed.get_world_size(),
        "encoded": sum(encoded),
        "scored": record["scores"]["questions"],
    }
    encoded.clear()
    store = hf_mcan.extract(Path(options["data"]).parent / "images", folder / "store", encoder=options["encoder"])
    assert len(store) == 48
    return done | {"extracted": sum(encoded)}


def draws_and_patience(folder, options):
    draws = []

    def note_draw(module, _):
        if module.training and isinstance(module, hf_mcan.MCANModel):
            draws.append(torch.rand(()).item())

    with torch.nn.modules.module.register_module_forward_pre_hook(note_draw):
        hf_mcan.train(**options, output=folder / "model", text_encoder="none", epochs=1, settings={"holdout": 0})
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    return {"draws": draws, "patience": backend.options._timeout.total_seconds()}


def every_family(folder, task):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    first = draws_and_patience(folder, task)
    gc.freeze()
    types = {name: go_through_it_all(name, task, folder / name, workers=1)[1] for name in hf_mcan.FAMILIES}
    return first | {
        "world_size": torch.distributed.get_world_size(),
        "in_bf16": [name for name in types if torch.bfloat16 in types[name]],
    }


job, folder, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
os.environ |= {"HF_MCAN_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
result = globals()[job](folder, options)
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(result))
