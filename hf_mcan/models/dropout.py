"""Dropout that is quick on a CPU, where PyTorch's own costs more than the matrix product beside it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEVELS = 2**16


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
