"""The ablations of MCAN's and HieCoAtt's papers: python examples/ablations.py --output DIR [DATA... --eval DATA ...]

Other flags go to `hf-mcan compare`. With no --eval, the data is the generated scenes of scenes.py. --study picks from
layers, cascades, depth, hiecoatt and questions; by default, all that the data allows. The questions study trains on
word vectors, and its GloVe rows need --vectors FILE.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from scenes import generate

HIECOATT = "hiecoatt-alternating"
PARTS = ["question_attention", "image_attention", "phrase_convolution"]
PARTS += [f"{level}_level_attention" for level in ("word", "phrase", "question")]
STUDIES = {
    "layers": ["mcan:num_hidden_layers=2", *(f"mcan:num_hidden_layers=2,layer={one}" for one in ("sa-ga", "id-ga"))],
    "cascades": ["mcan:num_hidden_layers=2", "mcan:num_hidden_layers=2,cascade=stacking"],
    "depth": [f"mcan:num_hidden_layers={depth}" for depth in (2, 4, 6)],
    "questions": [f"mcan:text_encoder=none,question_encoder={kind}" for kind in ("positions", "lstm")],
    "hiecoatt": [HIECOATT, *(f"{HIECOATT}:{part}=false" for part in PARTS)],
}
WITH_GLOVE = [
    "mcan:question_encoder=positions,freeze_words=true",
    "mcan:question_encoder=lstm,freeze_words=true",
    "mcan:question_encoder=lstm,freeze_words=false",
]
# The scenes are plentiful and have few words, so a narrow model with no noise or dropout will do.
SCENE_FLAGS = "--text-encoder none --epochs 32 --seeds 3"
SCENE_SETTINGS = "hidden_size=48 word_dim=48 feature_noise=0 dropout=0 batch_size=256 learning_rate=5e-3"
OWN_FLAGS = {"mcan": ["--set=num_attention_heads=2"]}

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--study", action="append", choices=STUDIES)
parser.add_argument("--vectors")
arguments, flags = parser.parse_known_args()
output, studies = arguments.output, arguments.study or list(STUDIES)

if on_scenes := not any(flag.startswith("--eval") for flag in flags):
    generate(scenes := output / "scenes")
    data = [scenes / "train.jsonl", "--eval", scenes / "test.jsonl", "--features", scenes / "features"]
    flags = [*data, *SCENE_FLAGS.split(), *(f"--set={one}" for one in SCENE_SETTINGS.split()), *flags]
    studies = arguments.study or [study for study in STUDIES if study != "questions"]


def compare(models, folder, *defaults):
    command = [sys.executable, "-m", "hf_mcan", "compare", *defaults, *flags, "--output", output / folder]
    if models and (status := subprocess.call(command + [f"--model={model}" for model in models])):
        sys.exit(status)


for paper in ("mcan", "hiecoatt"):
    models = [model for study in studies for model in STUDIES[study] if model.startswith(paper)]
    compare(models, paper, *OWN_FLAGS.get(paper, []) * on_scenes)
if arguments.vectors and "questions" in studies:
    compare(WITH_GLOVE, "glove", "--glove", arguments.vectors)
