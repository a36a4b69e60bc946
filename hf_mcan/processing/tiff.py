"""TIFFs that Pillow misreads or cannot open: deep colour, floats, separate bands, and several pages."""

from types import ModuleType
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from .errors import InputError
from .pictures import ALPHA, PREMULTIPLIED, RGB, WHITE_IS_ZERO, Tag, check_bands, check_size, from_bands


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
