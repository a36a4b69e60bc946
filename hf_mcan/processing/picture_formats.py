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
    """As the standard shows it: through the modality LUT, then the first VOI LUT or window, or else over its range."""
    scan = pydicom.dcmread(stream)
    if not scan.get("Rows"):
        raise InputError("it is a DICOM file that holds no picture")
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise InputError(f"it is a DICOM file of {scan.NumberOfFrames} frames. Save the one that is asked about")
    check_size(scan.Columns, scan.Rows)
    values, kind = scan.pixel_array, scan.PhotometricInterpretation
    if not kind.startswith("MONOCHROME"):
        bits = scan.BitsStored
        if kind == "PALETTE COLOR":
            values, bits = pydicom.pixels.apply_color_lut(values, scan), scan.RedPaletteColorLookupTableDescriptor[2]
        return Image.fromarray((values >> max(bits - 8, int(values.max()).bit_length() - 8, 0)).astype(np.uint8))
    # Signed pixels' limits are often written as unsigned.
    limits = [one for one in (scan.get("PixelPaddingValue"), scan.get("PixelPaddingRangeLimit")) if one is not None]
    limits = np.array(limits).astype(values.dtype).tolist()
    is_padding = (values >= min(limits, default=1)) & (values <= max(limits, default=0))
    values = pydicom.pixels.apply_modality_lut(values, scan)
    if scan.get("VOILUTSequence"):
        top = 2 ** scan.VOILUTSequence[0].LUTDescriptor[2] - 1
        shades = pydicom.pixels.apply_voi_lut(values.round().astype(np.int64), scan) / top
    elif scan.get("WindowWidth") and scan.get("WindowCenter") is not None:
        window = pydicom.Dataset()  # of one bit, so that the result runs from 0 to 1
        window.update({"PhotometricInterpretation": kind, "BitsStored": 1, "PixelRepresentation": 0})
        window.WindowCenter, window.WindowWidth = scan.WindowCenter, scan.WindowWidth
        window.VOILUTFunction = scan.get("VOILUTFunction") or "LINEAR"
        with np.errstate(over="ignore"):
            shades = pydicom.pixels.apply_windowing(values, window)
    else:
        real = (values if is_padding.all() else values[~is_padding]).astype(np.float32)
        shades = (values - real.min()) / (np.ptp(real) or 1)
    shades = np.where(is_padding, 0, 1 - shades if kind == "MONOCHROME1" else shades)
    return Image.fromarray((255 * shades.clip(0, 1)).round().astype(np.uint8))


def _heic(heif: Any, stream: BinaryIO) -> Image.Image:
    check_size(*(picture := heif.open_heif(stream)).size)
    return picture.to_pillow()


class Format(NamedTuple):
    start: int
    marks: tuple[bytes, ...]
    module: str
    extra: str
    read: Callable[[Any, BinaryIO], Image.Image]
    revision: str = ""  # ends its pictures' digests. Change it when `read` changes, so that they are encoded again.


FORMATS = {
    "DICOM": Format(128, (b"DICM",), "pydicom", "dicom", _dicom, "+dicom2"),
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
