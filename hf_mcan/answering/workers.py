"""How many processes collate batches for a GPU."""

import multiprocessing
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from ..support.runtime import logger, process_count

# Any other way of starting a worker imports the user's script again, which then needs a `__main__` guard.
CONTEXT = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
GPU_WORKERS = 4
MANY_BATCHES = 100  # which repay the start of the workers
SHARED_MEMORY = Path("/dev/shm")
HELD_BY_EACH = 6  # two batches that wait and one in use, any of which may be twice as large as the first


def worker_count(device: torch.device, batches: int, first_batch: Callable[[], dict[str, torch.Tensor]]) -> int:
    """For one pass over so many batches.

    They go through shared memory. Docker's is 64 MB, and a worker that overfills it hangs.
    """
    if device.type != "cuda" or CONTEXT is None or batches <= MANY_BATCHES:
        return 0
    wanted = min(GPU_WORKERS, max((os.cpu_count() or 1) // process_count() - 1, 0))
    room = shutil.disk_usage(SHARED_MEMORY).free // process_count() if SHARED_MEMORY.is_dir() else 2**40
    count = room // (HELD_BY_EACH * sum(one.nbytes for one in first_batch().values()))
    if count < wanted:
        logger.info(f"{SHARED_MEMORY} has room for {count} loader workers. In Docker, --shm-size gives it more.")
    return min(count, wanted)
