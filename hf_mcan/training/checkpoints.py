"""`Trainer`'s checkpoints, of which only a whole one is resumed from."""

import shutil
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import TrainerCallback

from ..support.files import flush, read_json, write_text
from ..support.runtime import logger, wait_for_everyone
from .run_folder import WHOLE_MARK

NEEDED_FILES = ("config.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")


class WholeCheckpoints(TrainerCallback):
    """Marks a checkpoint once all of it is on disk, and only then removes the ones before it."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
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
        if not (damaged := sorted(filter(_is_damaged, files))):
            # An earlier release may have kept two spellings of an answer apart.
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
