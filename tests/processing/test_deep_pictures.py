"""Deep colour, bands and pages: each is read as a person sees it, or refused by name."""

import base64
import hashlib
import io

import datasets
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import hf_mcan
from hf_mcan import InputError
from hf_mcan.features.cache import cache_for, file_digest, hashes_of
from hf_mcan.features.copies import thumbnail, thumbnail_cache
from hf_mcan.features.joining import QuestionReader
from hf_mcan.processing.pictures import read_picture

CARD = np.full((6, 8, 3), (220, 20, 20), np.uint8)
CARD[0] = 255
DEEP = (CARD / 255 * 4095).round().astype(np.uint16)
ALPHA = np.full((6, 8, 1), 65535, np.uint16)
ALPHA[0] = 0
CUT_OUT = np.dstack([np.where(ALPHA, DEEP, 0), ALPHA])


def tiff(*pages, **options):
    with tifffile.TiffWriter(stream := io.BytesIO(), byteorder=options.pop("byteorder", None)) as writer:
        for page in pages:
            writer.write(page, **{"photometric": "rgb"} | options)
    return stream.getvalue()


def pyramid():
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        writer.write(CARD)
        writer.write(CARD[::2, ::2], subfiletype=1)
    return stream.getvalue()


def saved(picture, format):
    picture.save(stream := io.BytesIO(), format)
    return stream.getvalue()


PILLOW_OPENS = {
    "png": imagecodecs.png_encode(DEEP),
    "full-png": imagecodecs.png_encode(CARD.astype(np.uint16) * 257),
    "png-with-alpha": imagecodecs.png_encode(CUT_OUT),
    "tiff": tiff(DEEP, compression="lzw"),
    "big-endian": tiff(DEEP, byteorder=">"),
    "tiff-with-alpha": tiff(CUT_OUT, extrasamples=["unassalpha"]),
    "band-by-band": tiff(DEEP.transpose(2, 0, 1), planarconfig="separate"),
    "pyramid": pyramid(),
}
CARDS = PILLOW_OPENS | {
    "turned": tiff(np.rot90(DEEP), extratags=[(274, "H", 1, 6)]),
    "three-bands": tiff(DEEP, photometric="minisblack", planarconfig="contig"),
    "three-8-bit-bands": tiff(CARD.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
    "floats": tiff((CARD / 255).astype(np.float32)),
    "counts-as-floats": tiff(DEEP.astype(np.float64)),
    "signed": tiff(DEEP.astype(np.int16)),
    "jpeg-2000": imagecodecs.jpeg2k_encode(DEEP, reversible=True),
    "ppm": b"P6\n8 6\n65535\n" + DEEP.astype(">u2").tobytes(),
}


def assert_shows(source, expected):
    np.testing.assert_allclose(np.asarray(read_picture(source), int), expected, atol=1)


@pytest.mark.parametrize("kind", CARDS)
def test_a_red_card_is_red(kind, tmp_path):
    (file := tmp_path / "card").write_bytes(CARDS[kind])
    for source in (file, CARDS[kind], base64.b64encode(CARDS[kind]).decode()):
        assert_shows(source, CARD)


@pytest.mark.parametrize("kind", PILLOW_OPENS)
def test_a_red_card_that_pillow_has_opened_is_red(kind, tmp_path):
    (file := tmp_path / "card").write_bytes(CARDS[kind])
    with Image.open(file) as picture:
        assert_shows(picture, CARD)
        assert_shows(picture, CARD)
    for cell in ({"path": str(file), "bytes": None}, {"path": None, "bytes": CARDS[kind]}):
        assert_shows(datasets.Image().decode_example(cell), CARD)


def test_deep_greys_keep_their_shades():
    expected = CARD[..., [1, 1, 1]]
    assert_shows(imagecodecs.png_encode(np.dstack([DEEP[..., 1], np.full((6, 8), 4095, np.uint16)])), expected)
    assert_shows(tiff(4095 - DEEP[..., 1], photometric="miniswhite"), expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(np.dstack([DEEP] * 3)[..., :8], photometric="minisblack", planarconfig="contig"), "8 bands"),
        (tiff(np.zeros((5, 6, 8), np.uint8), photometric="minisblack", planarconfig="separate"), "5 bands"),
        (tiff(np.dstack([CARD, CARD[..., 0]]), extrasamples=["unspecified"]), "4 bands"),
        (tiff(CARD, CARD, CARD), "3 pages"),
        (tiff(np.zeros((7, 6, 8), np.uint16), photometric="minisblack"), "7 pages"),
        (CARDS["tiff"][:-20], "TIFF file that cannot be decoded"),
        (CARDS["png"][:60], "PNG file that cannot be decoded"),
        (b"P3 1 1 65535 3532 321 321", "16-bit SGI"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_one_picture_is_refused_by_name(content, cause, tmp_path):
    (file := tmp_path / "scan").write_bytes(content)
    with pytest.raises(InputError, match=f"scan: .*{cause}"):
        read_picture(file)


def test_an_opened_picture_is_never_swapped_for_another():
    stack = Image.open(io.BytesIO(tiff(CARD * 0, CARD)))
    with pytest.raises(InputError, match="2 pages"):
        read_picture(stack)
    stack.seek(1)
    assert_shows(stack, CARD)
    edited = Image.open(io.BytesIO(CARDS["png"]))
    edited.thumbnail((4, 4))
    with pytest.raises(InputError, match="has been changed"):
        read_picture(edited)


def test_pictures_that_pillow_reads_keep_their_cache_keys():
    plain = [saved(Image.fromarray(CARD), format) for format in ("JPEG", "PNG", "TIFF", "JPEG2000", "PPM")]
    plain += [saved(Image.fromarray(DEEP[..., 0]), format) for format in ("PNG", "TIFF")]
    assert list(map(file_digest, plain)) == [hashlib.sha256(one).hexdigest()[:32] for one in plain]


@pytest.mark.parametrize("kind", ["png", "band-by-band"])
def test_what_was_cached_from_a_misreading_is_not_reused(kind, encoder):
    made = hf_mcan.ImageEncoder.from_name(encoder)
    digest = hashlib.sha256(CARDS[kind]).hexdigest()[:32]
    name = str(hashes_of([digest])[0])
    cache_for(made.identity, hf_mcan.FeatureStore).add([(digest, hf_mcan.Regions(np.full((1, 16), 7.0)), None)])
    thumbnail_cache().add([(name, thumbnail(Image.new("RGB", (8, 6))), None)])
    examples = hf_mcan.load_examples([{"image": CARDS[kind], "question": "What colour is it?"}])
    assert (QuestionReader({}).join(examples, made).first_regions().features != 7).any()
    np.testing.assert_allclose(thumbnail_cache()[name], thumbnail(Image.fromarray(CARD)), atol=0.01)
