"""A frozen network's linear layers in oneDNN's own layout, into which they would otherwise be copied on every call."""

import math

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

USUAL_ROWS = 256  # a hint for the layout, which serves any number
WEIGHT_LEVELS = 63  # 8-bit weights overflow on processors without VNNI
INPUT_LEVELS = 127
ZERO_POINT = 128
CACHED_WEIGHTS = 2**17  # so many are quantised at a time, which keeps them in the processor's cache


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), USUAL_ROWS)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """For the few architectures that reach into their layers."""
        return self.packed.to_dense()

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


class _Int8Linear(nn.Module):
    """Each token has its own scale, so that one token's outliers do not coarsen the others."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        parts = map(_in_levels, weight.split(max(1, CACHED_WEIGHTS // layer.in_features)))
        levels, self.scales, sums = map(torch.cat, zip(*parts, strict=True))
        self.packed = torch.ops.onednn.qlinear_prepack(levels, [USUAL_ROWS, layer.in_features])
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.shift = -ZERO_POINT * sums * self.scales  # or oneDNN would sum the weights on every call
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach().clone()

    @property
    def weight(self) -> Tensor:
        """As for `_PackedLinear`."""
        return self.packed.to_dense().T * self.scales[:, None]

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        scales = row_scales(rows, INPUT_LEVELS)
        levels = (rows / scales).add_(ZERO_POINT + 0.5).to(torch.uint8)
        weights = self.packed, self.scales, self.zeros, self.shift
        product = torch.ops.onednn.qlinear_pointwise(levels, 1.0, 0, *weights, 1.0, 0, rows.dtype, "none", [], "")
        return torch.addcmul(self.bias, product, scales, out=product).unflatten(0, states.shape[:-1])


class _GELUBySigmoid(nn.Module):
    """`GELUTanh` by the identity 1 + tanh(x) = 2 sigmoid(2x), which takes under half of its time with AVX2."""

    def forward(self, states: Tensor) -> Tensor:
        slope = math.sqrt(8 / math.pi)
        inner = torch.addcmul(states.new_tensor(slope), states, states, value=0.044715 * slope).mul_(states)
        return inner.sigmoid_().mul_(states)


def _in_levels(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights in whole steps, and each row's step and sum."""
    scales = row_scales(weight, WEIGHT_LEVELS)
    levels = (weight / scales).round_()
    return levels.to(torch.int8), scales[:, 0], levels.sum(1)


def row_scales(rows: Tensor, levels: int) -> Tensor:
    """(rows, 1): the step at which each row's greatest size is `levels`."""
    return torch.maximum(rows.amax(1, True), -rows.amin(1, True)).clamp(min=1e-8) / levels


def has_int8(device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def with_packed_weights(network: nn.Module, int8: bool = False) -> nn.Module:
    """In place. It can then be neither trained, saved nor moved."""
    has_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            if int8:
                network.set_submodule(name, _Int8Linear(layer))
            elif has_bf16 and layer.weight.dtype == torch.bfloat16:
                network.set_submodule(name, _PackedLinear(layer))
        elif int8 and type(layer) is GELUTanh:
            network.set_submodule(name, _GELUBySigmoid())
    return network
