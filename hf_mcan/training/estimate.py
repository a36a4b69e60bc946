"""About how long a run will take, from its arithmetic and this device's pace."""

import timeit

import torch

from ..processing.encoder import ImageEncoder
from .families import FAMILIES
from .recipe import Recipe

BASE_PICTURE = 35e9  # operations of a base-sized transformer at 224 pixels; any other encoder is taken for one
GROUNDED_QUESTION = 4e9
ROWS_FOR_A_WEIGHT = 15  # words or regions that pass through it, for each question
STEP_SECONDS, PICTURE_SECONDS = 0.015, 0.005  # spent outside the matrix products


def _pace(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a whole network, which are about half of those of one large product."""
    rows, weights = torch.ones(1024, 768, device=device, dtype=dtype), torch.ones(768, 768, device=device, dtype=dtype)
    return 1024 * 768**2 / min(timeit.repeat(lambda: (rows @ weights)[0, 0].item(), number=1, repeat=3))


def encoding_seconds(
    encoder: ImageEncoder | None, grounder: ImageEncoder | None, pictures: int, questions: int
) -> float:
    work = [(part, pictures * BASE_PICTURE * (part.image_size / 224) ** 2) for part in (encoder, grounder) if part]
    work += [(grounder, questions * GROUNDED_QUESTION)] if grounder else []
    return sum(operations / _pace(part.device, part.dtype) + pictures * PICTURE_SECONDS for part, operations in work)


def fitting_seconds(recipe: Recipe, questions: int, fits: int, device: torch.device) -> float:
    base_class = FAMILIES[recipe.model].model_class.base_class
    with torch.device("meta"):
        weights = base_class(
            base_class.config_class(**recipe.config | {"vocab_size": 1, "visual_feat_dim": 768})
        ).num_parameters()
    each = 6 * weights * ROWS_FOR_A_WEIGHT / _pace(device, torch.float32) + STEP_SECONDS / recipe.batch_size
    return fits * recipe.epochs * questions * each


def duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less"
    return f"about {seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"about {seconds / 3600:.0f} hours"
