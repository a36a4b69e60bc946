"""Fine-tuning on a few corrections, and stopping early."""

import shutil
import stat
from pathlib import Path

import pytest
from helpers import QUICK, feature_task, write_table

import hf_mcan
from hf_mcan.training import trainer


@pytest.fixture(scope="module")
def corrections(shapes, tmp_path_factory):
    pictures = [shapes / "images" / f"train-red-{n}.png" for n in range(4)]
    rows = [{"image": file, "question": "Is it ripe?", "answer": "very"} for file in pictures]
    return write_table(tmp_path_factory.mktemp("corrections") / "a.csv", rows)


@pytest.mark.parametrize("has_replay_rows", [True, False])
def test_corrections_are_learnt_and_erase_nothing(trained, shapes, corrections, cli, has_replay_rows):
    parent = trained if has_replay_rows else shutil.copytree(trained, "handed-over")
    status, out, log = cli(f"train {corrections} --from {parent} -o guarded --set holdout={0.2 * has_replay_rows}")
    assert status == 0 and ("made-up" in log) != has_replay_rows
    assert ("on 1 questions" in out and "0.00%  The model that it started from" in out) == has_replay_rows
    assert [hf_mcan.evaluate("guarded", one)["accuracy"] for one in (corrections, shapes / "test.csv")] == [100, 100]
    assert any(Path().glob("guarded.private/*/replay")) == has_replay_rows


def test_without_rehearsal_they_would(trained, shapes, corrections, tmp_path):
    hf_mcan.train(corrections, tmp_path, from_model=trained, epochs=100, settings={"rehearsal": 0, "holdout": 0})
    assert hf_mcan.evaluate(tmp_path, shapes / "train.csv")["accuracy"] < 90


def test_a_corrected_answer_is_not_rehearsed_and_the_memory_is_handed_on(trained, shapes, tmp_path, caplog):
    caplog.set_level("INFO")
    row = {"image": shapes / "images" / "train-red-1.png", "question": "what colour is it", "answer": "pink"}
    for source, target in ((trained, "first"), (tmp_path / "first", "second")):
        hf_mcan.train(write_table(tmp_path / "a.csv", [row]), tmp_path / target, from_model=source, epochs=1)
    total = hf_mcan.saving.history.read_json(trained / "training.json")["questions"]
    assert caplog.text.count(f"Rehearsing {total - 1} of its {total} ") == 2


def test_replay_rows_are_private_and_follow_a_renamed_or_copied_model(tmp_path, caplog):
    caplog.set_level("INFO")
    task = feature_task(tmp_path) | QUICK
    hf_mcan.train(**task, output=tmp_path / "model")
    assert stat.S_IMODE((tmp_path / "model.private").stat().st_mode) == 0o700
    shutil.copytree(tmp_path / "model", tmp_path / "first")
    hf_mcan.train(**task, output=tmp_path / "model", seed=1, overwrite=True)
    (tmp_path / "model").rename(tmp_path / "second")
    fix = write_table(tmp_path / "a.csv", [{"image_id": 0, "question": "Is it ripe?", "answer": "very"}])
    for name in ("first", "second"):
        options = {"features": task["features"], "from_model": tmp_path / name, "epochs": 0}
        caplog.clear()
        hf_mcan.train(fix, tmp_path / f"{name}-tuned", **options)
        assert "Rehearsing" in caplog.text
        assert hf_mcan.evaluate(tmp_path / name, task["data"], features=task["features"])["seen_in_training"] > 30


def test_a_model_is_saved_where_its_replay_rows_cannot_be(tmp_path, caplog):
    (tmp_path / "model.private").write_text("mine")
    hf_mcan.train(**feature_task(tmp_path) | QUICK, output=tmp_path / "model")
    assert (tmp_path / "model" / "config.json").exists() and "without its replay rows" in caplog.text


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
