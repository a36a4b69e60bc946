import shutil

import numpy as np
import pytest
import torch
from helpers import make_encoder, tiny_processor
from PIL import Image
from transformers import AutoProcessor

import hf_mcan
from hf_mcan import ImageEncoder, MCANProcessor, Regions
from hf_mcan.processing.pictures import read_picture

GREY = np.linspace(0, 255, 24 * 40).reshape(24, 40).astype(np.uint8)


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("What's the man's T-shirt/hat?", "whats the mans t shirt hat"),
        ("图中有几只猫？", "图 中 有 几 只 猫"),
        ("これはCTですか。", "こ れ は ct で す か"),
        ("¿De qué color es?", "de qué color es"),
        ("Какого цвета кошка?", "какого цвета кошка"),
        ("यह क्या है?", "यह क्या है"),
        ("is [PAD] a word", "is [pad] a word"),
    ],
)
def test_questions_keep_their_words(question, words, tmp_path):
    MCANProcessor(hf_mcan.build_tokenizer([question])).save_pretrained(tmp_path)
    tokenizer = MCANProcessor.from_pretrained(tmp_path).tokenizer
    assert tokenizer.convert_ids_to_tokens(tokenizer(question).input_ids) == words.split()


def test_regions_are_padded_and_an_empty_question_is_still_ids():
    regions = [Regions(np.ones((2, 4)), np.full((2, 4), 0.5)), Regions(torch.zeros(0, 4), np.zeros((0, 4)))]
    inputs = tiny_processor()(regions=regions, text=["?", "?"], return_tensors="pt")
    assert inputs.input_ids.dtype == torch.int64 and inputs.attention_mask.tolist() == [[0], [0]]
    assert inputs.visual_attention_mask.tolist() == [[1, 1], [0, 0]] and inputs.visual_pos.sum() == 4


def test_a_long_question_is_refused_unless_a_paper_cuts_it_and_then_that_is_said_once():
    with pytest.raises(ValueError, match="70 tokens, and this model reads 64"):
        tiny_processor()(regions=np.ones((1, 4)), text="w1 " * 70)
    papers = hf_mcan.MCANProcessor(tiny_processor().tokenizer, max_question_length=14, cuts_questions=True)
    with pytest.warns(UserWarning, match="cut after 14 tokens") as said:
        for length in (20, 30):
            assert papers(regions=np.ones((1, 4)), text="w1 " * length).input_ids.shape == (1, 14)
    assert len(said) == 1
    with pytest.raises(ValueError, match="limit is 10,000"):
        tiny_processor()(regions=np.ones((1, 4)), text="w1 " * 5000)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"regions": [np.ones((1, 4))] * 2, "text": ["a"] * 3}, "3 questions for 2 images"),
        ({"regions": [np.ones((1, 4)), np.ones((1, 5))], "text": ["a"] * 2}, r"different widths: \[4, 5\]"),
        ({"regions": np.ones((5000, 1)), "text": "a"}, "limit is 4,096"),
        ({"images": Image.new("RGB", (4, 4)), "text": "a"}, "no image encoder"),
        ({"text": "a"}, "either `images` or `regions`"),
    ],
)
def test_bad_input_is_explained(inputs, message):
    with pytest.raises(ValueError, match=message):
        tiny_processor()(**inputs)


@pytest.mark.parametrize("kind", ["siglip", "dinov2", "resnet", "vit"])
@pytest.mark.parametrize("size", [32, 48])
def test_encoders_give_a_grid_and_the_whole_picture(kind, size, tmp_path):
    encoder = ImageEncoder.from_name(make_encoder(kind, tmp_path), grid=2, image_size=size)
    changed = GREY.copy()
    changed[:12, 20:] = 255 - changed[:12, 20:]
    before, after = tiny_processor(encoder).to_regions([GREY, changed])
    assert before.features.shape == (5, 16) and before.grid == (2, 2) and before.encoder == encoder.identity
    assert before.boxes[[1, 4]].tolist() == [[0.5, 0, 1, 0.5], [0, 0, 1, 1]]
    assert np.abs(before.features - after.features)[:4].sum(1).argmax() == 1


def test_a_local_encoder_is_copied_in_and_checked(tmp_path):
    processor = tiny_processor(make_encoder("siglip", tmp_path / "encoder"))
    expected = processor(images=GREY, text="w1").visual_feats
    processor.save_pretrained(tmp_path / "first")
    shutil.rmtree(tmp_path / "encoder")
    AutoProcessor.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert torch.equal(
        AutoProcessor.from_pretrained(tmp_path / "second")(images=GREY, text="w1").visual_feats, expected
    )
    assert str(tmp_path) not in "".join(file.read_text() for file in (tmp_path / "second").glob("*.json"))
    make_encoder("siglip", tmp_path / "second" / "image_encoder", seed=1)
    with pytest.raises(ValueError, match="has changed"):
        AutoProcessor.from_pretrained(tmp_path / "second")(images=GREY, text="w1")


def test_regions_from_another_encoder_are_refused(encoder):
    with pytest.raises(ValueError, match="trained on a local siglip.*come from other"):
        tiny_processor(encoder)(regions=Regions(np.ones((1, 16)), encoder="other"), text="w1")


def rotated():
    (exif := Image.Exif())[0x0112] = 6
    return Image.fromarray(np.rot90(GREY)), {"format": "PNG", "exif": exif}


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (Image.fromarray(GREY), {"format": "PNG"}),
        (Image.fromarray(GREY.astype(np.uint16) * 257), {"format": "PNG"}),
        (Image.fromarray((GREY / 255 * 4095).round().astype(np.uint16)), {"format": "TIFF"}),
        (Image.fromarray(GREY.astype(np.float32) / 255), {"format": "TIFF"}),
        (Image.fromarray(GREY).convert("CMYK"), {"format": "JPEG", "quality": 100}),
        (Image.fromarray(GREY).convert("P"), {"format": "GIF"}),
        (Image.fromarray(np.dstack([GREY * 0] * 3 + [255 - GREY])), {"format": "PNG"}),
        rotated(),
    ],
    ids=["grey", "16-bit", "12-in-16-bit", "float", "cmyk", "palette", "alpha", "exif"],
)
def test_pictures_are_read_as_a_person_sees_them(image, options, tmp_path):
    image.save(file := tmp_path / "whatever-it-is.jpg", **options)
    for source in (file, file.read_bytes(), Image.open(file)):
        assert np.abs(np.asarray(read_picture(source)) - np.dstack([GREY] * 3).astype(int)).max() <= 2


def test_unreadable_and_huge_pictures_are_named(tmp_path):
    Image.fromarray(GREY).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:70])
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    for name, cause in (("cut.png", "truncated"), ("huge.png", "limit is 120,000,000"), ("absent.png", "No such file")):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            read_picture(tmp_path / name)
