import hashlib
import sys

import numpy as np
import pydicom
import pytest
from helpers import tiny_processor, write_table
from PIL import Image

import hf_mcan
from hf_mcan import InputError
from hf_mcan.features.cache import cache_for
from hf_mcan.features.joining import QuestionReader
from hf_mcan.features.store import Origin
from hf_mcan.processing.pictures import read_picture


def dicom(file, values, kind="MONOCHROME2", dtype=np.uint16, **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(np.array(values, dtype), kind, 8 if dtype == np.uint8 else 12)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file


def lut(first, entries, bits=12):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    item.add_new("LUTData", "US", entries)
    return [item]


UNIT = {"RescaleSlope": 0.00025, "RescaleIntercept": 0, "WindowCenter": 0.5, "WindowWidth": 1}
WINDOW = {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [50.5, 9], "WindowWidth": [101, 9]}


@pytest.mark.parametrize(
    ("kind", "tags", "shown"),
    [
        ("MONOCHROME2", {}, [0, 65, 255]),
        ("MONOCHROME2", WINDOW, [0, 51, 255]),
        ("MONOCHROME1", WINDOW, [255, 204, 0]),
        ("MONOCHROME2", UNIT | {"VOILUTFunction": "LINEAR_EXACT"}, [0, 65, 255]),
        ("MONOCHROME2", UNIT | {"VOILUTFunction": "SIGMOID"}, [30, 70, 225]),
        ("MONOCHROME2", WINDOW | {"VOILUTSequence": lut(19, [819, 1638, 3276])}, [51, 102, 204]),
        ("MONOCHROME2", {"ModalityLUTSequence": lut(1019, [0, 400, 100], 16)}, [0, 255, 64]),
    ],
)
def test_a_scan_is_read_as_a_viewer_shows_it(kind, tags, shown, tmp_path):
    picture = read_picture(dicom(tmp_path / "IM001", [[0, 1020, 4000]], kind, **tags))
    assert np.asarray(picture)[0, :, 0].tolist() == shown


@pytest.mark.parametrize(("kind", "shown"), [("MONOCHROME2", [0, 0, 0, 51, 255]), ("MONOCHROME1", [0, 0, 255, 204, 0])])
def test_padding_is_black_and_takes_no_shades(kind, shown, tmp_path):
    padding = {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1990}
    picture = read_picture(dicom(tmp_path / "a.dcm", [[-2000, -1995, 0, 20, 100]], kind, np.int16, **padding))
    assert np.asarray(picture)[0, :, 0].tolist() == shown


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 16)])
def test_a_colour_scan_keeps_its_colours(dtype, scale, tmp_path):
    file = dicom(tmp_path / "a.dcm", np.array([[[200, 9, 9]] * 2]) * scale, "RGB", dtype)
    assert read_picture(file.read_bytes()).getpixel((0, 0)) == (200, 9, 9)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_palette_gives_its_colours(bits, tmp_path):
    tags = {}
    for colour, value in {"Red": 200, "Green": 9, "Blue": 9}.items():
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [2, 0, bits]
        tags[f"{colour}PaletteColorLookupTableData"] = np.array([0, value << bits - 8], "<u2").tobytes()
    picture = read_picture(dicom(tmp_path / "a.dcm", [[1, 0]], "PALETTE COLOR", np.uint8, **tags))
    assert picture.getpixel((0, 0)) == (200, 9, 9)


def test_features_from_an_earlier_reading_of_a_scan_are_not_reused(encoder, tmp_path):
    file = dicom(tmp_path / "a.dcm", [[0, 1020, 4000]], **UNIT, VOILUTFunction="LINEAR_EXACT")
    table = write_table(tmp_path / "a.csv", [{"image": file, "question": "Why?"}])
    made, digest = hf_mcan.ImageEncoder.from_name(encoder), hashlib.sha256(file.read_bytes()).hexdigest()[:32]
    stale = hf_mcan.Regions(np.zeros((1, 16)))
    cache_for(made.identity, hf_mcan.FeatureStore).add([(digest, stale, Origin(digest))])
    store = hf_mcan.FeatureStore.create(tmp_path / "store", made.identity, made.to_dict())
    store.add([("a", stale, Origin(digest, "../a.dcm"))])
    questions = QuestionReader({}).join(hf_mcan.load_examples(table), made)
    assert questions.first_regions().features.any() and questions.contents() == [digest]
    with pytest.raises(InputError, match="Extract it"):
        QuestionReader({"features": store.folder}).join(hf_mcan.load_examples(table), made)
    assert hf_mcan.extract(file, store.folder, encoder=encoder)["a"].features.any()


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


def test_floats_are_regions_unless_they_come_as_a_picture(encoder):
    processor, floats = tiny_processor(encoder), np.random.default_rng(0).random((30, 16), np.float32)
    as_picture = processor(Image.fromarray(floats), "w1").visual_feats
    assert processor(as_picture[0].numpy(), "w1").visual_feats.equal(as_picture)
    with pytest.raises(ValueError, match="give it as a PIL image"):
        processor(floats, "w1")
