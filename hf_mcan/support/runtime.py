"""Processes and progress."""

import atexit
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import distributed
from tqdm.auto import tqdm

# One process may read, encode or score for hours while the rest wait. NCCL's own limit is ten minutes.
PATIENCE = timedelta(days=1)

Value = TypeVar("Value")

_is_alone = ContextVar("is_alone", default=False)

logger = logging.getLogger("hf_mcan")
logger.addFilter(lambda record: is_main_process())


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def connect_processes(on_cpu: bool) -> torch.device:
    """Returns this process's device. Unless told that they are on CPUs, such processes would not connect."""
    return PartialState(cpu=on_cpu, timeout=PATIENCE).device


def process_count() -> int:
    is_connected = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_connected and not _is_alone.get() else 1


def process_index() -> int:
    return distributed.get_rank() if process_count() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """For work that is this process's own, and that it neither shares out nor gathers."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def gathered(items: list) -> list:
    """Every process's items, in the order of the processes."""
    if process_count() == 1:
        return items
    parts: list[Any] = [None] * process_count()
    distributed.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def wait_for_everyone() -> None:
    gathered([])


def agreed(value: Value) -> Value:
    """The main process's value. Another run may be filling a store, so the processes' own views can differ."""
    return gathered([value] if is_main_process() or process_count() == 1 else [])[0]


def my_share(items: list) -> list:
    return items[process_index() :: process_count()]


def _let_collectives_finish(seconds: float) -> None:
    """Just after a collective returns, gloo's thread asks for the GIL in order to free its tensors.

    Destroying the group would not wait for that thread while a `DistributedDataParallel` holds it.
    """
    if process_count() > 1:
        time.sleep(seconds)


# If Python is shutting down by then, the process aborts, and the launcher stops the others in the middle of their work.
atexit.register(_let_collectives_finish, 0.5)
# Python 3.11 can deadlock a loader's worker that is forked just then (gh-112275).
if hasattr(os, "register_at_fork") and sys.version_info < (3, 12):
    os.register_at_fork(before=lambda: _let_collectives_finish(0.02))


def progress(items: Iterable | None, description: str, unit: str, **options: object) -> tqdm:
    """A bar on a terminal's standard error, for work that lasts over a second."""
    hidden = None if is_main_process() else True  # with None, `tqdm` keeps out of log files
    return tqdm(items, description, unit=f" {unit}", delay=1, mininterval=1, disable=hidden, **options)
