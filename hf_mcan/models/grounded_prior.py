"""A pretrained VQA model's opinion of each answer, as far as training finds it worth following."""

import torch
from torch import Tensor, nn

from .layers import ZeroLinear

FLOOR = -14.0  # below this log-probability, the differences are noise
LEAST_DOUBT = 0.01  # a stored reading is too coarse to tell a smaller one
FIRST_TRUST = 0.5
GATE_RATE = 0.1
KEPT_READINGS = 256


class GroundedPrior(nn.Module):
    """Adds to each logit how much likelier the grounder finds that answer here than it usually does.

    How common an answer is, the model learns from its own data. How far to trust the grounder depends on the question.
    """

    table: Tensor
    usual: Tensor
    sample: Tensor

    def __init__(self, fused_size: int, answers: int, width: int) -> None:
        super().__init__()
        self.trust = nn.Parameter(torch.empty(1))
        self.gate = ZeroLinear(fused_size, 1, bias=False)
        self.register_buffer("table", torch.empty(answers, width))
        self.register_buffer("usual", torch.empty(answers))
        self.register_buffer("sample", torch.empty(KEPT_READINGS, width))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.trust, FIRST_TRUST)
        for buffer in (self.table, self.usual, self.sample):
            nn.init.zeros_(buffer)

    def set_answers(self, table: Tensor, readings: Tensor) -> None:
        """Take the answers' rows, and their usual scores over a sample of readings."""
        self.table, self.usual = table.clone(), _usual(readings, table)
        self.sample.copy_(readings[torch.linspace(0, len(readings) - 1, KEPT_READINGS).round().long()])

    def add_answers(self, table: Tensor) -> None:
        table = table.to(self.table)
        self.table, self.usual = torch.cat([self.table, table]), torch.cat([self.usual, _usual(self.sample, table)])

    def forward(self, logits: Tensor, fused: Tensor, readings: Tensor, share: float) -> Tensor:
        """The new logits, of which `share` is the grounder's own. A reading of zeros stands for none."""
        opinion, is_read = _log_probabilities(readings, self.table), (readings != 0).any(1, keepdim=True)
        surprise = (opinion - self.usual) * is_read
        logits = logits + (self.trust + GATE_RATE * self.gate(fused)) * surprise.to(fused.dtype)
        if not share:
            return logits
        odds = opinion - (1 - opinion.exp()).clamp(min=LEAST_DOUBT).log()
        return logits + share * is_read * (odds.to(logits.dtype) - logits)


def _usual(readings: Tensor, table: Tensor) -> Tensor:
    return _log_probabilities(readings, table).exp().mean(0).log().to(table.dtype)


def _log_probabilities(readings: Tensor, table: Tensor) -> Tensor:
    with torch.autocast(readings.device.type, enabled=False):  # each is a small difference of large numbers
        return (readings.float() @ table.float().T).clamp(min=FLOOR)
