"""What releases promise: saved data keeps opening, and public names keep working.

What is under fixtures/ is only added to. A new format version adds a folder; a new public name adds a line.
"""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer.main
from helpers import feature_task, weights_of
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor

import hf_mcan
from hf_mcan_cli.app import app

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = sorted(FIXTURES.glob("format-*/models/*"))


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parts[-3]}-{folder.name}")
def test_saved_models_give_the_same_outputs(folder):
    root = folder.parents[1]
    model, report = AutoModelForVisualQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    regions = hf_mcan.load_regions(root / "store")
    inputs = AutoProcessor.from_pretrained(root / "processor")(regions=list(regions.values()), text=["w1 w2 w3", "W4?"])
    assert not any(report.values())
    assert_close(model(**inputs).logits, load_file(root / "logits.safetensors")[folder.name], atol=1e-5, rtol=1e-4)


def test_every_family_has_a_fixture():
    saved = {json.loads((folder / "config.json").read_text())["model_type"] for folder in MODELS}
    assert saved == {family.model_class.config_class.model_type for family in hf_mcan.FAMILIES.values()}


def test_a_saved_store_gives_the_same_regions():
    store = hf_mcan.load_regions(FIXTURES / "format-1" / "store")
    assert list(store) == ["42", "007"] and store["42"].grid == (1, 2) and store["007"].features.shape == (3, 10)
    np.testing.assert_array_equal(store["42"].features, np.arange(20).reshape(2, 10) / 8)
    np.testing.assert_array_equal(store["42"].boxes, [[0, 0, 0.5, 1], [0.5, 0, 1, 1]])


def test_a_saved_training_checkpoint_goes_on_with_its_own_recipe(tmp_path):
    """This run was stopped after 4 of its 6 steps, and began with settings that are not the defaults."""
    task, root = feature_task(tmp_path), FIXTURES / "format-1"
    run = shutil.copytree(root / "unfinished-run", tmp_path / "run")
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        hf_mcan.train(**task, output=run, text_encoder="none", resume=True)
    assert len(steps) == 2
    matrices = load_file(root / "finished-run.safetensors")
    assert_close({name: weights_of(run)[name] for name in matrices}, matrices, atol=1e-5, rtol=1e-4)


def public_interface():
    names = {name: getattr(hf_mcan, name) for name in hf_mcan.__all__}
    names |= {"forward": hf_mcan.MCANForVisualQuestionAnswering.forward, "process": hf_mcan.MCANProcessor.__call__}
    interface = {name: [] for name in names}
    for name, value in names.items():
        if name.endswith("Config"):
            interface[name] = sorted(
                {field for base in value.__mro__[: 1 + (name != "VQAConfig")] for field in base.__annotations__}
            )
        elif inspect.isfunction(value) or name in (
            "MCANProcessor",
            "Regions",
            "VQACollator",
            "Family",
            "Backbone",
            "Layout",
        ):
            interface[name] = list(inspect.signature(value).parameters)
    for name, command in typer.main.get_command(app).commands.items():
        interface[f"hf-mcan {name}"] = [flag for parameter in command.params for flag in parameter.opts]
    interface["data options"] = list(hf_mcan.features.joining.DataOptions.__annotations__)
    interface["recipe settings"] = list(hf_mcan.training.recipes.Recipe.__annotations__)
    return interface | {"--model": list(hf_mcan.FAMILIES), "--recipe": list(hf_mcan.training.recipes.PAPER_RECIPES)}


def test_the_public_interface_is_as_pinned():
    assert public_interface() == json.loads((FIXTURES / "interface.json").read_text())


@pytest.mark.parametrize(
    "path",
    [
        *("models.configuration_vqa.VQAConfig", "models.layers.AttentionPool", "models.outputs.VQAModelOutput"),
        *("models.modeling_vqa.VQAForAnswering", "models.modeling_vqa.VQAModel", "training.recipes.Recipe"),
    ],
)
def test_imports_that_a_released_manual_shows(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"hf_mcan.{module}"), name).__name__ == name
