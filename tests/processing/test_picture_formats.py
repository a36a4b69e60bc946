import sys

import numpy as np
import pydicom
import pytest
from helpers import tiny_processor
from PIL import Image

from hf_mcan import InputError
from hf_mcan.processing.pictures import read_picture


def dicom(file, values, kind="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(np.array(values, np.uint8 if kind == "RGB" else np.uint16), kind, 8 if kind == "RGB" else 12)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file


WINDOW = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [50.5, 9], "WindowWidth": [101, 9]}


@pytest.mark.parametrize(
    ("kind", "tags", "shown"),
    [("MONOCHROME2", {}, [0, 65, 255]), ("MONOCHROME2", WINDOW, [0, 51, 255]), ("MONOCHROME1", WINDOW, [255, 204, 0])],
)
def test_a_scan_is_read_as_a_viewer_shows_it(kind, tags, shown, tmp_path):
    picture = read_picture(dicom(tmp_path / "IM001", [[0, 1020, 4000]], kind, **tags))
    assert np.asarray(picture)[0, :, 0].tolist() == shown


def test_a_colour_scan_keeps_its_colours(tmp_path):
    assert read_picture(dicom(tmp_path / "a.dcm", [[[200, 9, 9]] * 2], "RGB").read_bytes()).getpixel((0, 0)) == (
        200,
        9,
        9,
    )


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="DICOM file of 2 frames"):
        read_picture(file := dicom(tmp_path / "a.dcm", np.zeros((2, 4, 4))))
    with pytest.raises(InputError, match="HEIC file that cannot be decoded"):
        read_picture(b"\0\0\0\x18ftypheic" + bytes(40))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"DICOM file.*\[dicom\]"):
        read_picture(file)


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    Image.new("RGB", (4000, 2000)).save(file := tmp_path / "a.jpg")
    assert [read_picture(file, least_side=side).size for side in (None, 448)] == [(4000, 2000), (1000, 500)]


def test_floats_as_wide_as_a_region_are_still_a_picture(encoder):
    processor, floats = tiny_processor(encoder), np.random.default_rng(0).random((30, 16), np.float32)
    as_picture = processor(Image.fromarray(floats), "w1").visual_feats
    assert processor(floats, "w1").visual_feats.equal(as_picture)
    assert processor(as_picture[0].numpy(), "w1").visual_feats.equal(as_picture)
