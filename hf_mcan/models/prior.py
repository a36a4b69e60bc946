"""A prior on the answers, from how well each one's text matches the image."""

import torch
from torch import Tensor, nn

from .layers import unit_length


class AnswerPrior(nn.Module):
    """Needs image and text vectors from one space, as SigLIP's are. The question decides how much the match counts."""

    vectors: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, fused_size: int, width: int, answers: int) -> None:
        super().__init__()
        self.gate_weight = nn.Parameter(torch.empty(fused_size))
        self.gate_bias = nn.Parameter(torch.empty(()))
        self.register_buffer("vectors", torch.empty(answers, width))
        self.register_buffer("centre", torch.empty(width))
        self.register_buffer("spread", torch.empty(()))

    def reset_parameters(self) -> None:
        for tensor in (self.gate_weight, self.vectors, self.centre):
            nn.init.zeros_(tensor)
        for tensor in (self.gate_bias, self.spread):
            nn.init.ones_(tensor)

    def set_vectors(self, answers: Tensor, images: Tensor) -> None:
        """Take the answers' text vectors, and standardise their matches over a sample of whole-image vectors."""
        images = unit_length(images.float())
        self.vectors.copy_(answers)
        self.centre.copy_(images.mean(0))
        self.spread.copy_(((images - self.centre) @ answers.T).std(correction=0).clamp(min=MIN_SPREAD))

    def forward(
        self, fused: Tensor, features: Tensor, mask: Tensor | None, boxes: Tensor | None, image_index: Tensor | None
    ) -> Tensor:
        if boxes is None:
            raise ValueError("This model finds the whole image among the regions by its box. Pass `visual_pos`.")
        if features.shape[1] == 0:
            return fused.new_zeros(())
        area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
        real = torch.ones_like(area, dtype=torch.bool) if mask is None else mask.bool()
        whole = features[torch.arange(area.shape[0], device=area.device), area.masked_fill(~real, -1).argmax(1)]
        image = (unit_length(whole.to(self.centre.dtype)) - self.centre) / self.spread * real.any(1, keepdim=True)
        gate = (fused * self.gate_weight).sum(-1, keepdim=True) + self.gate_bias
        return gate * (image if image_index is None else image[image_index]) @ self.vectors.T


MIN_SPREAD = 0.005
