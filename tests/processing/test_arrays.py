"""Pictures in memory: arrays, tensors and open files."""

import io
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import pipeline

import hf_mcan
from hf_mcan.processing.pictures import read_picture

QUESTION = "What colour is it?"
FORMS = {
    "floats": lambda pixels: pixels / 255,
    "floats to 255": lambda pixels: pixels.astype(np.float32),
    "16 bits": lambda pixels: pixels.astype(np.uint16) * 257,
    "64-bit integers": lambda pixels: pixels.astype(np.int64),
    "bands first": lambda pixels: pixels.transpose(2, 0, 1),
    "a tensor": lambda pixels: torch.tensor(pixels).permute(2, 0, 1),
    "a tensor of floats": lambda pixels: (torch.tensor(pixels).permute(2, 0, 1) / 255).requires_grad_(),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_an_array_is_the_picture_that_it_was_made_from(form, bands):
    pixels = np.random.default_rng(0).integers(40, 220, (9, 12, bands), dtype=np.uint8)
    np.testing.assert_array_equal(read_picture(FORMS[form](pixels)), np.broadcast_to(pixels, (9, 12, 3)))


@pytest.mark.parametrize("shape", [(2, 3, 9, 9), (9, 9, 8), (0, 9, 3)])
def test_any_other_array_is_refused_by_its_shape(shape):
    with pytest.raises(hf_mcan.InputError, match=rf"shape \({shape[0]}, "):
        read_picture(np.zeros(shape, np.uint8))


def test_files_and_tensors_are_answered_as_their_path_is(trained, picture):
    vqa = pipeline("vqa", model=str(trained))
    expected = vqa(picture, QUESTION)
    dataset = datasets.Dataset.from_list([{"image": Image.open(picture), "question": QUESTION}]).with_format("torch")
    assert vqa(dataset, num_workers=2) == [expected]
    with Path(picture).open("rb") as file:
        for image in (file, file, io.BytesIO(Path(picture).read_bytes()), dataset[0]["image"]):
            assert vqa(image, QUESTION) == expected
            assert hf_mcan.predict(vqa, [{"image": image, "question": QUESTION}])[0]["answer"] == "red"
