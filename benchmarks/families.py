"""The families on equal terms: python benchmarks/families.py DATA WORK

DATA holds coco-vqa/ and vqa-rad/. Nothing is held out, which gives the weights of a final fit in half the time.
`mention_attention` is off, so that each family has only its own attention.
"""

import statistics
import sys
from pathlib import Path

from measuring import publish, scored

import hf_mcan

FAMILIES, SEEDS = ["mcan", "hiecoatt-parallel", "hiecoatt-alternating", "dcn"], 3
DATA_SETS = {
    "COCO subset": ("coco-vqa/train.jsonl", "coco-vqa/validation.jsonl", None),
    "VQA-RAD, published split": ("vqa-rad/trainset.json", "vqa-rad/testset.json", "vqa-rad/images"),
}


def cell(data, work, family, training, test, images):
    parts = [hf_mcan.load_examples(data / name, images=images and data / images) for name in (training, test)]
    options = {"preset": "fast", "model": family, "settings": {"holdout": 0, "mention_attention": False}}
    folders = [work / f"{Path(training).parent}-{family}-{seed}" for seed in range(SEEDS)]
    each = [scored(folder, *parts, seed=seed, **options)["accuracy"] for seed, folder in enumerate(folders)]
    return f"{statistics.mean(each):.1f} ({', '.join(f'{one:.1f}' for one in each)})"


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    rows = [[family, *(cell(data, work, family, *files) for files in DATA_SETS.values())] for family in FAMILIES]
    publish("families", ["Model", *DATA_SETS], rows, page="results.md")
