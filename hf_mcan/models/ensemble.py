"""The forward pass of a stored ensemble. Nothing fits one any more.

An ensemble adds up to three experts: the network, a pretrained VQA model called the grounder, and a probe.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, ProcessorMixin

from .configuration_vqa import VQAConfig
from .layers import ModelInputError, register_part, unit_length, with_rows

FLOOR = -14.0  # the lowest log-probability of the grounder's that counts
NO_CAP = 1e4
PROBE_SCALES = (1.2, 0.6, 1.0)  # of the question's, the picture's and the grounder's vector in the kernel
PROBE_LINEAR_SCALE = 0.3


class Mix(nn.Module):
    """z = bias + the weighted sum of the network's logits, the grounder's log-probabilities and the probe's scores."""

    network_weights: Tensor  # (answers,), and 0 for an answer that no label gave
    bias: Tensor  # (answers,)
    grounder_weight: Tensor
    probe_weight: Tensor
    new_weight: Tensor  # these two are for choices that the model does not list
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

    def make_learnable(self, answers: Sequence[int]) -> None:
        """Give the network a say in answers that were left to the grounder."""
        self.network_weights[list(answers)] = self.network_weights.max()

    def rescale(self, scale: float, shift: float) -> None:
        """All but the network's part, which its own weights take."""
        self.grounder_weight *= scale
        self.bias.mul_(scale).add_(shift)
        self.new_bias.mul_(scale).add_(shift)

    def undo(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        unmix(model, processor)

    @staticmethod
    def log_odds(z: Tensor) -> Tensor:
        """Logits whose sigmoids are the softmax of `z` and one more logit, of 0, for "none of these"."""
        log_p = F.pad(z, (0, 1)).log_softmax(1)[:, :-1]
        return log_p - (1 + 1e-6 - log_p.exp()).log()

    def forward(
        self,
        model: PreTrainedModel,
        logits: Tensor,
        words: Tensor,
        mask: Tensor,
        whole_image: Tensor | None,
        grounded: Tensor | None,
    ) -> Tensor:
        """`grounded` has the grounder's scores, and then its mean state."""
        config = model.config
        answers = logits.shape[1]
        scores = state = None
        if config.has_grounder:
            if grounded is None or grounded.shape[1] - answers != config.grounded_width - config.num_labels:
                raise ModelInputError(
                    f"This model needs its grounder's scores of its {answers:,} answers as `grounded_feats`. "
                    "Its processor gives them, from pictures."
                )
            scores = grounded[:, :answers]
            state = grounded[:, answers:]
        if model.probe is None:
            return self._weighted_sum(logits, scores, None)
        kept = torch.cat([torch.ones_like(mask[:, :1]), mask[:, 1:]], 1)[..., None]  # an empty question has one word
        question = (words * kept).sum(1) / kept.sum(1)
        return self._weighted_sum(logits, scores, model.probe([question, whole_image, state]))

    def _weighted_sum(self, logits: Tensor, grounded: Tensor | None, probed: Tensor | None) -> Tensor:
        unlisted = logits.shape[1] - len(self.bias)
        weights = with_rows(self.network_weights, self.new_weight, unlisted)
        z = weights * logits.float() + with_rows(self.bias, self.new_bias, unlisted)
        if grounded is not None:
            z = z + self.grounder_weight * grounded.float().clamp(min=FLOOR)
        if probed is not None:
            z = z + self.probe_weight * F.pad(probed.float(), (0, z.shape[1] - probed.shape[1]))
        return z if self.training else z - 0.9 * F.softplus(z - self.softcap)  # which would starve the gradients


class Probe(nn.Module):
    """Kernel ridge regression from the frozen encoders' vectors. Its tensors give its training rows away."""

    mean: Tensor
    frequencies: Tensor
    weight: Tensor

    def __init__(self, config: VQAConfig) -> None:
        super().__init__()
        answers, *self.widths = config.probe_shape or []
        self.floor = config.probe_floor
        width = sum(self.widths)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("frequencies", torch.zeros(width, config.probe_frequencies))
        self.register_buffer("weight", torch.zeros(2 * config.probe_frequencies + width, answers))

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        """(batch, the first so many answers)."""
        parts = zip(PROBE_SCALES, vectors, self.mean.split(self.widths), strict=False)
        inputs = torch.cat([scale * unit_length(one.to(mean) - mean) for scale, one, mean in parts], 1)
        angles = inputs @ self.frequencies
        scale = self.frequencies.shape[1] ** -0.5
        features = torch.cat([scale * angles.cos(), scale * angles.sin(), PROBE_LINEAR_SCALE * inputs], 1)
        scores = features @ self.weight
        return scores if self.floor is None else (1 + scores.clamp(min=0) / self.floor).log()


def drop_probe(model: PreTrainedModel, processor: ProcessorMixin) -> None:
    """In place. The other experts keep their weights, so the scores move."""
    model.probe = None
    model.config.probe_shape = None
    del model.mix.probe_weight
    if model.config.has_grounder and processor is not None:
        processor.question_encoder = replace(processor.question_encoder, gives_state=False)


@torch.no_grad()
def unmix(model: PreTrainedModel, processor: ProcessorMixin) -> None:
    """In place, make an ensemble as easy to fine-tune as one network: every answer learns, at the usual rate.

    The probe goes. A grounder stays, as a fixed term of the logits, since the network alone knows far less.
    """
    config = model.config
    mix = model.mix
    if mix is None:
        return
    processor.is_unmixed = True
    if model.probe is not None:
        drop_probe(model, processor)
    model.mix = None
    if not config.has_grounder:
        config.mix = None
        return
    model.rescale(float(mix.network_weights.max()))
    for rows in model.classifier.parameters():
        if rows.ndim:
            rows[mix.network_weights == 0] = 0
    mix.new_weight /= mix.network_weights.max()
    mix.network_weights.fill_(1)
    mix.softcap.fill_(NO_CAP)
    model.mix = mix
    if config.mix == "softmax":  # the logits are then z itself
        config.mix = "sigmoid"
        config.loss = "ce"


register_part("mix", Mix)
register_part("probe", Probe)
