"""Pictures that Pillow cannot open by itself. Each needs an extra."""

import importlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from .errors import InputError

MAX_PIXELS = 120_000_000


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"it has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,}")


def _dicom(pydicom: Any, stream: BinaryIO) -> Image.Image:
    """As a viewer shows it: rescaled, through its first window or else over its range, and with bone white."""
    scan = pydicom.dcmread(stream)
    if not scan.get("Rows"):
        raise InputError("it is a DICOM file that holds no picture")
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise InputError(f"it is a DICOM file of {scan.NumberOfFrames} frames. Save the one that is asked about")
    check_size(scan.Columns, scan.Rows)
    values, kind = scan.pixel_array, scan.PhotometricInterpretation
    if not kind.startswith("MONOCHROME"):
        values = pydicom.pixels.apply_color_lut(values, scan) if kind == "PALETTE COLOR" else values
        return Image.fromarray((values >> 8 * (values.itemsize - 1)).astype(np.uint8))
    values = pydicom.pixels.apply_modality_lut(values, scan)
    if scan.get("WindowWidth") and scan.get("WindowCenter") is not None and "VOILUTSequence" not in scan:
        centre, width = (float(np.ravel(one)[0]) for one in (scan.WindowCenter, scan.WindowWidth))
        low, high = centre - width / 2, centre + width / 2 - 1
    else:
        values = pydicom.pixels.apply_voi_lut(values, scan)
        low, high = float(values.min()), float(values.max())
    shades = ((values.astype(np.float32) - low) / max(high - low, 1e-6)).clip(0, 1)
    return Image.fromarray((255 * (1 - shades if kind == "MONOCHROME1" else shades)).round().astype(np.uint8))


def _heic(heif: Any, stream: BinaryIO) -> Image.Image:
    check_size(*(picture := heif.open_heif(stream)).size)
    return picture.to_pillow()


class Format(NamedTuple):
    start: int
    marks: tuple[bytes, ...]
    module: str
    extra: str
    read: Callable[[Any, BinaryIO], Image.Image]


FORMATS = {
    "DICOM": Format(128, (b"DICM",), "pydicom", "dicom", _dicom),
    "HEIC": Format(4, (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1"), "pi_heif", "heic", _heic),
}


def open_picture(stream: BinaryIO) -> Image.Image:
    """These are asked first, since a DICOM file may begin as a TIFF does."""
    head = stream.read(256)
    stream.seek(0)
    for name, kind in FORMATS.items():
        if head.startswith(kind.marks, kind.start) and b"avif" not in head[:40]:
            try:
                return kind.read(importlib.import_module(kind.module), stream)
            except ImportError as error:
                raise InputError(
                    f"it is a {name} file, which needs the '{kind.extra}' extra: pip install '.[{kind.extra}]'"
                ) from error
            except InputError:
                raise
            except Exception as error:  # each library has errors of its own for a damaged file
                raise InputError(f"it is a {name} file that cannot be decoded: {error}") from error
    return Image.open(stream)
