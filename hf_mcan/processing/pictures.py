"""Reads a picture as a person sees it."""

import base64
import io
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import get_session
from PIL import Image, ImageOps

from .errors import InputError
from .picture_formats import in_full, open_picture
from .pixel_values import MAX_PIXELS, check_size, from_bands
from .tiff import TIFF_MARKS

BASE64 = re.compile(r"(data:[^,]{0,100};base64,)?([A-Za-z0-9+/\r\n]{32,})={0,2}\s*")
LONGEST_PATH = 4096


def read_picture(source: Any, timeout: float | None = None, least_side: int | None = None) -> Image.Image:
    """Return an upright 8-bit RGB image from a path, URL, base64 text, bytes, array or PIL image.

    With `least_side`, a JPEG may be decoded at a reduced size that keeps so many pixels on each side.
    """
    if isinstance(source, str) and (content := decoded_picture(source)) is not None:
        source = content
    name = str(source)[:300] if isinstance(source, str | os.PathLike) else "in memory"
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or name
    if isinstance(source, dict):  # an undecoded image of a data set
        return read_picture(source.get("bytes") or source.get("path"), timeout, least_side)
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        try:
            source = get_session().get(source, timeout=timeout, follow_redirects=True).raise_for_status().content
        except Exception as error:  # the HTTP library, and so its errors, differ between versions of `huggingface_hub`
            raise InputError(f"Cannot download the image {name}: {error}") from error
    if isinstance(source, np.ndarray):
        source = Image.fromarray(source.astype(np.float32) if source.dtype.kind == "f" else source)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise InputError(f"An image is a path, a URL, bytes, an array or a PIL image, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _as_seen(in_full(source))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
                check_size(*(picture := open_picture(stream)).size)
                picture.draft(None, (least_side, least_side) if least_side else None)
                return _as_seen(picture)
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read the image {name}: too many pixels; the limit is {MAX_PIXELS:,}") from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = "it is not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        cause = getattr(cause, "strerror", None) or cause  # which does not repeat the name
        raise InputError(f"Cannot read the image {name}: {cause}") from error


def decoded_picture(text: str) -> bytes | None:
    """The bytes of a `data:` address or of base64 text, or None for anything that may be a path."""
    found = BASE64.fullmatch(text)
    if not found or (not found[1] and os.path.lexists(text)):
        return None
    content = base64.b64decode((digits := "".join(found[2].split())) + "A" * (len(digits) % 4 == 1) + "==")
    return content if found[1] or len(text) > LONGEST_PATH or suffix_of(content) else None


def suffix_of(content: bytes) -> str:
    """Such as ".png", or nothing for what Pillow does not know."""
    if content.startswith(TIFF_MARKS):  # Pillow opens only some kinds
        return ".tiff"
    try:
        return f".{Image.open(io.BytesIO(content)).format}".lower()
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""


def _as_seen(picture: Image.Image) -> Image.Image:
    check_size(*picture.size)
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        picture = from_bands(np.asarray(picture))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
