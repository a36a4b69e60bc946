"""The record of one image's regions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

MAX_REGIONS = 4096


@dataclass(eq=False)
class Regions:
    """
    Args:
        features: (n, width).
        boxes: (n, 4) corners x1, y1, x2, y2, scaled to 0..1.
        grid: (rows, columns), if the regions are the cells of a grid, row by row. One further region may follow them,
            which stands for the whole image.
        encoder: The identity of the encoder that made them.
    """

    features: np.ndarray
    boxes: np.ndarray | None = None
    grid: tuple[int, int] | None = None
    encoder: str | None = None

    def __post_init__(self) -> None:
        self.features = _as_floats(self.features)
        if self.features.ndim != 2:
            raise ValueError(f"Region features must have the shape (regions, width), not {self.features.shape}.")
        if len(self.features) > MAX_REGIONS:
            raise ValueError(f"An image has {len(self.features):,} regions; the limit is {MAX_REGIONS:,}.")
        if self.boxes is not None:
            self.boxes = _as_floats(self.boxes)
            if self.boxes.shape != (len(self.features), 4):
                raise ValueError(
                    f"{len(self.features)} regions need as many boxes of 4 corners, not {self.boxes.shape}."
                )


def grid_boxes(rows: int, columns: int) -> np.ndarray:
    top, left = np.divmod(np.arange(rows * columns), columns)
    return (np.stack([left, top, left + 1, top + 1], 1) / [columns, rows, columns, rows]).astype(np.float32)


def _as_floats(values: Any) -> np.ndarray:
    array = values.detach().cpu().float().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    return array if array.dtype == np.float16 else array.astype(np.float32, copy=False)
