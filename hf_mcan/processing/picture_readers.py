"""Readers for the pictures that Pillow cannot open, or of which it would silently drop a part."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from .errors import InputError
from .pictures import Reader, check_bands, check_size, from_bands, register_reader
from .tiff import read_tiff


def _dicom(pydicom: ModuleType, stream: BinaryIO) -> Image.Image:
    """As the standard shows it: through the modality LUT, then the first VOI LUT or window, or else over its range."""
    scan = pydicom.dcmread(stream)
    if not scan.get("Rows"):
        raise InputError("it is a DICOM file that holds no picture")
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise InputError(f"it is a DICOM file of {scan.NumberOfFrames} frames. Save the one that is asked about")
    check_size(scan.Columns, scan.Rows)
    values = scan.pixel_array
    kind = scan.PhotometricInterpretation
    if not kind.startswith("MONOCHROME"):
        bits = scan.BitsStored
        if kind == "PALETTE COLOR":
            values = pydicom.pixels.apply_color_lut(values, scan)
            bits = scan.RedPaletteColorLookupTableDescriptor[2]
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
        window.WindowCenter = scan.WindowCenter
        window.WindowWidth = scan.WindowWidth
        window.VOILUTFunction = scan.get("VOILUTFunction") or "LINEAR"
        with np.errstate(over="ignore"):
            shades = pydicom.pixels.apply_windowing(values, window)
    else:
        real = (values if is_padding.all() else values[~is_padding]).astype(np.float32)
        shades = (values - real.min()) / (np.ptp(real) or 1)
    shades = np.where(is_padding, 0, 1 - shades if kind == "MONOCHROME1" else shades)
    return Image.fromarray((255 * shades.clip(0, 1)).round().astype(np.uint8))


def _heic(heif: ModuleType, stream: BinaryIO) -> Image.Image:
    picture = heif.open_heif(stream)
    check_size(*picture.size)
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


def _with(module: str, read: Callable[[ModuleType, BinaryIO], Image.Image], extra: str | None = None) -> Reader:
    """A reader that imports its library when it is first needed."""

    def read_with_library(stream: BinaryIO) -> Image.Image:
        try:
            return read(importlib.import_module(module), stream)
        except ImportError as error:
            needed = f"the '{extra}' extra: pip install '.[{extra}]'" if extra else f"{module}: pip install {module}"
            raise ImportError(needed) from error

    return read_with_library


register_reader("DICOM", _with("pydicom", _dicom, "dicom"))
register_reader("HEIC", _with("pi_heif", _heic, "heic"))
register_reader("TIFF", _with("tifffile", read_tiff))
register_reader("16-bit PNG", _with("imagecodecs", _png))
register_reader("JPEG 2000", _with("imagecodecs", _jpeg_2000))
register_reader("16-bit PPM", _with("numpy", _ppm))
