"""Reads a picture as a person sees it."""

import base64
import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import torch
from huggingface_hub import get_session
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2, TiffImageFile

from .errors import InputError

MAX_PIXELS = 120_000_000
SENSOR_DEPTHS = (8, 10, 12, 14, 16)

BASE64 = re.compile(r"(data:[^,]{0,100};base64,)?([A-Za-z0-9+/\r\n]{32,})={0,2}\s*")
LONGEST_PATH = 4096
HEAD_BYTES = 4096


Tag = ExifTags.Base


TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)
UNSPECIFIED, PREMULTIPLIED, ALPHA = range(3)  # what an extra band is
UNSIGNED, SIGNED, FLOAT = range(1, 4)
# The deep greys that Pillow reads rightly, by byte order.
PILLOWS_GREYS = {
    b"II": {(12, UNSIGNED), (16, UNSIGNED), (16, SIGNED), (32, SIGNED), (32, FLOAT)},
    b"MM": {(16, UNSIGNED)},
}


Picture = str | os.PathLike | bytes | BinaryIO | np.ndarray | torch.Tensor | Image.Image | dict  # as in a data set
Reader = Callable[[BinaryIO], Image.Image]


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


def read_picture(source: Picture | None, timeout: float | None = None, least_side: int | None = None) -> Image.Image:
    """Return an upright 8-bit RGB image from a path, URL, base64 text, bytes, open file, array or PIL image.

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
    if isinstance(source, np.ndarray | torch.Tensor):
        source = _from_array(source)
    if hasattr(source, "read"):
        source = _content_of(cast(BinaryIO, source))
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise InputError(
            f"An image is a path, a URL, bytes, a file, an array or a PIL image, not {type(source).__name__}."
        )
    try:
        if isinstance(source, Image.Image):
            return _as_seen(in_full(source))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
                picture = open_picture(stream)
                check_size(*picture.size)
                picture.draft(None, (least_side, least_side) if least_side else None)
                return _as_seen(picture)
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read the image {name}: too many pixels; the limit is {MAX_PIXELS:,}") from error
    except (OSError, ValueError, SyntaxError) as error:
        cause = "it is not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        cause = getattr(cause, "strerror", None) or cause  # which does not repeat the name
        raise InputError(f"Cannot read the image {name}: {cause}") from error


def _content_of(file: BinaryIO) -> bytes:
    """From its start, so that one file can be asked about twice."""
    if isinstance(file, io.TextIOBase):
        raise InputError('An image file must be opened as bytes, with the mode "rb".')
    if getattr(file, "seekable", bool)():
        file.seek(0)
    return file.read()


def _from_array(array: np.ndarray | torch.Tensor) -> Image.Image:
    """If either end could be the bands, a tensor has them first and NumPy's array last."""
    if isinstance(array, torch.Tensor):
        values = (array.float() if array.is_floating_point() else array).numpy(force=True)
    else:
        values = array
    ends = (0, 2) if isinstance(array, torch.Tensor) else (2, 0)
    bands = [axis for axis in ends if values.ndim == 3 and values.shape[axis] <= 4]
    if not values.size or values.dtype.kind not in "biuf" or not (bands or values.ndim == 2):
        raise InputError(
            f"An array of {values.dtype} with the shape {values.shape} is not a picture. Give numbers by height and "
            "width, with up to four bands first or last."
        )
    if bands:
        values = np.moveaxis(values, bands[0], 2)
    check_size(values.shape[1], values.shape[0])
    if values.dtype.kind == "b":
        values = 255 * values.astype(np.uint8)
    if values.shape[2:] == (1,):
        values = values.repeat(3, 2)  # so that floats go from 0 to 1, as they do in colour
    return from_bands(values, has_alpha=values.shape[2:] in [(2,), (4,)])


def decoded_picture(text: str) -> bytes | None:
    """The bytes of a `data:` address or of base64 text, or None for anything that may be a path."""
    found = BASE64.fullmatch(text)
    if not found or (not found[1] and os.path.lexists(text)):
        return None
    digits = "".join(found[2].split())
    content = base64.b64decode(digits + "A" * (len(digits) % 4 == 1) + "==")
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


def needs_tifffile(head: bytes, stream: BinaryIO) -> bool:
    """Pillow reads the tags, so that a plain TIFF needs no other library."""
    if not head.startswith(TIFF_MARKS):
        return False
    if head.startswith(b"MM\0+"):  # Pillow takes a big-endian BigTIFF for a classic one
        return True
    try:
        tags = ImageFileDirectory_v2(head[:16] if head.startswith(b"II+") else head[:8])
        stream.seek(tags.next)
        tags.load(stream)
        return bool(tags.next) or not is_plain_page(tags)
    except Exception:  # tifffile will say what is wrong with it
        return True


def is_plain_page(tags: ImageFileDirectory_v2) -> bool:
    """Whether Pillow shows all that the page holds."""
    bands = tags.get(Tag.SamplesPerPixel, 1)
    bits = max(tags.get(Tag.BitsPerSample, [1]))
    number_kind = max(tags.get(Tag.SampleFormat, [UNSIGNED]))
    colours = tags.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO)
    extras = tags.get(Tag.ExtraSamples, ())
    if tags.get(Tag.Compression, 1) not in COMPRESSION_INFO:
        return False
    if bits > 8 or number_kind != UNSIGNED:
        return bands == 1 and colours == BLACK_IS_ZERO and (bits, number_kind) in PILLOWS_GREYS[tags.prefix]
    if bands > 1 and tags.get(Tag.PlanarConfiguration, 1) != 1:
        return False
    if colours in (WHITE_IS_ZERO, BLACK_IS_ZERO):
        return bands == 1 or (bands == 2 and colours == BLACK_IS_ZERO and extras == (ALPHA,))
    return bands <= 4 and UNSPECIFIED not in extras


def _starts_with(pattern: bytes) -> Callable[[bytes, BinaryIO], bool]:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda head, stream: bool(compiled.match(head))


class Format(NamedTuple):
    name: str
    owns: Callable[[bytes, BinaryIO], bool]  # given the file's first bytes, and the file
    revision: str = ""  # ends its pictures' digests. Change it with its reader, so that they are encoded again.


_GAP = rb"(?:\s|#[^\n]*\n)+"
_PPM_OF_16_BITS = (_GAP + rb"\d+") * 2 + _GAP + rb"65535\s"
_DEEP_JPEG_2000 = rb"(?:\0\0\0\x0cjP.*?)?\xff\x4f\xff\x51.{37}[^\x01][^\0-\x07]"  # several bands of over 8 bits
# The first that owns a file reads it. A DICOM file may begin as a TIFF does.
FORMATS = [
    Format("DICOM", _starts_with(rb".{128}DICM"), "+dicom2"),
    Format("HEIC", _starts_with(rb"(?!.{0,36}avif).{4}ftyp(?:hei|hev|mif1|msf1)")),
    Format("TIFF", needs_tifffile, "+tiff2"),
    Format("16-bit PNG", _starts_with(rb"\x89PNG.{20}\x10[^\0]"), "+png2"),
    Format("JPEG 2000", _starts_with(_DEEP_JPEG_2000), "+jp2"),
    Format("16-bit PPM", _starts_with(b"P6" + _PPM_OF_16_BITS), "+ppm2"),
    Format("16-bit SGI or text PPM", _starts_with(rb"\x01\xda.\x02|P3" + _PPM_OF_16_BITS), "+refused"),
]
# By a format's name. A checkpoint's own code has none, and so refuses what Pillow would misread.
READERS: dict[str, Reader] = {}


def register_reader(format: str, reader: Reader) -> None:
    READERS[format] = reader


def format_of(stream: BinaryIO) -> Format | None:
    """None for a file that is left to Pillow. The stream is left at its start."""
    stream.seek(0)
    head = stream.read(HEAD_BYTES)
    found = next((kind for kind in FORMATS if kind.owns(head, stream)), None)
    stream.seek(0)
    return found


def open_picture(stream: BinaryIO) -> Image.Image:
    kind = format_of(stream)
    if kind is None:
        return Image.open(stream)
    if kind.name not in READERS:
        advice = (
            "Save it as a PNG or a TIFF" if READERS else "Save it as an 8-bit PNG, or install hf_mcan and import it"
        )
        raise InputError(f"it is a {kind.name} file, which Pillow cannot read whole. {advice}")
    try:
        return READERS[kind.name](stream)
    except ImportError as error:
        raise InputError(f"it is a {kind.name} file, which needs {error}") from error
    except (InputError, Image.DecompressionBombError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(f"it is a {kind.name} file that cannot be decoded: {error}") from error


def in_full(picture: Image.Image) -> Image.Image:
    """A picture that Pillow has opened, read again from its file if Pillow drops a part of that file."""
    if picture.format not in ("PNG", "TIFF", "JPEG2000", "PPM", "SGI"):
        return picture
    is_partial_tiff = isinstance(picture, TiffImageFile) and not is_plain_page(picture.tag_v2)
    if picture.tell() > 0 and not is_partial_tiff:  # the caller has chosen a page
        return picture
    with _file_of(picture) as stream:
        if format_of(stream):
            whole = open_picture(stream)
            is_unread = bool(getattr(picture, "tile", None)) and picture.tell() == 0
            if is_unread or Image.open(stream).tobytes() == picture.tobytes():
                return whole
        elif not is_partial_tiff:
            return picture
    raise InputError(
        f"Pillow reads only a part of this {picture.format} file, and the picture has been changed or its file closed "
        "since. Give the file's path or bytes"
    )


@contextmanager
def _file_of(picture: Image.Image) -> Iterator[BinaryIO]:
    """It is empty if the file is gone."""
    # Once a PNG or a TIFF is loaded, as `datasets` gives it, only `_fp` still holds its bytes.
    stream = getattr(picture, "fp", None) or getattr(picture, "_fp", None)
    file = Path(os.fsdecode(getattr(picture, "filename", "")))
    if isinstance(stream, io.IOBase) and not stream.closed:
        yield cast(BinaryIO, stream)
    elif file.is_file():
        with file.open("rb") as reopened:
            yield reopened
    else:
        yield io.BytesIO()
