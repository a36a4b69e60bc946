"""Small layers that several families share. They take plain sizes and know nothing of configs."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import Dropout
from .rows import Rows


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
        nn.init.zeros_(self.weight)


class Standardizer(nn.Module):
    """Shifts and scales each feature by statistics of the training images."""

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
