import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from hf_mcan.sharing.runner import _read

RED = np.full((6, 8, 3), (220, 20, 20), np.uint8)
DEEP_RED = RED.astype(np.uint16) * 16


def tiff(values, **options):
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


MISREAD = {
    "png": imagecodecs.png_encode(DEEP_RED),
    "ppm": b"P6 8 6\n# a comment\n65535\n" + DEEP_RED.astype(">u2").tobytes(),
    "jp2": imagecodecs.jpeg2k_encode(DEEP_RED),
    "tiff": tiff(DEEP_RED),
    "bands": tiff(DEEP_RED.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "pages": tiff(np.stack([RED, RED])),
}


@pytest.mark.parametrize("kind", MISREAD)
def test_the_runner_refuses_what_pillow_would_misread(kind, tmp_path):
    (file := tmp_path / "picture").write_bytes(MISREAD[kind])
    with Image.open(file) as loaded:
        loaded.load()
        for picture in (file, loaded, Image.open(io.BytesIO(MISREAD[kind]))):
            with pytest.raises(ValueError, match="8 bits a channel"):
                _read(picture, None)


@pytest.mark.parametrize("suffix", ["png", "ppm", "jp2", "tif", "bmp"])
def test_the_runner_reads_eight_bits(suffix, tmp_path):
    Image.fromarray(RED).save(file := tmp_path / f"picture.{suffix}")
    for picture in (file, Image.open(file), Image.fromarray(RED)):
        assert np.array_equal(_read(picture, 4), RED)
