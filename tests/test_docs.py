"""Runs the code blocks of the README and the manual, in a folder that holds the files they name.

A block fenced as `console` needs a download, a GPU or a server, so only its flags are checked.
"""

import re
import shlex
import shutil
from unittest import mock

import pytest
import typer.main
from helpers import ROOT
from PIL import Image

import hf_mcan
from hf_mcan.planning import recipes
from hf_mcan.processing.backbones import BACKBONES
from hf_mcan.processing.question_encoder import QUESTION_NETWORKS
from hf_mcan.questions.readers.layouts import LAYOUTS
from hf_mcan_cli.app import app

PAGES = [ROOT / "README.md", ROOT / "MODEL_CARD.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


RUNNABLE = [page for page in PAGES if {"python", "sh"} & dict(blocks(page)).keys()]


def commands(block):
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["hf-mcan"]]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def readers_folder(shapes, trained, tiny_presets, encoder, text_encoder, blip, picture, tmp_path, monkeypatch):
    shutil.copytree(shapes, tmp_path, dirs_exist_ok=True)
    for name in ("more.csv", "validation.csv"):
        shutil.copy(shapes / "test.csv", tmp_path / name)
    Image.open(picture).save(tmp_path / "picture.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hf_mcan.planning.encoders, "DEFAULT_ENCODER", encoder)
    monkeypatch.setattr(hf_mcan.features.extracting, "DEFAULT_ENCODER", encoder)
    monkeypatch.setattr(recipes, "ENGLISH_ENCODER", text_encoder)
    monkeypatch.setattr(hf_mcan.labelling.labeller, "BLIP_VQA", str(blip))
    for name in ("MOST_TUNING_EPOCHS", "FEWEST_TUNING_STEPS"):
        monkeypatch.setattr(recipes, name, 1)
    monkeypatch.setattr(recipes, "MOST_EPOCHS", 1)
    monkeypatch.setattr(hf_mcan.training.holdout, "MIN_QUESTIONS", 1)
    with (
        mock.patch.dict(hf_mcan.FAMILIES),
        mock.patch.dict(BACKBONES),
        mock.patch.dict(LAYOUTS),
        mock.patch.dict(QUESTION_NETWORKS),
    ):
        yield lambda: shutil.copytree(trained, tmp_path / "my-model")


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_blocks_run(page, readers_folder):
    if "--output my-model" not in page.read_text():
        readers_folder()
    names = {"__name__": __name__}
    for kind, block in blocks(page):
        if kind == "python":
            exec(block, names)
        for words in commands(block) if kind == "sh" else []:
            assert not app(words, standalone_mode=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    known = typer.main.get_command(app).commands
    for name, *words in (words for _, block in blocks(page) for words in commands(block)):
        assert {word for word in words if word.startswith("--")} <= {
            flag for one in known[name].params for flag in one.opts
        }
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readmes_trainer_script_prints_a_score_that_did_not_choose_its_own_blend():
    [script] = (block for _, block in blocks(ROOT / "README.md") if "Trainer" in block)
    assert 'print(parts.mix()["accuracy"])' in script and "evaluate" not in script
