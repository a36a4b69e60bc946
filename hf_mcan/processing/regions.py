"""What a model gets of one picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from .errors import InputError

MAX_REGIONS = 4096


@dataclass(eq=False)
class Regions:
    """
    Args:
        features: (n, width).
        boxes: (n, 4) corners x1, y1, x2, y2, scaled to 0..1.
        grid: (rows, columns), if the regions are the cells of a grid, row by row.
        encoder: The identity of the encoder that made them.
        whole: The row that stands for the whole picture. By default, one that follows a grid's cells.
        patches: The picture, as the processor's question encoder has encoded it.
        digest: Of the picture, if the regions come from a store. The cache finds its questions' states by it.
    """

    features: np.ndarray
    boxes: np.ndarray | None = None
    grid: tuple[int, int] | None = None
    encoder: str | None = None
    whole: int | None = None
    patches: torch.Tensor | None = None
    digest: str | None = None

    def __post_init__(self) -> None:
        self.features = _as_floats(self.features)
        if self.features.ndim != 2:
            raise InputError(f"Region features must have the shape (regions, width), not {self.features.shape}.")
        if len(self.features) > MAX_REGIONS:
            raise InputError(f"An image has {len(self.features):,} regions; the limit is {MAX_REGIONS:,}.")
        if self.boxes is not None:
            self.boxes = _as_floats(self.boxes)
            if self.boxes.shape != (len(self.features), 4):
                raise InputError(
                    f"{len(self.features)} regions need as many boxes of 4 corners, not {self.boxes.shape}."
                )
        if self.whole is None and self.grid and len(self.features) == self.grid[0] * self.grid[1] + 1:
            self.whole = len(self.features) - 1
        if self.whole is not None and not 0 <= self.whole < len(self.features):
            raise InputError(f"The whole picture cannot be row {self.whole} of {len(self.features)} regions.")


@dataclass(eq=False)
class Pixels:
    """What takes the regions' place for a model that owns its whole image encoder: (size, size, 3) bytes."""

    rgb: np.ndarray
    encoder: str
    patches: torch.Tensor | None = None
    digest: str | None = None


def pad_regions(images: Sequence[Regions], most: int | None, dtype: type | None) -> dict[str, np.ndarray]:
    """A batch of the first `most` regions of each image. Without a `dtype`, the features keep their own."""
    widths = {image.features.shape[1] for image in images}
    if len(widths) > 1:
        raise InputError(f"The regions have different widths: {sorted(widths)}.")
    counts = np.array([len(image.features[:most]) for image in images])
    mask = np.arange(max(counts.max(), 1)) < counts[:, None]
    features = np.zeros((*mask.shape, widths.pop()), dtype or np.result_type(*{one.features.dtype for one in images}))
    for row, image, count in zip(features, images, counts, strict=True):
        row[:count] = image.features[:count]
    inputs = {"visual_feats": features, "visual_attention_mask": mask.astype(np.int64)}

    boxes = [image.boxes[:most] for image in images if image.boxes is not None]
    if len(boxes) == len(images):
        inputs["visual_pos"] = np.zeros((*mask.shape, 4), np.float32)
        inputs["visual_pos"][mask] = np.concatenate(boxes)
    wholes = [image.whole for image in images]
    if all(whole is not None and whole < count for whole, count in zip(wholes, counts, strict=True)):
        inputs["whole_region"] = np.array(wholes)
    return inputs


def as_regions(image: Regions | Pixels | np.ndarray | torch.Tensor) -> Regions:
    """A checkpoint's own code has its own `Regions` class, so this goes by the attribute and not by the type."""
    return cast(Regions, image) if hasattr(image, "features") else Regions(_as_floats(image))


def boxes_with_whole(grid: int) -> np.ndarray:
    return np.concatenate([grid_boxes(grid, grid), grid_boxes(1, 1)])


def grid_boxes(rows: int, columns: int) -> np.ndarray:
    top, left = np.divmod(np.arange(rows * columns), columns)
    return (np.stack([left, top, left + 1, top + 1], 1) / [columns, rows, columns, rows]).astype(np.float32)


def _as_floats(values: object) -> np.ndarray:
    array = values.detach().cpu().float().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    return array if array.dtype == np.float16 else array.astype(np.float32, copy=False)
