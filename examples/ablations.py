"""The MCAN paper's ablations: python examples/ablations.py DATA... --eval DATA --output DIR [flags of compare]

--study picks from layers, cascades, depth and questions; by default, all. The questions study trains on word vectors,
and its GloVe rows need --vectors FILE.
"""

import argparse
import subprocess
import sys
from pathlib import Path

STUDIES = {
    "layers": [f"num_hidden_layers=1,layer={layer}" for layer in ("id-ga", "sa-ga", "sa-sga")],
    "cascades": [f"num_hidden_layers=2,cascade={cascade}" for cascade in ("stacking", "encoder-decoder")],
    "depth": [f"num_hidden_layers={depth}" for depth in (2, 4, 6, 8)],
    "questions": [f"text_encoder=none,question_encoder={kind}" for kind in ("positions", "lstm")],
}
WITH_GLOVE = [
    "question_encoder=positions,freeze_words=true",
    "question_encoder=lstm,freeze_words=true",
    "question_encoder=lstm,freeze_words=false",
]

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--study", action="append", choices=STUDIES)
parser.add_argument("--vectors")
arguments, flags = parser.parse_known_args()


def compare(variants, output, *extra):
    models = [f"--model=mcan:{settings}" for settings in variants]
    command = [sys.executable, "-m", "hf_mcan", "compare", *flags, *models, "--output", output, *extra]
    if status := subprocess.call(command):
        sys.exit(status)


studies = arguments.study or STUDIES
compare([variant for study in studies for variant in STUDIES[study]], arguments.output)
if arguments.vectors and "questions" in studies:
    compare(WITH_GLOVE, arguments.output / "glove", "--glove", arguments.vectors)
