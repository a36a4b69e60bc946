"""A family, a backbone and a layout from outside the package, and the rules of its own folders."""

import ast
import graphlib
import importlib
import json
import os
import shutil

import pytest
import transformers as hf
from helpers import QUICK, ROOT, TINY_TRANSFORMER, run_python, tiny_model, write_table

import hf_mcan
from hf_mcan.processing import backbones
from hf_mcan.processing.question_encoder import QUESTION_NETWORKS
from hf_mcan.questions.readers.layouts import LAYOUTS

# A folder imports only from those before it. The first two import nothing else, as checkpoints carry them.
FOLDERS = ["models", "processing", "checkpoints", "support", "formats", "questions", "features", "saving", "answering"]
FOLDERS += ["evaluation", "planning", "building", "training", "conversion", "labelling", "sharing"]

EVERY_COMMAND = """
import shlex, sys
from hf_mcan_cli.app import app
for line in sys.argv[1:]:
    assert not app(shlex.split(line), standalone_mode=False)
"""
WITHOUT_THE_PLUG_IN = """
import sys, transformers
vqa = transformers.pipeline("vqa", model="tuned", trust_remote_code=True)
print(type(vqa.model).__name__, vqa(sys.argv[1], "Is it red?")[0]["answer"])
"""


def test_an_installed_variant_of_mcan_works_in_every_command(trained, shapes, picture, encoder, tmp_path):
    source = shutil.copytree(ROOT / "examples" / "gated_mcan", tmp_path / "source")
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site := tmp_path / "site", source)
    train, test = shapes / "train.csv", shapes / "test.csv"
    lines = [
        f"train {train} --from {trained} --model gated-mcan --epochs 0 --set holdout=0 --output start",
        f"predict start {test} --scores --output start.json",
        f"train {train} --from start --epochs 1 --set holdout=0 --output tuned",
        f"train {test} --model gated-mcan --recipe paper --encoder {encoder} --epochs 1 --set hidden_size=16 -o new",
        f"evaluate tuned {test}",
        f"ask tuned {picture} 'Is it red?' --plot why.png --layer 0",
        "export tuned --output onnx",
        f"compare {train} --eval {test} --from {trained} --model mcan --model gated-mcan --seeds 1 --epochs 1 -o out",
    ]
    # Imported first, the plug-in is only half made when the package looks for it.
    environment = os.environ | {"PYTHONPATH": str(site)}
    run_python("-c", "import gated_mcan", env=environment)
    printed = run_python("-c", EVERY_COMMAND, *lines, cwd=tmp_path, env=environment).stdout
    assert "| gated-mcan | 100.0 |" in printed and "| mcan | 100.0 |" in printed
    started = [one["score"] for one in json.loads((tmp_path / "start.json").read_text())]
    assert started == pytest.approx([one["score"] for one in hf_mcan.predict(trained, test, scores=True)], abs=1e-5)

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = run_python("-c", "import hf_mcan" + WITHOUT_THE_PLUG_IN, picture, cwd=tmp_path, env=environment)
    assert done.stdout.split() == ["GatedMCANForVisualQuestionAnswering", "yes"]


def test_a_variant_cannot_take_another_familys_model_type():
    class Variant(hf_mcan.MCANForVisualQuestionAnswering):
        pass

    with pytest.raises(hf_mcan.InputError, match="model_type of its own"):
        hf_mcan.register_family("variant", hf_mcan.Family(Variant, {}))


def test_a_family_whose_code_cannot_be_copied_is_saved_without_it(tmp_path, monkeypatch):
    (package := tmp_path / "lab" / "models").mkdir(parents=True)
    (package.parent / "sizes.py").write_text("WIDTH = 8")
    (package / "mine.py").write_text(
        "import hf_mcan\nfrom ..sizes import WIDTH\nclass Mine(hf_mcan.BUTDForVisualQuestionAnswering): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("lab.models.mine").Mine
    mine(tiny_model("butd").config).save_pretrained(tmp_path / "model")
    assert type(mine.from_pretrained(tmp_path / "model")) is mine and not list(tmp_path.glob("model/*.py"))


def test_a_backbone_is_one_row(shapes, picture, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "BACKBONES", rows := dict(backbones.BACKBONES))
    hf.IJepaModel(hf.IJepaConfig(image_size=32, patch_size=8, **TINY_TRANSFORMER)).save_pretrained(tmp_path / "ijepa")
    hf_mcan.register_backbone("ijepa", hf_mcan.Backbone())
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", encoder=tmp_path / "ijepa", **QUICK | {"epochs": 15})
    assert hf_mcan.ask(tmp_path / "model", picture, "What colour is it?")[0]["answer"] == "red"
    del rows["ijepa"]
    with pytest.raises(hf_mcan.InputError, match="'ijepa' is not a known image encoder"):
        hf_mcan.ask(tmp_path / "model", picture, "What colour is it?")


def test_a_layout_is_one_row(trained, picture, tmp_path, request):
    def read(source):
        for number, line in enumerate(source.path.read_text().splitlines(), 1):
            yield number, dict(zip(("image", "question", "answer"), line.split(" => "), strict=True))

    hf_mcan.register_layout("arrows", hf_mcan.Layout(lambda source: source.suffix == ".arrows", read))
    request.addfinalizer(lambda: LAYOUTS.pop("arrows"))
    (file := tmp_path / "a.arrows").write_text(f"{picture} => Is it red? => yes\n{picture} => Is it red? => no")
    assert hf_mcan.evaluate(trained, file)["accuracy"] == 50
    assert len(hf_mcan.load_examples([file, write_table(tmp_path / "a.csv", [{"image": "a", "question": "b"}])])) == 3


def test_a_question_encoder_is_one_class_and_one_row(shapes, picture, encoder, text_encoder, tmp_path, request):
    class Vilt(hf_mcan.QuestionNetwork):
        def encode_questions(self, images, input_ids, mask):
            pixels = images.repeat_interleave(len(input_ids) // len(images), 0)
            return self.model(input_ids, mask, pixel_values=pixels).last_hidden_state[:, : input_ids.shape[1]]

    folder = tmp_path / "vilt"
    hf.ViltModel(hf.ViltConfig(vocab_size=20, image_size=224, patch_size=112, **TINY_TRANSFORMER)).save_pretrained(
        folder
    )
    hf.AutoTokenizer.from_pretrained(text_encoder).save_pretrained(folder)
    hf_mcan.register_question_encoder("vilt", Vilt)
    request.addfinalizer(lambda: QUESTION_NETWORKS.pop("vilt"))

    options = QUICK | {"encoder": encoder, "text_encoder": folder, "epochs": 15}
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", **options)
    shutil.rmtree(folder)
    vqa = hf.pipeline("vqa", model=str(tmp_path / "model"))
    assert isinstance(vqa.processor.question_encoder.network, Vilt)
    assert vqa(picture, "What colour is it?")[0]["answer"] == "red"
    assert hf_mcan.evaluate(vqa, shapes / "test.csv")["accuracy"] > 80


def imports_of(file):
    """The package's modules that a file imports, other than for its type annotations."""
    package = file.relative_to(ROOT).parts[:-1]
    tree = ast.parse(file.read_text())
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            modules = [node.module] if node.module else [one.name for one in node.names]
            yield from (".".join([*base, module]) for module in modules)
        elif isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            assert "hf_mcan" not in ast.unparse(node), file


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = {folder, *(FOLDERS[: FOLDERS.index(folder)] if folder not in FOLDERS[:2] else [])}
    for file in (ROOT / "hf_mcan" / folder).rglob("*.py"):
        assert {name.split(".")[1] for name in imports_of(file) if name.startswith("hf_mcan")} <= allowed, file


def test_no_imports_go_round_in_a_circle():
    files = (ROOT / "hf_mcan").rglob("*.py")
    graph = {".".join(file.relative_to(ROOT).with_suffix("").parts): set(imports_of(file)) for file in files}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)


def test_every_folder_has_its_place():
    assert {file.parent.name for file in ROOT.glob("hf_mcan/*/__init__.py")} == set(FOLDERS)
