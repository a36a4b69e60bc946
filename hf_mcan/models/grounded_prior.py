"""A pretrained VQA model's opinion of each answer, as far as training finds it worth following."""

import torch
from torch import Tensor, nn

from .layers import ZeroLinear

FLOOR = -14.0  # below this log-probability, the differences are noise
FIRST_TRUST = 0.5
GATE_RATE = 0.1


class GroundedPrior(nn.Module):
    """Adds to each logit how much likelier the grounder finds that answer here than it usually does.

    How common an answer is, the model learns from its own data. How far to trust the grounder depends on the question.
    """

    table: Tensor
    usual: Tensor

    def __init__(self, fused_size: int, answers: int, width: int) -> None:
        super().__init__()
        self.trust = nn.Parameter(torch.empty(1))
        self.gate = ZeroLinear(fused_size, 1, bias=False)
        self.register_buffer("table", torch.empty(answers, width))
        self.register_buffer("usual", torch.empty(answers))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.trust, FIRST_TRUST)
        nn.init.zeros_(self.table)
        nn.init.zeros_(self.usual)

    def set_answers(self, table: Tensor, readings: Tensor, known: int = 0) -> None:
        """Take the rows of the answers after the first `known`, and their usual scores over a sample of readings."""
        usual = _log_probabilities(readings, table).exp().mean(0).log()
        self.table, self.usual = torch.cat([self.table[:known], table]), torch.cat([self.usual[:known], usual])

    def forward(self, fused: Tensor, readings: Tensor) -> Tensor:
        surprise = _log_probabilities(readings, self.table) - self.usual
        return (self.trust + GATE_RATE * self.gate(fused)) * surprise.to(fused.dtype)


def _log_probabilities(readings: Tensor, table: Tensor) -> Tensor:
    with torch.autocast(readings.device.type, enabled=False):  # each is a small difference of large numbers
        return (readings.float() @ table.float().T).clamp(min=FLOOR)
