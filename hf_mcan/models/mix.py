"""Where the experts meet: one rule weighs them, and calibrates the result."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import with_rows

FLOOR = -14.0  # below this log-probability, the differences are noise
NO_CAP = 1e4


class Mix(nn.Module):
    """z = bias + the weighted sum of the network's logits, the grounder's log-probabilities and the probe's scores.

    These are buffers, since the network overfits its training questions and they must be fitted on others.
    """

    network_weights: Tensor  # (answers,), and 0 for an answer that no label gave
    bias: Tensor  # (answers,)
    grounder_weight: Tensor
    probe_weight: Tensor
    new_weight: Tensor  # these two are for answers that are added later
    new_bias: Tensor
    softcap: Tensor  # above it, z rises at a tenth of its pace

    def __init__(self, answers: int, has_probe: bool = False) -> None:
        super().__init__()
        for name in ("network_weights", "bias"):
            self.register_buffer(name, torch.empty(answers))
        for name in ("grounder_weight", "new_weight", "new_bias", "softcap", *["probe_weight"] * has_probe):
            self.register_buffer(name, torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, buffer in self.named_buffers():
            nn.init.constant_(buffer, {"network_weights": 1, "new_weight": 1, "softcap": NO_CAP}.get(name, 0))

    def add_answers(self, count: int) -> None:
        self.network_weights = with_rows(self.network_weights, self.new_weight, count)
        self.bias = with_rows(self.bias, self.new_bias, count)

    def forward(self, logits: Tensor, grounded: Tensor | None, probed: Tensor | None) -> Tensor:
        z = self.network_weights * logits.float() + self.bias
        if grounded is not None:
            z = z + self.grounder_weight * grounded.float().clamp(min=FLOOR)
        if probed is not None:
            z = z + self.probe_weight * F.pad(probed.float(), (0, z.shape[1] - probed.shape[1]))
        return z if self.training else z - 0.9 * F.softplus(z - self.softcap)  # which would starve the gradients


def log_odds(z: Tensor) -> Tensor:
    """Logits whose sigmoids are the softmax of `z` and one more logit, of 0, for "none of these"."""
    log_p = F.pad(z, (0, 1)).log_softmax(1)[:, :-1]
    return log_p - (1 + 1e-6 - log_p.exp()).log()
