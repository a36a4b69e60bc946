"""Where the work runs, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..processing.encoder import has_quick_bf16
from .errors import InputError, check_choice
from .runtime import connect_processes, is_launched

AUTO = "auto"
PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}  # by Accelerate's names
WORTH_HALVING = 3_000_000  # trained weights; a CPU spends a smaller network's step on other things than products

Device = str | torch.device


def choose_device(name: Device = AUTO) -> torch.device:
    """This process's device. Under a launcher, it also connects the processes."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == AUTO:
        # Apple's GPUs build and keep a kernel for each shape, which models this small do not repay.
        name = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"There is no device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from error
    if device.type != "cpu":
        if accelerator is None or accelerator.type != device.type:
            raise InputError(f"PyTorch finds no {device.type} device on this machine. Pass --device cpu.")
        count = torch.accelerator.device_count()
        if (device.index or 0) >= count:
            raise InputError(f"There is no {device}: this machine's devices are numbered 0 to {count - 1}.")
    if not is_launched():
        return device
    if device.type == "mps" or (device.type != "cpu" and isinstance(name, str) and device.index is not None):
        raise InputError(f"Several processes cannot share {device}. Leave out --device, or the launcher.")
    return connect_processes(on_cpu=device.type == "cpu")


def training_precision(device: torch.device, parameters: int = 0) -> str:
    """`fp32`, `bf16` or `fp16`: what Accelerate's variable says, or else the quickest for so many trained weights."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower()
    if asked:
        check_choice(asked, PRECISIONS, "ACCELERATE_MIXED_PRECISION")
        return PRECISIONS[asked]
    if device.type == "cuda":
        return "bf16" if has_quick_bf16(device) else "fp16"
    return "bf16" if has_quick_bf16(device) and parameters >= WORTH_HALVING else "fp32"


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error type of its own."""
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Out of memory. {advice}") from error
