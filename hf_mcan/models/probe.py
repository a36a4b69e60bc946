"""The third expert: kernel ridge regression from the frozen encoders' vectors to the answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .layers import unit_length

SCALES = (1.2, 0.6, 1.0)  # of the question's, the picture's and the grounder's vector in the kernel
COMPONENTS = 128
LINEAR_SCALE, RIDGE = 0.3, 0.5


class Probe(nn.Module):
    """A Gaussian kernel on the principal components, plus a linear one.

    Random Fourier features (Rahimi and Recht 2007) stand for the kernel, which would have to keep the training rows.
    """

    mean: Tensor
    frequencies: Tensor
    weight: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        (answers, *widths), frequencies = config.probe_shape, config.probe_frequencies
        self.widths, self.floor = widths, config.probe_floor
        self.register_buffer("mean", torch.zeros(sum(widths)))
        self.register_buffer("frequencies", torch.zeros(sum(widths), frequencies))
        self.register_buffer("weight", torch.zeros(2 * frequencies + sum(widths), answers))

    def fit(self, vectors: Sequence[Tensor], targets: Tensor) -> None:
        self.mean = torch.cat([one.mean(0) for one in vectors])
        inputs = self._centred(vectors)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            components = torch.pca_lowrank(inputs, min(COMPONENTS, *inputs.shape), center=False)[2]
            self.frequencies = components @ torch.randn(components.shape[1], self.frequencies.shape[1])
        features = self._features(inputs)
        kernel = features @ features.T + RIDGE * torch.eye(len(features))
        self.weight = features.T @ torch.cholesky_solve(targets, torch.linalg.cholesky(kernel))

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        """(batch, the first so many answers). The scores estimate probabilities, so the mix takes their logarithms."""
        scores = self._features(self._centred(vectors)) @ self.weight
        return scores if self.floor is None else (1 + scores.clamp(min=0) / self.floor).log()

    def _centred(self, vectors: Sequence[Tensor]) -> Tensor:
        parts = zip(SCALES, vectors, self.mean.split(self.widths), strict=False)
        return torch.cat([scale * unit_length(one.to(mean) - mean) for scale, one, mean in parts], 1)

    def _features(self, inputs: Tensor) -> Tensor:
        angles, scale = inputs @ self.frequencies, self.frequencies.shape[1] ** -0.5
        return torch.cat([scale * angles.cos(), scale * angles.sin(), LINEAR_SCALE * inputs], 1)
