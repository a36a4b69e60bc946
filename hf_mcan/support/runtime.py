"""Devices, processes and progress."""

import logging
import os
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

logger = logging.getLogger("hf_mcan")
logger.addFilter(lambda record: is_main_process())


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def processes() -> PartialState:
    # Without `cpu=True`, processes that a launcher starts on a machine with no GPU would not connect.
    return PartialState(cpu=int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available())


def gathered(items: list) -> list:
    """Every process's items, in the order of the processes."""
    return gather_object(items) if processes().num_processes > 1 else items


def agreed(keys: list[str]) -> list[str]:
    """The main process's list. Another run may be filling a store, so the processes' own views can differ."""
    return gathered([keys])[0]


def my_share(items: list) -> list:
    state = processes()
    return items[state.process_index :: state.num_processes]


def progress(items: Iterable | None, description: str, unit: str, **options: Any) -> tqdm:
    """A bar on standard error, for work that lasts over a second."""
    return tqdm(items, description, unit=f" {unit}", delay=1, mininterval=1, disable=not is_main_process(), **options)
