"""The counting module of Zhang, Hare and Prügel-Bennett (ICLR 2018), as BAN uses it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MOST_OBJECTS = 10
PIECES = 16


class Counter(nn.Module):
    """Counts the attended boxes, and counts boxes that overlap as one."""

    def __init__(self) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.empty(8, PIECES))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.slopes)

    def curve(self, index: int, values: Tensor) -> Tensor:
        """One of eight learned, monotone, piecewise linear maps of 0..1 onto itself."""
        rises = self.slopes[index].float().abs()
        progress = values[..., None] * PIECES - torch.arange(PIECES, device=values.device)
        # `where`, not `clamp`: on a corner, both neighbouring pieces would pass a gradient.
        covered = torch.where(progress >= 1, 1.0, progress.clamp(min=0))
        return (covered * rises).sum(-1) / rises.sum()

    def forward(self, logits: Tensor, boxes: Tensor, mask: Tensor) -> Tensor:
        """From (batch, regions) attention logits to a (batch, 11) soft one-hot count, scaled by its confidence."""
        # Ten more padded regions let `topk` work however few the real ones are.
        logits = F.pad(logits.float().masked_fill(~mask, -1e4), (0, MOST_OBJECTS), value=-1e4)
        logits, best = logits.topk(MOST_OBJECTS)
        real = F.pad(mask.float(), (0, MOST_OBJECTS)).gather(1, best)  # (batch, objects)
        boxes = F.pad(boxes.float(), (0, 0, 0, MOST_OBJECTS)).gather(1, best[..., None].expand(-1, -1, 4))
        real_pairs = real[:, :, None] * real[:, None]

        attention = logits.sigmoid()
        relevance = attention[:, :, None] * attention[:, None]
        distance = 1 - _intersection_over_union(boxes)
        edges = self.curve(3, relevance) * self.curve(4, distance)
        same_edges = self.curve(2, 1 - (edges[:, :, :, None] - edges[:, :, None]).abs()).prod(1)
        same_attention = self.curve(2, 1 - (attention[:, :, None] - attention[:, None]).abs())
        copies = (same_attention * same_edges * real_pairs).sum(2) + (1 - real)

        between = self.curve(0, relevance) * self.curve(1, distance) / (copies[:, :, None] * copies[:, None])
        squared = between.sum((1, 2)) + (self.curve(0, attention**2) / copies).sum(1)
        count = squared.clamp(min=1e-20).sqrt().clamp(max=MOST_OBJECTS)
        one_hot = (1 - (count[:, None] - torch.arange(MOST_OBJECTS + 1, device=count.device)).abs()).clamp(min=0)

        sure_of_attention = ((self.curve(5, attention) - 0.5).abs() * real).sum(1) / real.sum(1)
        sure_of_distance = ((self.curve(6, distance) - 0.5).abs() * real_pairs).sum((1, 2)) / real_pairs.sum((1, 2))
        return one_hot * self.curve(7, sure_of_attention + sure_of_distance)[:, None]


def _intersection_over_union(boxes: Tensor) -> Tensor:
    first = boxes[:, :, None]
    second = boxes[:, None]
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    overlap = sides.clamp(min=0).prod(-1)  # (batch, objects, objects)
    area = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)
    return overlap / (area[:, :, None] + area[:, None] - overlap).clamp(min=1e-12)  # the exporter drops a tiny addend
