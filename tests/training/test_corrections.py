"""Fine-tuning a saved model: the blend with its start, corrections, and what may be scored. Also stopping early."""

import shutil
import stat

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import QUICK, feature_task, weights_of, write_table
from PIL import Image
from torch.testing import assert_close

import hf_mcan
from hf_mcan.training import trainer

ONE_FIT = {"final_fit": False, "question_only": False}


@pytest.fixture(scope="module")
def corrections(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corrections")
    random = np.random.default_rng(0)
    rows = [{"image": f"{n}.png", "question": "What colour is it?", "answer": "pink"} for n in range(4)]
    for row in rows:
        pixels = random.normal((255, 170, 200), 20, (24, 40, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / row["image"])
    return write_table(folder / "a.csv", rows)


@pytest.mark.parametrize("parent", ["trained", "fine_tuned"])
def test_corrections_are_learnt_and_erase_little(parent, request, shapes, corrections, tmp_path):
    record = hf_mcan.train(corrections, tmp_path, from_model=request.getfixturevalue(parent))
    assert hf_mcan.evaluate(tmp_path, corrections)["accuracy"] == 100 and record["tuned_share"] > 0
    assert hf_mcan.evaluate(tmp_path, shapes / "test.csv")["accuracy"] > 80


def test_labels_that_teach_nothing_leave_the_start_as_it_was(fine_tuned, shapes, tmp_path):
    rows = hf_mcan.load_examples(shapes / "train.csv").select_columns(["image", "question", "answer"]).to_list()
    wrong = [row | {"answer": "blue"} for row in rows]
    new = [shapes / "test.csv"] * 3
    record = hf_mcan.train(wrong, tmp_path, eval=new, from_model=fine_tuned, epochs=20, learning_rate=0.02)
    assert record["tuned_share"] == 0 and record["scores"]["accuracy"] == record["scores"]["parent_accuracy"] > 90
    before, after = weights_of(fine_tuned), weights_of(tmp_path)
    assert_close(*({name: one for name, one in own.items() if name.startswith("model.")} for own in (before, after)))


@pytest.mark.parametrize("name", ["fine_tuned", "trained"])
def test_a_calibration_is_folded_in_exactly_also_for_choices(name, request, picture):
    vqa = hf.pipeline("vqa", model=str(request.getfixturevalue(name)))
    offer = hf_mcan.models.answers.Offer
    choices = [["red", "green pink"]]

    def logits():
        offered = offer(vqa.model, vqa.processor, choices)
        with torch.no_grad():
            return offered.run(offered.encode(vqa.processor.to_regions([picture]), ["what"], choices), choices).logits

    before = logits()
    vqa.model.rescale(0.5)
    assert_close(logits(), before / 2, atol=1e-4, rtol=1e-4)


def test_no_picture_that_the_parent_was_trained_on_is_held_out(trained, shapes, tmp_path):
    random = np.random.default_rng(1)
    new = []
    for number in range(10):
        Image.fromarray(random.integers(256, size=(9, 9, 3), dtype=np.uint8)).save(tmp_path / f"{number}.png")
        new.append({"image": f"{number}.png", "question": "Is it red?", "answer": "no"})
    data = [shapes / "train.csv", write_table(tmp_path / "new.csv", new)]
    record = hf_mcan.train(data, tmp_path / "model", from_model=trained, epochs=1, settings={"folds": 1})
    assert record["scores"]["on_known_pictures"] == 0 < record["scores"]["questions"] and record["questions"] == 82


def test_with_no_new_picture_there_is_no_score(fine_tuned, shapes, tmp_path):
    hf_mcan.train(shapes / "test.csv", tmp_path / "first", from_model=fine_tuned, epochs=0, settings={"holdout": 0})
    assert hf_mcan.train(shapes / "test.csv", tmp_path / "second", from_model=tmp_path / "first")["scores"] is None


def test_fingerprints_are_private_and_follow_a_renamed_or_copied_model(tmp_path):
    task = feature_task(tmp_path) | QUICK
    hf_mcan.train(**task, output=tmp_path / "model")
    assert stat.S_IMODE((tmp_path / "model.private").stat().st_mode) == 0o700
    assert [file.name for file in tmp_path.glob("model.private/*/[!.]*")] == ["fingerprints.safetensors"]
    shutil.copytree(tmp_path / "model", tmp_path / "first")
    hf_mcan.train(**task, output=tmp_path / "model", seed=1, overwrite=True)
    (tmp_path / "model").rename(tmp_path / "second")
    for name in ("first", "second"):
        assert hf_mcan.evaluate(tmp_path / name, task["data"], features=task["features"])["seen_in_training"] > 30


def test_a_model_is_saved_where_its_fingerprints_cannot_be(tmp_path, caplog):
    (tmp_path / "model.private").write_text("mine")
    hf_mcan.train(**feature_task(tmp_path) | QUICK, output=tmp_path / "model")
    assert (tmp_path / "model" / "config.json").exists() and "without its training fingerprints" in caplog.text


@pytest.mark.parametrize(("taught", "kept"), [("steel", 60), ("brass", 0)])
def test_a_teachers_rows_are_kept_only_if_they_help(taught, kept, tmp_path):
    features = feature_task(tmp_path, images=80)["features"]
    truths = ["steel" if n % 10 < 4 or not kept else f"thing{n}" for n in range(20)]
    rows = [(answer, "person") for answer in truths] + [(taught, "model:a")] * 60
    table = [{"image_id": n, "question": "what", "answer": one, "labelled_by": by} for n, (one, by) in enumerate(rows)]
    options = QUICK | {"epochs": 30, "learning_rate": 0.01, "features": features}
    options["settings"] = options["settings"] | {"feature_noise": 0, "final_fit": True}
    assert sum(hf_mcan.train(table, tmp_path / "model", **options)["teachers"].values()) == kept


def test_a_run_that_peaks_early_is_shortened(tmp_path, monkeypatch):
    curve, lengths, evaluate = iter([50, 95, 10]), [], trainer.VQATrainer.evaluate

    def scripted(self, *args, **kwargs):
        self.accuracy = lambda: next(curve, 90)
        return evaluate(self, *args, **kwargs)

    monkeypatch.setattr(trainer.VQATrainer, "evaluate", scripted)
    monkeypatch.setattr(
        trainer.ProgressBar, "on_train_end", lambda _, args, state, *a, **k: lengths.append(state.epoch)
    )
    options = QUICK | {"epochs": 10, "settings": {"hidden_size": 16, "folds": 1, "question_only": False}}
    record = hf_mcan.train(**feature_task(tmp_path), output=tmp_path / "model", **options)
    assert record["stopped_after"] == 4 and lengths == [6, 4, 4]
