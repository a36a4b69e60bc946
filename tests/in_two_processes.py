"""Trains and extracts under a launcher, and writes down what this process did."""

import json
import os
import sys
from pathlib import Path

import torch

import hf_mcan
from hf_mcan.processing.networks import PixelsToRegions

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
os.environ |= {"HF_MCAN_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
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
(folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(done | {"extracted": sum(encoded)}))
