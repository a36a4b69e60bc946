"""A checkpoint carries the code that it runs, and runs without the package."""

import json
import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import transformers as hf
from helpers import run_python, without

FIXTURES = Path(__file__).parents[1] / "fixtures"
WITH_PARTS = [
    "format-1/trained/tuned-blocks",
    "format-1/trained/default",
    "format-5/fast",
    "format-5/balanced",
    "format-6/best",
]
ASK = """
import json, transformers
picture, deep, *folders = sys.argv[1:]
for folder in folders:
    vqa = transformers.pipeline("vqa", model=folder, trust_remote_code=True)
    vqa.save_pretrained(folder + "-again")
    vqa = transformers.pipeline("vqa", model=folder + "-again", trust_remote_code=True)
    print(json.dumps(vqa(picture, "Is it red?", candidate_labels=["yes", "no", "pink red"])))
try:
    vqa(deep, "Is it red?")
except ValueError as error:
    print(error)
"""


def test_a_default_model_carries_few_files(fine_tuned):
    code = {file.name: file.read_text() for file in fine_tuned.glob("*.py")}
    assert len(code) <= 20
    assert not any(name in text for text in code.values() for name in ("pydicom", "Detr", "class Probe"))


def test_each_kind_of_model_answers_and_is_saved_again_without_the_package(fine_tuned, picture, tmp_path):
    expected = []
    for number, source in enumerate([fine_tuned, *(FIXTURES / name for name in WITH_PARTS)]):
        vqa = hf.pipeline("vqa", model=str(source))
        vqa.save_pretrained(tmp_path / f"model{number}")
        expected.append(vqa(picture, "Is it red?", candidate_labels=["yes", "no", "pink red"]))
    deep = tmp_path / "deep.png"
    deep.write_bytes(imagecodecs.png_encode(np.full((8, 8, 3), 1000, np.uint16)))

    folders = sorted(tmp_path.glob("model*"))
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = run_python("-c", without("hf_mcan") + ASK, picture, deep, *folders, env=environment, cwd=tmp_path)
    *answers, refusal = done.stdout.splitlines()
    for line, own in zip(answers, expected, strict=True):
        assert json.loads(line) == [pytest.approx(one, abs=1e-4) for one in own]
    assert "16-bit PNG" in refusal and "install hf_mcan" in refusal
