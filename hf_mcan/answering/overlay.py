"""A heatmap on its picture, as the plot, the page and the report draw it."""

import numpy as np
from PIL import Image, ImageColor

COLOURS = ["#5b2a86", "#d7263d", "#ff8c1a", "#fff23a"]  # from little evidence to the most
LEGEND = f"linear-gradient(90deg, {', '.join(COLOURS)})"
OPACITY = 0.8
BACKGROUND = (40, 170)
CLEAR_FALL = 1.0  # of a logit; weaker evidence stays faint
FAINTEST = 0.15  # of the greatest heat; less gets no colour


def is_colourless(heat: np.ndarray) -> bool:
    return bool(heat.max() <= FAINTEST * CLEAR_FALL)


def resized(heat: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(heat.astype(np.float32)).resize(size, Image.Resampling.BICUBIC))


def overlay(picture: Image.Image, heat: np.ndarray, least: float = CLEAR_FALL) -> Image.Image:
    """The picture goes grey and loses its extremes, so that the colours show on dark and light ones alike.

    The last colour stands for the greatest heat, or for `least` if that is more.
    """
    share = (resized(heat, picture.size) / max(heat.max(), least, 1e-6)).clip(0, 1)[..., None]
    grey = np.interp(np.asarray(picture.convert("L")), (0, 255), BACKGROUND)[..., None]
    channels = np.array([ImageColor.getrgb(one) for one in COLOURS]).T
    colour = np.concatenate([np.interp(share, np.linspace(0, 1, len(COLOURS)), one) for one in channels], -1)
    opacity = OPACITY * np.interp(share, (FAINTEST, 0.6), (0, 1))
    return Image.fromarray((grey + opacity * (colour - np.mean(BACKGROUND))).clip(0, 255).astype(np.uint8))
