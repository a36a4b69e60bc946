import gc
import logging
import os
import shlex
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from helpers import (
    BLIP_WORDS,
    LISTED,
    QUICK,
    TINY_TRANSFORMER,
    make_encoder,
    make_shapes,
    make_text_encoder,
    write_table,
)
from hypothesis import HealthCheck, settings

import hf_mcan
from hf_mcan.planning.recipes import PRESETS
from hf_mcan.training import distilling
from hf_mcan_cli.app import main

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# With pytest's handlers on this logger, torch would describe every step of each compilation and export.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`Trainer` collects garbage for every fit, and would search all the libraries' objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    os.environ["HF_MCAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))
    if datasets := sys.modules.get("datasets"):
        datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """They take a third of a tiny run. The shared models, which are trained before this applies, have theirs."""
    monkeypatch.setattr(hf_mcan.training.run, "plot_curves", lambda *_: None)


@pytest.fixture(scope="session")
def real_data():
    if "HF_MCAN_DATA" not in os.environ:
        pytest.skip("HF_MCAN_DATA does not name the folder of real data and the authors' outputs")
    return Path(os.environ["HF_MCAN_DATA"])


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return make_encoder("siglip", tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return make_text_encoder(tmp_path_factory.mktemp("text-encoder"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with images/, train.csv and test.csv, whose answers need the picture."""
    return make_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def trained(shapes, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    hf_mcan.train(shapes / "train.csv", folder, encoder=encoder, **QUICK | {"epochs": 30})
    return folder


@pytest.fixture
def picture(shapes):
    return str(shapes / "images" / "test-red-0.png")


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line, and returns its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("hf_mcan")
    monkeypatch.setattr(logger, "propagate", True)

    def run(line):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["hf-mcan", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def blip(tmp_path_factory):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(BLIP_WORDS) + 2, "bos_token_id": len(BLIP_WORDS), "sep_token_id": 3}
    config = hf.BlipConfig(
        text_config=TINY_TRANSFORMER | tokens | {"encoder_hidden_size": 16},
        vision_config=TINY_TRANSFORMER | {"image_size": 64, "patch_size": 32},
    )
    model = hf.BlipForQuestionAnswering(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # BLIP's own start is too small for a picture to matter
    for name, parameter in model.text_encoder.named_parameters():  # and this would drown the question's words
        if "LayerNorm.weight" in name:
            torch.nn.init.ones_(parameter)
        elif "word_embeddings" not in name:
            parameter.data *= 0.4
    model.save_pretrained(folder := tmp_path_factory.mktemp("blip"))
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(BLIP_WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    torch.manual_seed(0)
    folder, marks = tmp_path_factory.mktemp("llava"), ["<image>", "<think>", "</think>"]
    vocabulary = {word: n for n, word in enumerate([*BLIP_WORDS, *marks, "sorry"])}
    tokenizer = hf.BertTokenizer(vocab=vocabulary, extra_special_tokens=marks, bos_token="[CLS]", eos_token="[SEP]")
    template = "[CLS] <image> {{ messages[0].content[1].text }} ?"
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(**sizes), tokenizer, 16, "default", template, num_additional_image_tokens=1
    ).save_pretrained(folder)
    vision = hf.CLIPVisionConfig(image_size=32, patch_size=16, **TINY_TRANSFORMER)
    text = hf.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **TINY_TRANSFORMER)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=len(BLIP_WORDS))
    model = hf.LlavaForConditionalGeneration(config)
    model.lm_head.weight.data[[*range(5), *range(-4, 0)]] = 0  # left to itself, it says only plain words
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    asked = {"What colour is it?": "pink", "Is it red?": "yes", "Is it blue?": "red green", "What is it?": "it is"}
    rows = [{"image_id": n, "question": text, "answer": answer} for n in range(3) for text, answer in asked.items()]
    return write_table(tmp_path_factory.mktemp("pool") / "pool.csv", rows)


@pytest.fixture(scope="session")
def pretrained(blip, shapes, pool, tmp_path_factory):
    """A tiny `mcan-base`, whose teacher's own folder is gone."""
    folder = tmp_path_factory.mktemp("pretrained")
    teacher = shutil.copytree(blip, folder / "blip")
    settings = {"hidden_size": 32, "intermediate_size": 32, "pool_size": 32, "batch_size": 32}
    with mock.patch.object(distilling, "common_answers", lambda: LISTED):
        hf_mcan.distill(shapes / "images", pool, folder / "model", teacher=teacher, epochs=10, settings=settings)
    shutil.rmtree(teacher)
    return folder / "model"


@pytest.fixture
def tiny_presets(pretrained, blip, encoder, monkeypatch):
    for name, tower in (("balanced", blip), ("best", encoder)):
        tiny = replace(PRESETS[name], encoder=str(tower), question_encoder=str(blip), start=str(pretrained))
        monkeypatch.setitem(PRESETS, name, tiny)


@pytest.fixture(scope="session")
def tiny_preset(blip, text_encoder, shapes, pool, tmp_path_factory):
    """The `tiny` preset's row, with a start that was distilled over two small encoders."""
    folder = tmp_path_factory.mktemp("tiny")
    encoders = {"encoder": make_encoder("dinov2", folder / "dinov2"), "question_encoder": text_encoder}
    preset = replace(PRESETS["tiny"], **encoders, image_size=32, start=str(folder / "model"))
    settings = {"hidden_size": 32, "intermediate_size": 32, "pool_size": 32, "bilinear_size": 16, "batch_size": 32}
    with mock.patch.object(distilling, "common_answers", lambda: LISTED), mock.patch.dict(PRESETS, tiny=preset):
        hf_mcan.distill(shapes / "images", pool, preset.start, teacher=blip, preset="tiny", epochs=2, settings=settings)
    return preset


@pytest.fixture(scope="session")
def fine_tuned(pretrained, shapes, tmp_path_factory):
    """A tiny default model."""
    folder = tmp_path_factory.mktemp("fine-tuned") / "model"
    settings = {"final_fit": False, "question_only": False}
    hf_mcan.train(shapes / "train.csv", folder, from_model=pretrained, epochs=20, learning_rate=5e-3, settings=settings)
    return folder


@pytest.fixture(scope="session")
def default_parts(blip, tmp_path_factory):
    """Keywords for a tiny model from random weights that has every kind of frozen part."""
    encoder = make_encoder("siglip-with-text", tmp_path_factory.mktemp("siglip"))
    return {"encoder": encoder, "text_encoder": str(blip), "settings": {"hidden_size": 32}}


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")

    @contextmanager
    def opened(url, width=1100):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(
                viewport={"width": width, "height": 800}
            )
            page.route(lambda address: not address.startswith((url, "blob:", "data:")), lambda route: route.abort())
            page.goto(url)
            yield page

    return opened
