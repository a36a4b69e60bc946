"""Training steps of few shapes, which `torch.compile` compiles and a GPU replays as CUDA graphs.

A step of MCAN is about a thousand small kernels, and a GPU runs them sooner than Python can launch them.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..models.layers import static_shapes

Batch = dict[str, Tensor]
Step = Callable[[Batch], Tensor]  # it adds to the gradients, and returns the loss

BUCKET = 16
# The inputs whose second axis is the words or the regions. Zeros are padding in each, given the masks.
RAGGED = ("input_ids", "attention_mask", "text_feats", "visual_feats", "visual_attention_mask", "visual_pos")
SYNCHRONIZING = "called a synchronizing CUDA operation"


def bucketed(batch: Batch) -> Batch:
    """With the words and the regions padded to a multiple of `BUCKET`."""
    return batch | {name: _padded(batch[name]) for name in RAGGED if name in batch}


def _padded(items: Tensor) -> Tensor:
    missing = -items.shape[1] % BUCKET
    return F.pad(items, (0, 0) * (items.ndim - 2) + (0, missing)) if missing else items


@dataclass
class Capture:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    loss: Tensor

    def replay(self, batch: Batch) -> Tensor:
        for name, value in batch.items():
            self.batch[name].copy_(value)
        self.graph.replay()
        return self.loss.clone()


class GraphedStep:
    """A step that runs as it is until it has met a shape, and is replayed from then on.

    One that makes the host wait for the GPU cannot be captured, and so always runs as it is.
    """

    def __init__(self, step: Step, parameters: Iterable[nn.Parameter]) -> None:
        self.step = step
        self.parameters = list(parameters)
        self.gradients: dict[nn.Parameter, Tensor] = {}  # every graph adds to these
        self.captures: dict[tuple, Capture] = {}
        self.pool = torch.cuda.graph_pool_handle()  # one step runs at a time, so they all share their memory

    def __call__(self, batch: Batch) -> Tensor:
        self._restore_gradients()
        shapes = tuple((name, value.shape, value.dtype) for name, value in batch.items())
        if shapes in self.captures:
            return self.captures[shapes].replay(batch)
        with static_shapes():
            loss, has_waited = self._watched(batch)
            self.gradients = {one: one.grad for one in self.parameters if one.grad is not None}
            if not has_waited:
                self.captures[shapes] = self._captured(batch)
        return loss

    def _restore_gradients(self) -> None:
        """`Trainer` has set them to None if it has updated the weights."""
        dropped = {one: gradient for one, gradient in self.gradients.items() if one.grad is None}
        if dropped:
            torch._foreach_zero_(list(dropped.values()))
        for parameter, gradient in dropped.items():
            parameter.grad = gradient

    def _watched(self, batch: Batch) -> tuple[Tensor, bool]:
        """The step's loss, and whether the host waited for the GPU."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", SYNCHRONIZING)
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self.step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        others = [one for one in caught if SYNCHRONIZING not in str(one.message)]
        for one in others:
            warnings.showwarning(one.message, one.category, one.filename, one.lineno)
        return loss, len(others) < len(caught)

    def _captured(self, batch: Batch) -> Capture:
        """Capturing runs nothing. The loader's thread goes on pinning memory meanwhile, which is why it is local."""
        graph = torch.cuda.CUDAGraph()
        own = {name: value.clone() for name, value in batch.items()}
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            return Capture(graph, own, self.step(own))
