"""Any backbone as one kind of module: pixels in, regions out."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .backbones import Backbone
from .errors import InputError
from .regions import boxes_with_whole


class GridEncoder(nn.Module):
    """The cells of a grid, row by row, and then one region for the whole image."""

    boxes: Tensor

    def __init__(self, model: nn.Module, backbone: Backbone, grid: int) -> None:
        super().__init__()
        self.model: Any = model
        self.backbone, self.grid = backbone, grid
        self.register_buffer("boxes", torch.from_numpy(boxes_with_whole(grid)))

    def keywords(self, size: int) -> dict[str, Any]:
        resized = self.backbone.interpolates and size != self.model.config.image_size
        return {"interpolate_pos_encoding": True} if resized else {}

    def tokens(self, pixel_values: Tensor) -> tuple[Tensor, int, Tensor | None]:
        """The (batch, tokens, width) states, how many come before the patches, and any pooled vector to be used."""
        size, pixel_values = int(pixel_values.shape[-1]), pixel_values.to(next(self.model.parameters()).dtype)
        try:
            states, pooled = self.backbone.run(self.model, pixel_values, **self.keywords(size))
        except (ValueError, AssertionError) as error:  # how `transformers` and timm refuse a size
            raise InputError(f"The encoder does not take pictures of {size} pixels: {error}") from error
        states, pooled = states.float(), pooled.float() if self.backbone.pooled and pooled is not None else None
        if states.ndim == 4:  # a convolutional map
            return states.flatten(2).transpose(1, 2), 0, pooled
        return states, self.backbone.leading(self.model, int(states.shape[1])), pooled

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the boxes."""
        features = grid_features(*self.tokens(pixel_values), self.grid)
        return features, self.boxes.expand(features.shape[0], -1, -1)


def grid_features(states: Tensor, leading: int, whole: Tensor | None, grid: int) -> Tensor:
    """From what `GridEncoder.tokens` gives."""
    patches = states[:, leading:]
    if whole is None:
        whole = states[:, 0] if leading else patches.mean(1)
    cells = cell_shares(int(patches.shape[1]), grid).to(patches) @ patches
    return torch.cat([cells, whole[:, None]], 1)


class FrozenBlocks(GridEncoder):
    """An encoder less its last blocks, which a model owns. It gives the states that enter them, with empty boxes."""

    def __init__(self, model: nn.Module, backbone: Backbone, grid: int, tuned_blocks: int) -> None:
        super().__init__(model, backbone, grid)
        del self.model.get_submodule(backbone.parts["blocks"])[-tuned_blocks:]
        for name in backbone.parts.keys() - {"blocks"}:
            self.model.set_submodule(backbone.parts[name], _Skipped())

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        states = self.tokens(pixel_values)[0]
        return states, states.new_zeros(states.shape[0], states.shape[1], 4)


class _Skipped(nn.Module):
    def forward(self, states: Tensor, *_: Any) -> Tensor:
        return states


@lru_cache
def _cell_shares(patches: int, grid: int) -> np.ndarray:
    if (side := math.isqrt(patches)) ** 2 != patches:
        raise InputError(f"The encoder gives {patches} patches, which do not make a square.")
    patch_edges, cell_edges = np.linspace(0, 1, side + 1), np.linspace(0, 1, grid + 1)[:, None]
    overlap = np.minimum(cell_edges[1:], patch_edges[1:]) - np.maximum(cell_edges[:-1], patch_edges[:-1])
    shares = overlap.clip(min=0) * grid
    return np.kron(shares, shares).astype(np.float32)


def cell_shares(patches: int, grid: int) -> Tensor:
    """(cells, patches): how much of each cell each patch covers."""
    return torch.tensor(_cell_shares(patches, grid))


class Normalizer(nn.Module):
    """(batch, size, size, 3) bytes to `pixel_values`."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() / 255 - self.mean) / self.std).permute(0, 3, 1, 2)


class PixelsToRegions(nn.Module):
    def __init__(self, normalizer: Normalizer, encoder: nn.Module) -> None:
        super().__init__()
        self.normalizer, self.encoder = normalizer, encoder

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(self.normalizer(pixels))
