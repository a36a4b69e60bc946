"""The output folder of a run, and what lets the run go on after a kill."""

import json
import shutil
from pathlib import Path

from ..formats.runs import FORMAT_VERSION, is_outdated, upgraded_plan
from ..processing.encoder import unrounded
from ..saving.history import RECORD, public_plan
from ..support.errors import InputError, reading
from ..support.files import StrPath, read_json, write_json
from ..support.outputs import holds_files
from ..support.runtime import is_main_process, logger, wait_for_everyone

WHOLE_MARK = "whole"
STAGES = ("first", "final", "shortened", "fold-*", "blind-*", "people-*")


def check_same_plan(before: dict, now: dict, folder: Path) -> None:
    """The features may have another precision, since that follows the machine."""

    def kept(key: str, value: object) -> object:
        return unrounded(value) if key == "features" and isinstance(value, str) else value

    changed = [key for key in now if key in before and kept(key, before[key]) != kept(key, now[key])]
    if changed:
        changes = [f"{key} was {before[key]!r} and is {now[key]!r}" for key in changed]
        raise InputError(f"Cannot resume {folder}, which holds another run: {'; '.join(changes)}.")


class RunFolder:
    """Work in progress is under `checkpoints/`. The model appears beside it, whole, and then the checkpoints go."""

    def __init__(self, output: StrPath, resume: bool, overwrite: bool) -> None:
        self.path = Path(output)
        self.checkpoints = self.path / "checkpoints"
        self._plan_file = self.checkpoints / "plan.json"
        self.is_finished = resume and not self._plan_file.exists() and (self.path / RECORD).exists()
        self.is_finished &= (self.path / "config.json").exists()
        self._goes_on = self.is_finished or (resume and self._plan_file.exists())
        if holds_files(self.path) and not (overwrite or self._goes_on):
            raise InputError(
                f"{output} is not empty. Choose another folder, go on with an unfinished run with --resume, or "
                "replace the model with --overwrite."
            )
        if not self.is_finished and not self._plan_file.exists() and (theirs := self._stages()):
            raise InputError(f"{theirs[0]} is not from a run of hf_mcan, which needs its name. Choose another folder.")

    def earlier_plan(self) -> dict:
        """The plan of the run that this one goes on with, or nothing."""
        return upgraded_plan(self._stored_plan())

    def _stored_plan(self) -> dict:
        if not self._goes_on:
            return {}
        with reading(f"the plan of the run in {self.path}"):
            return self.record()["plan"] if self.is_finished else read_json(self._plan_file)

    def start(self, plan: dict) -> None:
        """Record what this run is or, on resuming, refuse to go on as another."""
        plan = json.loads(json.dumps({"format_version": FORMAT_VERSION} | plan))
        wait_for_everyone()
        earlier = {name: value for name, value in self.earlier_plan().items() if name != "format_version"}
        comparable = public_plan if self.is_finished else dict  # a finished run's record names no local file
        check_same_plan(comparable(earlier), comparable(plan), self.path)
        restarts = not self._goes_on
        if is_outdated(self._stored_plan()) and not self.is_finished:
            logger.info("This run was begun for another kind of model, so its training starts again.")
            restarts = True
        wait_for_everyone()
        if restarts and is_main_process():
            self.discard_checkpoints(keep_plan=True)
            write_json(self._plan_file, plan)
        self.plan = plan
        wait_for_everyone()

    def record(self) -> dict:
        return read_json(self.path / RECORD)

    def discard_checkpoints(self, keep_plan: bool = False) -> None:
        """The plan goes last, since it is what shows that the folders beside it are ours."""
        for stage in self._stages():
            for mark in stage.glob(f"checkpoint-*/{WHOLE_MARK}"):
                mark.unlink()
            shutil.rmtree(stage, ignore_errors=True)
        if not keep_plan:
            self._plan_file.unlink(missing_ok=True)
        if self.checkpoints.is_dir() and not holds_files(self.checkpoints):
            shutil.rmtree(self.checkpoints)

    def _stages(self) -> list[Path]:
        return [folder for name in STAGES for folder in self.checkpoints.glob(name)]
