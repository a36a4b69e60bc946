"""Reads a picture as a person sees it."""

import io
import os
import warnings
from typing import Any

import numpy as np
from huggingface_hub import get_session
from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000
SENSOR_DEPTHS = (8, 10, 12, 14, 16)


def read_picture(source: Any, timeout: float | None = None) -> Image.Image:
    """Return an upright 8-bit RGB image from a path, URL, bytes, array or PIL image."""
    name = str(source) if isinstance(source, str | os.PathLike) else "in memory"
    if isinstance(source, dict):  # an undecoded image of a data set
        return read_picture(source.get("bytes") or source.get("path"), timeout)
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        source = get_session().get(source, timeout=timeout, follow_redirects=True).raise_for_status().content
    if isinstance(source, np.ndarray):
        source = Image.fromarray(source)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise ValueError(f"An image is a path, a URL, bytes, an array or a PIL image, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _as_seen(source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as picture:
                return _as_seen(picture)
    except Image.DecompressionBombError as error:
        raise ValueError(f"Cannot read the image {name}: too many pixels; the limit is {MAX_PIXELS:,}") from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = "it is not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"Cannot read the image {name}: {cause}") from error


def _as_seen(picture: Image.Image) -> Image.Image:
    if picture.width * picture.height > MAX_PIXELS:
        raise ValueError(f"it has {picture.width:,} x {picture.height:,} pixels; the limit is {MAX_PIXELS:,}")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(np.asarray(picture))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _to_eight_bits(values: np.ndarray) -> Image.Image:
    """Pillow would clip at 255. Scanners often fill only 10 to 14 of 16 bits, so scale by the depth in use."""
    is_integer = values.dtype.kind in "iu"
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if is_integer and low >= 0 and high < 2**16:
        low, high = 0, next(2**depth - 1 for depth in SENSOR_DEPTHS if high < 2**depth)
    values -= low
    values *= 255 / (high - low or 1)
    return Image.fromarray(values.round(out=values).astype(np.uint8))
