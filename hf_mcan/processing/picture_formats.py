"""Pictures that Pillow cannot open by itself, or of which it would silently drop a part."""

import importlib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from .errors import InputError
from .pixel_values import check_bands, check_size, from_bands
from .tiff import is_plain_page, needs_tifffile, read_tiff

HEAD_BYTES = 4096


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


def _png(imagecodecs: ModuleType, stream: BinaryIO) -> Image.Image:
    shallow = Image.open(stream)
    check_size(*shallow.size)
    orientation = shallow.getexif().get(ExifTags.Base.Orientation, 1)
    stream.seek(0)
    values = imagecodecs.png_decode(stream.read())
    picture = from_bands(values, has_alpha=values.shape[2] in (2, 4))
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return picture


def _jpeg_2000(imagecodecs: ModuleType, stream: BinaryIO) -> Image.Image:
    content = stream.read()
    bands = content[content.index(b"\xff\x4f\xff\x51") + 41]
    has_alpha = bands in (2, 4)
    check_bands(bands, has_alpha)
    check_size(*Image.open(stream).size)
    return from_bands(imagecodecs.jpeg2k_decode(content, planar=False), has_alpha)


def _ppm(numpy: ModuleType, stream: BinaryIO) -> Image.Image:
    """After its header, the file is a bare array."""
    shallow = Image.open(stream)
    check_size(*shallow.size)
    stream.seek(shallow.tile[0].offset)
    values = numpy.frombuffer(stream.read(), ">u2", 3 * shallow.height * shallow.width)
    return from_bands(values.reshape(shallow.height, shallow.width, 3))


def _refuse(module: ModuleType, stream: BinaryIO) -> Image.Image:
    raise InputError("it has 16 bits a channel in a format of which only 8 can be read. Save it as a PNG or a TIFF")


def _starts_with(pattern: bytes) -> Callable[[bytes, BinaryIO], bool]:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda head, stream: bool(compiled.match(head))


class Format(NamedTuple):
    name: str
    owns: Callable[[bytes, BinaryIO], bool]  # given the file's first bytes, and the file
    module: str
    read: Callable[[ModuleType, BinaryIO], Image.Image]
    revision: str = ""  # ends its pictures' digests. Change it when `read` changes, so that they are encoded again.
    extra: str | None = None


_GAP = rb"(?:\s|#[^\n]*\n)+"
_PPM_OF_16_BITS = (_GAP + rb"\d+") * 2 + _GAP + rb"65535\s"
_DEEP_JPEG_2000 = rb"(?:\0\0\0\x0cjP.*?)?\xff\x4f\xff\x51.{37}[^\x01][^\0-\x07]"  # several bands of over 8 bits
# The first that owns a file reads it. A DICOM file may begin as a TIFF does.
FORMATS = [
    Format("DICOM", _starts_with(rb".{128}DICM"), "pydicom", _dicom, "+dicom2", "dicom"),
    Format("HEIC", _starts_with(rb"(?!.{0,36}avif).{4}ftyp(?:hei|hev|mif1|msf1)"), "pi_heif", _heic, extra="heic"),
    Format("TIFF", needs_tifffile, "tifffile", read_tiff, "+tiff2"),
    Format("16-bit PNG", _starts_with(rb"\x89PNG.{20}\x10[^\0]"), "imagecodecs", _png, "+png2"),
    Format("JPEG 2000", _starts_with(_DEEP_JPEG_2000), "imagecodecs", _jpeg_2000, "+jp2"),
    Format("16-bit PPM", _starts_with(b"P6" + _PPM_OF_16_BITS), "numpy", _ppm, "+ppm2"),
    Format("16-bit", _starts_with(rb"\x01\xda.\x02|P3" + _PPM_OF_16_BITS), "PIL", _refuse, "+refused"),  # SGI, text PPM
]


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
    try:
        return kind.read(importlib.import_module(kind.module), stream)
    except ImportError as error:
        needed = f"the '{kind.extra}' extra" if kind.extra else kind.module
        package = f"'.[{kind.extra}]'" if kind.extra else kind.module
        raise InputError(f"it is a {kind.name} file, which needs {needed}: pip install {package}") from error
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
