"""Calls the library in another process, which can be killed or given too little disk or memory."""

import itertools
import multiprocessing
import os
import resource
import signal
import time
from typing import NamedTuple

import hf_mcan
from hf_mcan.features import shards, store

# Forked from a server that has done the slow imports, so that a kill lands in our code and not in an import.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["hf_mcan", "hf_mcan.training.trainer", "datasets", "matplotlib.figure", "torch._dynamo"]
)


class Ending(NamedTuple):
    status: int
    seconds: float
    message: str


def call(name, options, parent, largest_file, memory, kill_at_shard):
    store.SHARD_BYTES = 1000
    if kill_at_shard:  # with that shard written, but not yet under its name
        saves, save = itertools.count(1), shards.save_file
        shards.save_file = lambda *shard: (
            save(*shard) or next(saves) < kill_at_shard or signal.raise_signal(signal.SIGKILL)
        )
    if largest_file:  # writes past this size fail, as they do on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if memory:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    parent.send("started")
    try:
        getattr(hf_mcan, name)(**options)
    except (OSError, ValueError) as error:
        parent.send(str(error)[:2000])
        os._exit(28 if isinstance(error, OSError) else 2)
    parent.send("")


def run(name, options, kill_after=300, counted_from=None, largest_file=None, memory=None, kill_at_shard=None):
    """The time is counted from when the file `counted_from` appears, or else from the start of the call."""
    child, parent = processes.Pipe(duplex=False)
    process = processes.Process(target=call, args=(name, options, parent, largest_file, memory, kill_at_shard))
    process.start()
    assert child.poll(300) and child.recv() == "started"
    while counted_from and not counted_from.exists() and process.is_alive():
        time.sleep(0.005)
    began = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    return Ending(process.exitcode, time.monotonic() - began, child.recv() if child.poll() else "")
