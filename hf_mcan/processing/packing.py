"""A frozen bf16 network's weights in oneDNN's own layout, into which they would otherwise be copied on every call."""

import torch
from torch import Tensor, nn

USUAL_ROWS = 256  # a hint for the layout, which serves any number


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), USUAL_ROWS), layer.bias

    @property
    def weight(self) -> Tensor:
        """For the few architectures that reach into their layers."""
        return self.packed.to_dense()

    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


def with_packed_weights(network: nn.Module) -> nn.Module:
    """In place. It can then be neither trained, saved nor moved."""
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for name, layer in list(network.named_modules()):
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.bfloat16:
                network.set_submodule(name, _PackedLinear(layer))
    return network
