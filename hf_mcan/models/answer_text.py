"""What the answers' own text says about them. It needs image and text vectors from one space, as SigLIP's are."""

import torch
from torch import Tensor, nn

from .layers import unit_length

MIN_SPREAD = 0.01
GATE_RATE = 0.3  # keeps the gate, which has a value for each feature, from learning faster than the rest


class ZeroLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class AnswerText(nn.Module):
    """Adds to each logit the match of that answer's text vector with up to two others.

    One is a projection of the fused vector, through which like answers learn from each other. The other, the prior, is
    the whole image's vector, gated by the fused one: it can favour an answer that training hardly saw.
    """

    vectors: Tensor
    text_centre: Tensor
    image_centre: Tensor
    spread: Tensor

    def __init__(self, fused_size: int, width: int, answers: int, projection: bool, prior: bool) -> None:
        super().__init__()
        self.projection = ZeroLinear(fused_size, width, bias=False) if projection else None
        self.gate = ZeroLinear(fused_size, 1, bias=False) if prior else None
        if prior:
            self.feature_gate = ZeroLinear(fused_size, width, bias=False)
        self.register_buffer("vectors", torch.empty(answers, width))
        self.register_buffer("text_centre", torch.empty(width))
        self.register_buffer("image_centre", torch.empty(width))
        self.register_buffer("spread", torch.empty(()))

    def reset_parameters(self) -> None:
        for buffer in (self.vectors, self.text_centre, self.image_centre):
            nn.init.zeros_(buffer)
        nn.init.ones_(self.spread)

    def set_vectors(self, answers: Tensor, images: Tensor) -> None:
        """Take the answers' text vectors, and standardise their matches over a sample of whole-image vectors."""
        images = unit_length(images.float())
        self.text_centre.copy_(answers.mean(0))
        self.vectors.copy_(self.centred(answers))
        self.image_centre.copy_(images.mean(0))
        self.spread.copy_(((images - self.image_centre) @ self.vectors.T).std(correction=0).clamp(min=MIN_SPREAD))

    def centred(self, answers: Tensor) -> Tensor:
        return unit_length(answers - self.text_centre)

    def forward(
        self, fused: Tensor, features: Tensor, mask: Tensor | None, boxes: Tensor | None, image_index: Tensor | None
    ) -> Tensor:
        query = fused.new_zeros(1, self.vectors.shape[1]) if self.projection is None else self.projection(fused)
        if self.gate is not None and features.shape[1] > 0:
            image = self._whole_image(features, mask, boxes)
            gate = 1 + self.gate(fused) + GATE_RATE * self.feature_gate(fused)
            query = query + gate * (image if image_index is None else image[image_index])
        return query @ self.vectors.T

    def _whole_image(self, features: Tensor, mask: Tensor | None, boxes: Tensor | None) -> Tensor:
        """The region with the largest box, so that the order of regions does not matter."""
        if boxes is None:
            raise ValueError("This model finds the whole image among the regions by its box. Pass `visual_pos`.")
        area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
        real = torch.ones_like(area, dtype=torch.bool) if mask is None else mask.bool()
        whole = features[torch.arange(area.shape[0], device=area.device), area.masked_fill(~real, -1).argmax(1)]
        return (unit_length(whole.to(self.spread.dtype)) - self.image_centre) / self.spread * real.any(1, keepdim=True)
