"""What every family must do under every setting: train, evaluate, save, load, resume and ask."""

import pytest
import torch
from helpers import weights_of
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from transformers import pipeline

import hf_mcan


class Interrupted(Exception):
    pass


def after_steps(count):
    steps = []

    def interrupt(*_):
        steps.append(1)
        if len(steps) == count:
            raise Interrupted

    return register_optimizer_step_post_hook(interrupt)


def go_through_it_all(name, task, folder, **settings):
    """Returns the training record, and the types that the linear layers gave while they were being trained."""
    sizes = hf_mcan.FAMILIES[name].config_at(32) | {"word_dim": 16, "feature_noise": 0.1}
    options = task | {"model": name, "text_encoder": "none", "epochs": 8, "batch_size": 16, "learning_rate": 0.02}
    options["settings"] = sizes | {"holdout": 0, "question_only": False, "checkpoint_steps": 20} | settings
    types = set()

    def note_type(module, _, output):
        if module.training and isinstance(output, torch.Tensor) and hasattr(module, "weight"):
            types.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note_type) as hook:
        if settings.get("compile"):
            hook.remove()
        record = hf_mcan.train(**options, output=folder / "whole", eval=task["data"])
    with after_steps(22), pytest.raises(Interrupted):
        hf_mcan.train(**options, output=folder / "resumed", eval=task["data"])
    with after_steps(5):  # only the last four are left to do
        resumed = hf_mcan.train(**options, output=folder / "resumed", eval=task["data"], resume=True)
    if record["device"] == "cpu":  # a GPU sums in no fixed order, and cuDNN keeps its dropout's state to itself
        assert_close(weights_of(folder / "resumed"), weights_of(folder / "whole"), atol=0, rtol=0)

    scores = hf_mcan.evaluate(folder / "resumed", **task)
    assert scores["accuracy"] == resumed["scores"]["accuracy"] > 70 and scores["accuracy"] > scores["shuffled_accuracy"]
    regions = hf_mcan.load_regions(task["features"])["0"]
    [asked] = hf_mcan.ask(folder / "resumed", "0", "which one", features=task["features"], top_k=1)
    [piped] = pipeline("vqa", model=str(folder / "resumed"), device="cpu")(regions, "which one", top_k=1)
    assert asked == piped | {"score": pytest.approx(piped["score"], abs=1e-2)}
    return record, types
