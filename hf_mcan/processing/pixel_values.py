"""Turns decoded values of any depth into a picture of 8 bits a channel."""

import numpy as np
from PIL import Image

from .errors import InputError

MAX_PIXELS = 120_000_000
SENSOR_DEPTHS = (8, 10, 12, 14, 16)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"it has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,}")


def check_bands(bands: int, has_alpha: bool) -> None:
    if bands - has_alpha not in (1, 3):
        raise InputError(f"it has {bands} bands, and a picture has one or three. Save the three that are to be seen")


def from_bands(values: np.ndarray, has_alpha: bool = False, is_premultiplied: bool = False) -> Image.Image:
    """`values` is (height, width) or (height, width, bands). Any alpha is the last band."""
    values = np.atleast_3d(values)
    check_bands(values.shape[2], has_alpha)
    if not has_alpha:
        return _opaque(values)
    alpha = np.nan_to_num(values[..., -1])
    colours = np.where(alpha[..., None] > 0, values[..., :-1], 0)  # what is hidden must not decide the depth
    if alpha.dtype.kind == "f":
        full = max(float(alpha.max()), 1)
    else:
        full = _top_of_depth(max(float(alpha.max()), float(colours.max())))
    bands = [*_opaque(colours).convert("RGB").split(), _scaled(alpha.astype(np.float32), 0, full)]
    return Image.merge("RGBa" if is_premultiplied else "RGBA", bands).convert("RGBA")


def _opaque(values: np.ndarray) -> Image.Image:
    """Pillow would clip at 255. All the bands share one scale, which keeps the hues."""
    is_colour = values.shape[2] == 3
    is_integer = values.dtype.kind in "iu"
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low = float(values.min())
    high = float(values.max())
    if low >= 0 and is_integer and high < 2**16:
        return _scaled(values, 0, _top_of_depth(high))
    if low >= 0 and is_colour:
        holds_counts = high > 1 and np.array_equal(values, values.round())
        return _scaled(values, 0, _top_of_depth(high) if holds_counts else max(high, 1))
    return _scaled(values, low, high)


def _top_of_depth(highest: float) -> float:
    """Sensors often fill only 10 to 14 of 16 bits, so white is the top of the depth in use."""
    return next((2**depth - 1 for depth in SENSOR_DEPTHS if highest < 2**depth), highest)


def _scaled(values: np.ndarray, black: float, white: float) -> Image.Image:
    """In place, since a large picture's floats take gigabytes."""
    values -= black
    values *= 255 / (white - black or 1)
    shades = values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
    return Image.fromarray(shades[..., 0] if shades.shape[2:] == (1,) else shades)
