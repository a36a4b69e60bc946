"""A saved model, its upload, its export and its page give away no question, file name or path."""

import json
import shutil
import urllib.request
from pathlib import Path

import pytest
import torch
from helpers import QUICK, ROOT, free_port, run_python, tiny_model, write_table
from mock_hub import TOKEN, running_hub
from safetensors.torch import load_file
from transformers import pipeline

import hf_mcan
from hf_mcan.saving.words import with_sorted_words
from hf_mcan.sharing import graphs
from hf_mcan.sharing.runner import Runner

OLD = ROOT / "tests" / "fixtures" / "format-1" / "trained"
NAME, WORDS = "xnamex", ["xwordxzulu", "xwordxmike", "xwordxalfa"]
NEW = ["fast", "text-encoder", "blip", "default", "tuned"]
MARKS = {name: [NAME, "xwordx"] for name in NEW} | {"old": [NAME, "train.csv", "what what ?", "Is it red?"]}
PUBLISH = """
import sys
from hf_mcan_cli.app import main
for name, folder in zip(sys.argv[1::2], sys.argv[2::2]):
    sys.argv = ["hf-mcan", "publish", folder, f"team/{name}"]
    try:
        main()
    except SystemExit as exit:
        assert not exit.code
"""


def as_others_save_it(model, folder):
    """With pickled weights, and settings that remember where it was."""
    shutil.copytree(model, folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for file in folder.glob("*config.json"):
        settings, path = json.loads(file.read_text()), {"_name_or_path": str(folder)}
        file.write_text(
            json.dumps(settings | path | {key: settings[key] | path for key in {"text_config"} & {*settings}})
        )
    return str(folder)


@pytest.fixture(scope="module")
def models(shapes, encoder, text_encoder, blip, pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp(NAME)
    rows = [
        {
            "image": shutil.copy(file, folder / f"{NAME}-{file.name}"),
            "question": " ".join(WORDS),
            "answer": file.name.split("-")[1],
            "labelled_by": f"model:{NAME}/teacher" if n % 3 else "person",
        }
        for n, file in enumerate(sorted(shapes.glob("images/test-*")))
    ]
    table, models = write_table(folder / f"{NAME}.csv", rows), {name: folder / f"{NAME}-{name}" for name in MARKS}
    encoder, text_encoder, blip = (
        as_others_save_it(one, folder / f"{NAME}-{n}") for n, one in enumerate([encoder, text_encoder, blip])
    )
    for name, words in {"fast": "none", "text-encoder": text_encoder, "blip": blip}.items():
        hf_mcan.train(table, models[name], encoder=encoder, **QUICK | {"text_encoder": words})
    hf_mcan.train(table, models["default"], from_model=shutil.copytree(pretrained, folder / f"{NAME}-start"), epochs=1)
    hf_mcan.train(table, models["tuned"], eval=table, from_model=models["fast"], epochs=1)
    shutil.copytree(OLD / "fast", models["old"])
    return models


@pytest.fixture(scope="module")
def uploads(models, tmp_path_factory):
    with running_hub(tmp_path_factory.mktemp("hub")) as (hub, environment):
        names = [one for pair in models.items() for one in pair]
        printed = run_python("-c", PUBLISH, *names, env=environment | {"HF_TOKEN": TOKEN}).stderr
    return {name: hub.repositories[f"team/{name}"] for name in models}, printed


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def check_nothing_leaks(files, name):
    """But for the words of a learnt list, whose order must say nothing."""
    files = dict(files)
    tokenizer = json.loads(files.get("tokenizer.json", '{"model": {"type": null}}'))
    if tokenizer["model"]["type"] == "WordLevel":
        words = sorted(vocabulary := tokenizer["model"].pop("vocab"), key=vocabulary.get)[2:]
        assert words == sorted(words)
        files["tokenizer.json"] = json.dumps(tokenizer).encode()
    assert [
        (file, mark) for file in files for mark in MARKS[name] if mark.encode() in file.encode() + files[file]
    ] == []
    assert {Path(file).suffix for file in files} <= {".json", ".safetensors", ".py", ".md", ".png", ".onnx", ""}


@pytest.mark.parametrize("name", NEW)
def test_the_folder_leaks_nothing_and_its_card_says_what_it_holds(models, name):
    check_nothing_leaks(files := contents(models[name]), name)
    card = files["README.md"].decode()
    assert "list of answers" in card and ("words of its training" in card) == (
        WORDS[0].encode() in files["tokenizer.json"]
    )


@pytest.mark.parametrize("name", MARKS)
def test_the_upload_leaks_nothing_and_answers_as_the_model_does(models, uploads, name, picture, tmp_path):
    check_nothing_leaks(files := uploads[0][name], name)
    for file, content in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(content)
    asked = picture, f"Is it pink or red, {WORDS[0]}?"
    uploaded, own = (pipeline("vqa", model=str(folder))(*asked) for folder in (tmp_path, models[name]))
    assert uploaded == [pytest.approx(one, abs=1e-6) for one in own]


def test_publish_lists_what_goes_up(uploads):
    files, printed = uploads
    assert "team/default, which is private" in printed
    assert all(f"{len(content):,} bytes  {file}\n" in printed for file, content in files["default"].items())


@pytest.mark.parametrize(("name", "int8"), [("blip", True), ("old", False)])
def test_the_export_leaks_nothing_and_answers_as_the_model_does(models, name, int8, picture, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "LARGE", 64)
    assert (hf_mcan.export(models[name], tmp_path, int8=int8).get("question_encoder_int8", 0) > 1e-4) == int8
    check_nothing_leaks(contents(tmp_path), name)
    asked = picture, "Is it pink or red?"
    [expected] = pipeline("vqa", model=str(models[name]))(*asked, top_k=1)
    assert Runner(tmp_path)(*asked, top_k=1) == [pytest.approx(expected, abs=0.05 if int8 else 1e-3)]


@pytest.mark.parametrize("name", ["fast", "default", "old"])
def test_the_page_leaks_nothing(models, name):
    page = hf_mcan.serve(models[name], port=free_port(), block=False)
    try:
        served = {path: urllib.request.urlopen(page.local_url + path).read() for path in ("", "about")}
    finally:
        page.close()
    check_nothing_leaks(served, name)


def test_a_copied_encoder_gives_the_features_of_its_original(models, picture):
    copied = hf_mcan.MCANProcessor.from_pretrained(models["fast"])
    original = hf_mcan.MCANProcessor(copied.tokenizer, models["fast"].with_name(f"{NAME}-0"))
    inputs = copied(regions=original.to_regions([picture]), text="?")
    torch.testing.assert_close(inputs["visual_feats"], copied(picture, "?")["visual_feats"])


@pytest.mark.parametrize(("authors_rule", "ids"), [(False, [3, 2]), (True, [2, 3])])
def test_words_are_sorted_unless_they_are_numbered_as_the_authors_do(authors_rule, ids):
    tokenizer = hf_mcan.build_tokenizer(["b a"], authors_rule=authors_rule)
    model = tiny_model("butd", vocab_size=4)
    _, processor = with_sorted_words(model, hf_mcan.MCANProcessor(tokenizer), is_trained=False)
    assert tokenizer("b a").input_ids == processor.tokenizer("b a").input_ids == ids
