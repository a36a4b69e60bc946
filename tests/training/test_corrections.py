"""Fine-tuning on a few corrections, and stopping early."""

import shutil
import stat

import pytest
from helpers import QUICK, feature_task, write_table

import hf_mcan
from hf_mcan.training import trainer


@pytest.fixture(scope="module")
def corrections(shapes, tmp_path_factory):
    pictures = [shapes / "images" / f"train-red-{n}.png" for n in range(4)]
    rows = [{"image": file, "question": "Is it ripe?", "answer": "very"} for file in pictures]
    return write_table(tmp_path_factory.mktemp("corrections") / "a.csv", rows)


def test_corrections_are_learnt_and_erase_nothing(trained, shapes, corrections, cli):
    status, out, _ = cli(f"train {corrections} --from {trained} -o guarded")
    assert (
        status == 0
        and "rehearsed: 100.0% before, 100.0% after" in out
        and "questions: 0.0% before, 100.0% after" in out
    )
    hf_mcan.train(corrections, "bare", from_model=trained, epochs=100, settings={"rehearsal": 0, "holdout": 0})
    guarded, bare = (hf_mcan.evaluate(model, shapes / "train.csv")["accuracy"] for model in ("guarded", "bare"))
    assert guarded == 100 and bare < 90


def test_a_corrected_answer_is_not_rehearsed_and_the_memory_is_handed_on(trained, shapes, tmp_path, caplog):
    caplog.set_level("INFO")
    row = {"image": shapes / "images" / "train-red-1.png", "question": "what colour is it", "answer": "pink"}
    for source, target in ((trained, "first"), (tmp_path / "first", "second")):
        hf_mcan.train(write_table(tmp_path / "a.csv", [row]), tmp_path / target, from_model=source, epochs=1)
    remembered = hf_mcan.train(shapes / "test.csv", tmp_path / "third", from_model=tmp_path / "second", epochs=0)
    total = hf_mcan.saving.history.read_json(trained / "training.json")["questions"]
    assert caplog.text.count(f"Rehearsing {total - 1} of its {total} ") == 2 and remembered["rehearsal"]


def test_a_model_with_nothing_to_rehearse_says_so(trained, corrections, tmp_path, caplog):
    old = shutil.copytree(trained, tmp_path / "old")
    hf_mcan.train(corrections, tmp_path / "new", from_model=old, epochs=0)
    assert "no questions to rehearse" in caplog.text


def test_replay_rows_are_private_and_follow_a_renamed_or_copied_model(tmp_path):
    task = feature_task(tmp_path) | QUICK
    hf_mcan.train(**task, output=tmp_path / "model")
    assert stat.S_IMODE((tmp_path / "model.private").stat().st_mode) == 0o700
    shutil.copytree(tmp_path / "model", tmp_path / "first")
    hf_mcan.train(**task, output=tmp_path / "model", seed=1, overwrite=True)
    (tmp_path / "model").rename(tmp_path / "second")
    fix = write_table(tmp_path / "a.csv", [{"image_id": 0, "question": "Is it ripe?", "answer": "very"}])
    for name in ("first", "second"):
        options = {"features": task["features"], "from_model": tmp_path / name, "epochs": 0}
        assert hf_mcan.train(fix, tmp_path / f"{name}-tuned", **options)["rehearsal"]
        assert hf_mcan.evaluate(tmp_path / name, task["data"], features=task["features"])["seen_in_training"] > 40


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
