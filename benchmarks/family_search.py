"""One small search for every family's small-data settings: python benchmarks/family_search.py DATA WORK [FAMILY ...]

Each run is scored on a fifth of the questions of VQA-RAD's training file. Three output scales are tried, and then
twice the learning rate at the best of them. Finished runs in WORK are kept.
"""

import sys
from pathlib import Path

from measuring import publish, scored

import hf_mcan

SCALES, RATE, EPOCHS = (1, 4, 16), 2e-3, 16
MARGIN = 1.5  # the points by which a setting must beat the plainer one


def search(parts, work, family):
    def accuracy(scale, rate):
        settings = {"holdout": 0, "output_scale": scale, "learning_rate": rate * RATE}
        options = {"model": family, "preset": "fast", "epochs": EPOCHS, "settings": settings}
        return scored(work / f"{family}-{scale}-{rate}", parts["train"], parts["test"], **options)["accuracy"]

    scores = {scale: accuracy(scale, 1) for scale in SCALES}
    scale = max(scores, key=scores.get) if max(scores.values()) > scores[1] + MARGIN else 1
    doubled = accuracy(scale, 2)
    rate = 2 if doubled > scores[scale] + MARGIN else 1
    return [family, *(f"{one:.1f}" for one in (*scores.values(), doubled)), f"scale {scale}, rate {rate}x"]


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    examples = hf_mcan.load_examples(data / "vqa-rad/trainset.json", images=data / "vqa-rad/images")
    parts = examples.train_test_split(0.2, seed=0)
    rows = [search(parts, work, family) for family in sys.argv[3:] or hf_mcan.FAMILIES]
    header = ["Family", *(f"Scale {scale}" for scale in SCALES), "Then twice the rate", "Chosen"]
    publish("family-search", header, rows, page="results.md")
