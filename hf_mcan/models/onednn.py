"""Large fp32 linear layers through oneDNN, on the processors where it beats PyTorch's default, MKL."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .layers import register_part

# AMD's processors with AVX-512; only AMD has SSE4a. On Intel's, the two libraries are level.
MKL_IS_SLOW = all(torch.cpu.get_capabilities().get(feature) for feature in ("sse4a", "avx512_f"))
LARGE = 10**8  # multiplications; a smaller product does not repay the kernel that oneDNN builds for each new shape


def fast_linear_layers(device: torch.device) -> AbstractContextManager:
    """A context for inference. It changes no layer, so hooks, adapters and quantisers work as ever."""
    if not MKL_IS_SLOW or device.type != "cpu" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return nullcontext()
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _OneDNN() if has_onednn and not torch.is_autocast_enabled("cpu") else nullcontext()


class _OneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        return (_linear if func is F.linear else func)(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = all(type(one) in (Tensor, nn.Parameter) and one.dtype == torch.float32 for one in (input, weight))
    if torch.is_grad_enabled() or not (is_plain and input.is_cpu) or input.numel() * len(weight) < LARGE:
        return F.linear(input, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # it has no gradient


register_part("kernels", fast_linear_layers)
