"""Copies of a picture stay on one side of a score, and pictures that are only alike do not count as copies."""

import numpy as np
import pytest
from helpers import QUICK, write_table
from PIL import Image, ImageEnhance
from PIL.PngImagePlugin import PngInfo

import hf_mcan
from hf_mcan.features.joining import QuestionReader
from hf_mcan.training.holdout import hold_out

ORIGINALS = 12


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    """Rows about five files of each picture, whose answer is the picture's number."""
    folder, random, note = tmp_path_factory.mktemp("copied"), np.random.default_rng(0), PngInfo()
    note.add_text("Comment", "saved again")
    for number in range(ORIGINALS):
        picture = Image.fromarray(random.integers(0, 240, (6, 8, 3), np.uint8)).resize((200, 150))
        picture.save(folder / f"{number}-a.png")
        picture.save(folder / f"{number}-b.png", pnginfo=note)
        picture.save(folder / f"{number}-c.jpg", quality=50)
        picture.resize((90, 68)).save(folder / f"{number}-d.webp")
        ImageEnhance.Brightness(picture).enhance(1.1).save(folder / f"{number}-e.png")
    return [
        {"image": file, "question": "Which?", "answer": file.name.split("-")[0]} for file in sorted(folder.iterdir())
    ]


def read(table, encoder, group_by=None, **options):
    reader = QuestionReader(options)
    return reader.join(reader.examples(table, None, group_by), hf_mcan.ImageEncoder.from_name(encoder))


@pytest.mark.parametrize("extracted", [False, True])
def test_no_fold_parts_a_picture_from_its_copies(copied, encoder, extracted, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    options = {}
    if extracted:
        options["features"] = hf_mcan.extract(copied[0]["image"].parent, tmp_path / "store", encoder=encoder).folder
        copied = [{"image_id": row["image"].stem, "question": "Which?", "answer": row["answer"]} for row in copied]
    folds = hold_out(read(write_table(tmp_path / "a.csv", copied), encoder, **options), 0.25, None, 4)
    assert [len(validation) for _, validation in folds] == [15] * 4
    assert not any(set(one.columns["answer"]) & set(other.columns["answer"]) for one, other in folds)


def test_a_copy_filed_under_another_patient_joins_the_two(copied, encoder, tmp_path):
    table = write_table(tmp_path / "a.csv", [row | {"patient": place // 7} for place, row in enumerate(copied[:42])])
    assert len(set(read(table, encoder, "patient").groups())) == 2


def test_a_copy_in_the_validation_file_is_a_known_picture(copied, encoder, tmp_path):
    training = write_table(tmp_path / "a.csv", copied[:40:5])
    validation = write_table(tmp_path / "b.csv", copied[2::5])
    record = hf_mcan.train(training, tmp_path / "model", eval=validation, encoder=encoder, **QUICK | {"epochs": 0})
    assert record["scores"]["on_known_pictures"] == 8
    assert hf_mcan.evaluate(tmp_path / "model", validation)["on_known_pictures"] == 8


def test_pictures_of_one_colour_are_not_copies(shapes, encoder):
    assert len(set(read(shapes / "train.csv", encoder).groups())) == 36


def saved_often(copied, folder, pictures):
    """Twenty files of each picture, which differ in quality, size and brightness."""
    rows = []
    for row in copied[: 5 * pictures : 5]:
        for number in range(20):
            picture = Image.open(row["image"]).resize((200 - 4 * number, 150 - 3 * number))
            file = folder / f"{row['answer']}-{number}.jpg"
            ImageEnhance.Brightness(picture).enhance(1 + number % 3 / 50).save(file, quality=95 - 2 * number)
            rows.append(row | {"image": file})
    return write_table(folder / "a.csv", rows)


def test_many_copies_do_not_cross_the_hold_out_or_narrow_the_interval(copied, encoder, tmp_path):
    table = saved_often(copied, tmp_path, pictures=6)
    record = hf_mcan.train(table, tmp_path / "model", encoder=encoder, **QUICK | {"epochs": 4})
    assert record["scores"]["accuracy"] == 0 and record["scores"]["questions"] % 20 == 0
    low, high = hf_mcan.evaluate(tmp_path / "model", table)["interval_95"]
    assert high - low > 40


def test_copies_of_one_picture_leave_no_score(copied, encoder, tmp_path):
    table = saved_often(copied, tmp_path, pictures=1)
    assert hf_mcan.train(table, tmp_path / "model", encoder=encoder, **QUICK | {"epochs": 0})["scores"] is None


def test_a_fixed_cameras_pictures_can_still_be_held_out(copied, encoder, tmp_path):
    rows = []
    for number in range(60):
        picture = Image.open(copied[0]["image"])
        picture.paste("black", (3 * number, 70, 3 * number + 3, 73))
        picture.save(tmp_path / f"{number}.png")
        rows.append(copied[0] | {"image": f"{number}.png"})
    [(training, validation)] = hold_out(read(write_table(tmp_path / "a.csv", rows), encoder), 0.1, None)
    assert len(training) > len(validation) > 0
