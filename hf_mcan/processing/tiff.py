"""TIFFs that Pillow misreads or cannot open: deep colour, floats, separate bands, and several pages."""

from types import ModuleType
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2

from .errors import InputError
from .pixel_values import check_bands, check_size, from_bands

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


def read_tiff(tifffile: ModuleType, stream: BinaryIO) -> Image.Image:
    with tifffile.TiffFile(stream, offset=0, name="picture") as file:
        # A pyramid's smaller levels and a thumbnail are the same picture again.
        pages = [page for page in file.pages if not (page.is_reduced or page.is_mask)] or [file.pages[0]]
        page = pages[0]
        count = max(len(pages), page.imagedepth, file.series[0].size // page.size)
        if count > 1:
            raise InputError(f"it is a TIFF file of {count:,} pages. Save the one that is asked about")
        check_size(page.imagewidth, page.imagelength)
        is_jpeg = page.compression.name == "JPEG" and page.photometric.name == "YCBCR"  # which decodes to RGB
        if page.bitspersample < 8 or (page.photometric > RGB and not is_jpeg):
            is_mixed = page.samplesperpixel == 1 or page.planarconfig == 1
            if page.index != 0 or not (is_mixed or page.bitspersample == 8):
                raise InputError(f"it is a TIFF file in {page.photometric.name} colours. Save it as RGB")
            return ImageOps.exif_transpose(Image.open(stream))  # palettes and inks use their whole range
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (PREMULTIPLIED, ALPHA)
        check_bands(page.samplesperpixel, has_alpha)
        values = page.asarray()
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        if values.dtype.kind == "c":
            raise InputError("it is a TIFF file of complex numbers. Save their magnitudes")
        if page.nodata < 0:  # a map's mark for no data, such as -9999, would take most of the range
            values = np.where(values == page.nodata, 0, values)
        picture = from_bands(values, has_alpha, PREMULTIPLIED in page.extrasamples)
        if page.photometric == WHITE_IS_ZERO:
            picture = _inverted(picture)
        picture.getexif()[Tag.Orientation] = int(page.tags.valueof(Tag.Orientation, 1))
        return picture


def _inverted(picture: Image.Image) -> Image.Image:
    inverted = ImageOps.invert(picture.convert("RGB"))
    if picture.mode == "RGBA":
        inverted.putalpha(picture.getchannel("A"))
    return inverted
