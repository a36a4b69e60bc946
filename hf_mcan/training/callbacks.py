"""`Trainer`'s callbacks: checkpoints that are whole, stopping early, and the progress bar."""

import math
import shutil
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..support.files import flush, read_json, write_text
from ..support.runtime import logger, progress, wait_for_everyone
from .run_folder import WHOLE_MARK

NEEDED_FILES = ("config.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")

CLEAR = 2  # standard errors


class WholeCheckpoints(TrainerCallback):
    """Marks a checkpoint once all of it is on disk, and only then removes the ones before it."""

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        wait_for_everyone()
        if args.should_save:
            newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
            for file in newest.iterdir():
                flush(file)
            write_text(newest / WHOLE_MARK, "")
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                (older / WHOLE_MARK).unlink(missing_ok=True)
                shutil.rmtree(older)


def last_whole_checkpoint(folder: Path, answers: int) -> str | None:
    marked = [mark.parent for mark in folder.glob(f"checkpoint-*/{WHOLE_MARK}")]
    for checkpoint in sorted(marked, key=lambda one: -int(one.name.rpartition("-")[2])):
        files = {*checkpoint.iterdir(), *(checkpoint / name for name in NEEDED_FILES)}
        damaged = sorted(filter(_is_damaged, files))
        if not damaged:
            # Weights for another list of answers cannot go on.
            return str(checkpoint) if len(read_json(checkpoint / "config.json")["id2label"]) == answers else None
        logger.warning(f"{damaged[0]} is damaged, so the steps up to it will be done again.")
    return None


def _is_damaged(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".json":
            read_json(file)
        elif file.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is not None
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
        return True
    return False


def peak_epochs(log: list[dict[str, float]], questions: int) -> int | None:
    """The epochs up to the peak before the first clear fall, if there is one."""
    best = 0.0
    epochs = 0.0
    for row in (row for row in log if "eval_accuracy" in row):
        share = row["eval_accuracy"] / 100
        if share > best:
            best = share
            epochs = row["epoch"]
        elif best - share > CLEAR * math.sqrt(max(best * (1 - best), 1 / questions) / questions):
            return math.ceil(epochs)
    return None


class StopAfterPeak(TrainerCallback):
    def __init__(self, questions: int) -> None:
        self.questions = questions

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_training_stop |= peak_epochs(state.log_history, self.questions) is not None


class ProgressBar(TrainerCallback):
    """`Trainer`'s own bar prints its logs to standard output, which is for results."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.bar = tqdm(disable=True)
        self.shown: dict[str, str] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar = progress(None, self.description, "steps", total=state.max_steps, initial=state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **kwargs: object
    ) -> None:
        self.shown |= {name: f"{logs[name]:.3g}" for name in ("loss", "eval_accuracy") if name in logs}
        self.bar.set_postfix(self.shown, refresh=False)

    def close(self) -> None:
        """Not left to `on_train_end`, which a failure skips: the bar would then be drawn after the error."""
        self.bar.close()
