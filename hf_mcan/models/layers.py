"""Small layers that several families share, the row layout that they work on, and the table of optional parts."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEVELS = 2**16

# These keep a kernel for each shape that they meet, and packing makes a new one in every batch.
PADDED_DEVICES = {"mps"}
BUCKETS = {"cuda": 16}  # attention pads its items to a multiple of this, so that it meets few shapes

# An optional part has a file of its own, which registers it. A checkpoint carries only the parts that it runs.
PARTS: dict[str, Callable] = {}

_STATIC_SHAPES = ContextVar("static_shapes", default=False)


class ModelInputError(ValueError):
    """A model or its pipeline cannot take what it was given."""


def register_part(name: str, part: Callable) -> None:
    PARTS[name] = part


def part(name: str) -> Callable:
    if name not in PARTS:
        raise ModelInputError(f"This checkpoint's own code has no {name}. Install hf_mcan, and import it.")
    return PARTS[name]


def dropout(states: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return states
    if states.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(states, rate)
    # Drawing is the slow part, so each 64-bit draw decides four values.
    draws = torch.empty(-(-states.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    highest_dropped = min(max(round(rate * LEVELS), 1), LEVELS - 1) - LEVELS // 2 - 1
    keep = draws[: states.numel()].clamp_(highest_dropped, highest_dropped + 1).sub_(highest_dropped)
    return states * keep.view(states.shape).to(states.dtype).div_(1 - rate)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def is_for_onnx() -> bool:
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


@contextmanager
def static_shapes() -> Iterator[None]:
    """A context in which no shape depends on the data, as a CUDA graph needs."""
    token = _STATIC_SHAPES.set(True)
    try:
        yield
    finally:
        _STATIC_SHAPES.reset(token)


def _keeps_padding(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return not is_for_onnx()
    return _STATIC_SHAPES.get() or device.type in PADDED_DEVICES


class Rows:
    """Moves between a padded batch, (batch, items, ...), and its rows, (rows, ...).

    Under `torch.compile` or `static_shapes`, and on `PADDED_DEVICES`, the rows include the padding.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask  # (batch, items); True where the item is real
        self.index: Tensor | None = None
        self._biases: dict[torch.dtype, Tensor] = {}
        self.keeps_padding = _keeps_padding(mask.device)
        if not self.keeps_padding:
            index = mask.flatten().nonzero()[:, 0]
            if is_for_onnx() or len(index) < mask.numel():
                self.index = index

    @cached_property
    def counts(self) -> list[int]:
        return self.mask.sum(1).tolist()

    @cached_property
    def _slots(self) -> Tensor:
        """For each item, its row counted from 1, or 0 for padding."""
        real = self.mask.flatten().long()
        return real.cumsum(0) * real

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index)

    def pad(self, rows: Tensor) -> Tensor:
        """Lay (rows, width) out as (batch, items, width), with zeros for padding."""
        batch, items = self.mask.shape
        if is_for_onnx():  # ONNX Runtime gathers several times faster than it scatters
            return F.pad(rows, (0, 0, 1, 0)).index_select(0, self._slots).view(batch, items, rows.shape[-1])
        if self.index is not None:
            padded = rows.new_zeros(batch * items, rows.shape[-1])
            padded[self.index] = rows
            return padded.view(batch, items, rows.shape[-1])
        padded = rows.reshape(batch, items, rows.shape[-1])
        return padded * self.mask[..., None] if self.keeps_padding else padded

    def mean(self, rows: Tensor) -> Tensor:
        """Over each example's real items: (rows, width) to (batch, width)."""
        return (self.pad(rows) / self.mask.sum(1)[:, None, None]).sum(1)

    def bucketed(self) -> "Rows":
        """The same rows, in a batch of a rounder size."""
        is_free = self.keeps_padding or self.mask.device.type not in BUCKETS
        return self if is_free else self._in_bucket

    @cached_property
    def _in_bucket(self) -> "Rows":
        return Rows(F.pad(self.mask, (0, -self.mask.shape[1] % BUCKETS[self.mask.device.type])))

    def for_attention(self, rows: Tensor) -> Tensor:
        """`pad` in one operation, for a reader that masks the padding: it repeats the row before."""
        return rows if self.index is None else rows.index_select(0, self._sources)

    @cached_property
    def _sources(self) -> Tensor:
        return (self.mask.flatten().long().cumsum(0) - 1).clamp(min=0)

    def bias(self, dtype: torch.dtype) -> Tensor:
        """The mask as attention adds it, (batch, 1, 1, items), made once for all the layers."""
        if dtype not in self._biases:
            zeros = torch.zeros_like(self.mask, dtype=dtype)
            self._biases[dtype] = zeros.masked_fill(~self.mask, torch.finfo(dtype).min)[:, None, None]
        return self._biases[dtype]

    def spread(self, per_example: Tensor) -> Tensor:
        """Give each row the vector of its example: (batch, width) to (rows, width)."""
        owners = torch.arange(self.mask.shape[0], device=self.mask.device)[:, None].expand_as(self.mask)
        return per_example.index_select(0, self.pack(owners))

    def softmax(self, scores: Tensor) -> Tensor:
        """Turn (rows, glimpses) scores into (batch, glimpses, items) weights over each example's real items."""
        return masked_softmax(self.pad(scores).transpose(1, 2), self.mask[:, None])

    def select(self, rows: Tensor, examples: Tensor | None) -> tuple[Tensor, "Rows"]:
        """Repeat or reorder whole examples."""
        if examples is None:
            return rows, self
        selected = Rows(self.mask[examples])
        return selected.pack(self.pad(rows)[examples]), selected


def masked_softmax(scores: Tensor, keep: Tensor) -> Tensor:
    # The type's own minimum neither overflows in fp16 nor gives NaN, as -1e9 and -inf do.
    return scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.dropout = Dropout(dropout)
        self.fc2 = nn.Linear(hidden, outputs)

    def forward(self, states: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.fc1(states).relu_()))


class AttentionPool(MLP):
    """Scores each item with an MLP, once for each glimpse, and sums the items by those scores."""

    def pool(self, keys: Tensor, values: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        weights = rows.softmax(self(keys))  # (batch, glimpses, items)
        return weights @ rows.pad(values), weights


class SampleLayerNorm(nn.LayerNorm):
    """MCAN's layer norm, which divides by the sample standard deviation, on PyTorch's fused kernel."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-12)

    def forward(self, input: Tensor) -> Tensor:
        bessel = math.sqrt(1 - 1 / self.normalized_shape[0])
        return F.layer_norm(input, self.normalized_shape, self.weight * bessel, self.bias, self.eps)


class WeightNormLinear(nn.Module):
    """A linear layer whose weight is one learned gain times a matrix of unit Frobenius norm."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.direction = nn.Parameter(torch.empty(outputs, inputs))
        self.gain = nn.Parameter(torch.empty(()))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def reset_parameters(self) -> None:
        bound = self.direction.shape[1] ** -0.5
        nn.init.uniform_(self.direction, -bound, bound)
        nn.init.constant_(self.gain, bound * math.sqrt(self.direction.numel() / 3))  # the expected norm
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    @property
    def weight(self) -> Tensor:
        return self.direction * (self.gain / self.direction.float().norm()).to(self.direction.dtype)

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weight, self.bias)


class LSTM(nn.LSTM):
    """One-way and batch first. It stays out of a CPU's autocast: oneDNN has no half-precision LSTM without AVX-512."""

    def forward(self, input: Tensor, hx: Any = None) -> Any:  # type: ignore[override]
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            return self._as_onnx_nodes(input, hx), None
        if not (input.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(input, hx)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.to(self.get_parameter("weight_ih_l0").dtype), hx)

    def _as_onnx_nodes(self, input: Tensor, hx: Any) -> Tensor:
        """The exporter would unroll it, and so fix the number of words."""
        states = input.transpose(0, 1)  # (words, batch, width)
        for layer in range(self.num_layers):
            named = (getattr(self, f"{kind}_{side}_l{layer}") for kind in ("weight", "bias") for side in ("ih", "hh"))
            from_input, from_state, *biases = (_in_onnx_order(one)[None] for one in named)
            initial = [None, *(one[layer : layer + 1] for one in hx)] if hx else []
            inputs = [states, from_input, from_state, torch.cat(biases, 1), *initial]
            shape = [states.shape[0], 1, states.shape[1], self.hidden_size]
            attributes: Any = {"hidden_size": self.hidden_size}
            states = torch.onnx.ops.symbolic("LSTM", inputs, attributes, dtype=input.dtype, shape=shape)[:, 0]
        return states.transpose(0, 1)


def _in_onnx_order(gates: Tensor) -> Tensor:
    size = gates.shape[0] // 4  # input, forget, cell and output
    return torch.cat([gates[:size], gates[3 * size :], gates[size : 3 * size]])


class ZeroLinear(nn.Linear):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class Standardizer(nn.Module):
    """Shifts and scales each feature by statistics of the training data."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.empty(width))
        self.register_buffer("std", torch.empty(width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.mean)
        nn.init.ones_(self.std)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


def with_rows(table: Tensor, row: Tensor, count: int) -> Tensor:
    """The table with `count` copies of `row` after it."""
    return torch.cat([table, row.expand(count, *table.shape[1:])]).detach()


@torch.no_grad()
def add_outputs(layer: nn.Linear | WeightNormLinear, weight: Tensor, bias: Tensor) -> None:
    """The other outputs do not move."""
    if isinstance(layer, WeightNormLinear):
        gain = layer.gain / layer.direction.norm()
        layer.direction = nn.Parameter(torch.cat([layer.direction, weight / gain]))
        layer.gain.copy_(gain * layer.direction.norm())
    else:
        layer.weight = nn.Parameter(torch.cat([layer.weight, weight]))
        layer.out_features += len(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.cat([layer.bias, bias]))


def sum_runs(states: Tensor, length: int) -> Tensor:
    """Sum each run of `length` neighbouring channels: (rows, width) to (rows, width / length)."""
    return states.view(states.shape[0], -1, length).sum(-1)


def unit_length(states: Tensor) -> Tensor:
    # In fp16 the usual epsilon rounds to zero, and a zero vector would give NaN.
    return F.normalize(states.float(), dim=-1).to(states.dtype)


def last_real(states: Tensor, mask: Tensor) -> Tensor:
    """Each question's state at its last real word: (batch, words, width) to (batch, width)."""
    return states[torch.arange(states.shape[0], device=states.device), mask.sum(1) - 1]


def fast_kernels(device: torch.device) -> AbstractContextManager:
    """A context for inference, in which the package may choose quicker kernels than PyTorch's."""
    return PARTS.get("kernels", nullcontext)(device)
