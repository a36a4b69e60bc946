"""Pretrained vision models as one kind of module: pixels in, regions out."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, CLIPVisionModel, SiglipVisionModel

from .detector import Detector
from .pretrained import load_whole
from .regions import grid_boxes

VISION_TOWERS = {"siglip": SiglipVisionModel, "clip": CLIPVisionModel}
DETECTOR_SIZE = 512
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def _family(model_type: str) -> str:
    return model_type.removesuffix("_vision_model")


def native_settings(model_type: str, folder: Path, preprocessing: str | None) -> tuple[int, list[float], list[float]]:
    """The image size, mean and standard deviation that a model was trained with."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    settings = json.loads(Path(preprocessing).read_text(encoding="utf-8")) if preprocessing else {}
    config = config.get("vision_config", config)
    if not {"image_size", "patch_size", "num_channels"} & config.keys() and model_type != "detr":
        raise ValueError(f"The encoder is a {model_type!r} model, which does not take images.")
    size = settings.get("crop_size") or settings.get("size") or config.get("image_size", 224)
    size = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    mean, std = ([0.5] * 3, [0.5] * 3) if _family(model_type) == "siglip" else (IMAGENET_MEAN, IMAGENET_STD)
    return (
        DETECTOR_SIZE if model_type == "detr" else size,
        settings.get("image_mean", mean),
        settings.get("image_std", std),
    )


class GridEncoder(nn.Module):
    """The cells of a grid, row by row, and then one region for the whole image."""

    boxes: Tensor

    def __init__(self, name: str, model_type: str, grid: int, hub: dict[str, Any]) -> None:
        super().__init__()
        self.grid, self.family = grid, _family(model_type)
        self.model = load_whole(VISION_TOWERS.get(self.family, AutoModel), name, **hub)
        self.register_buffer("boxes", torch.from_numpy(np.concatenate([grid_boxes(grid, grid), grid_boxes(1, 1)])))

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        size = int(pixel_values.shape[-1])
        resizable = self.family in ("siglip", "clip", "vit") and size != self.model.config.image_size
        output = self.model(pixel_values=pixel_values, **({"interpolate_pos_encoding": True} if resizable else {}))
        states = output.last_hidden_state
        if states.ndim == 4:  # a convolutional map
            patches = states.flatten(2).transpose(1, 2)
        else:  # any class and register tokens come first
            patches = states[:, -(math.isqrt(int(states.shape[1])) ** 2) :]
        shares = _cell_shares(math.isqrt(int(patches.shape[1])), self.grid).to(patches.device)  # (cells, patches)
        if self.family == "siglip" and output.pooler_output is not None:
            whole = output.pooler_output
        else:
            whole = patches.mean(1) if states.shape[1] == patches.shape[1] or states.ndim == 4 else states[:, 0]
        features = torch.cat([shares @ patches, whole[:, None]], 1)
        return features, self.boxes.expand(features.shape[0], -1, -1)


def _cell_shares(side: int, grid: int) -> Tensor:
    """How much of each cell each patch covers."""
    patch_edges, cell_edges = np.linspace(0, 1, side + 1), np.linspace(0, 1, grid + 1)[:, None]
    overlap = np.minimum(cell_edges[1:], patch_edges[1:]) - np.maximum(cell_edges[:-1], patch_edges[:-1])
    shares = overlap.clip(min=0) * grid
    return torch.from_numpy(np.kron(shares, shares)).float()


class PixelsToRegions(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, model_type: str, grid: int | None, mean: list[float], std: list[float], hub: dict[str, Any]
    ) -> None:
        super().__init__()
        self.encoder = Detector(name, **hub) if grid is None else GridEncoder(name, model_type, grid, hub)
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(((pixels.float() / 255 - self.mean) / self.std).permute(0, 3, 1, 2))
