"""Questions and pictures inside other things: a second file, a wrapper, an archive or an upload."""

import json
import shutil
import unicodedata
from urllib.parse import quote

import datasets
import pytest
from helpers import write_table

import hf_mcan
from hf_mcan import InputError, load_examples

ASKED = [{"question": "Which?", "answer": "red"}, {"question": "Why?", "answer": "no"}]
ABOUT_ONE = [one | {"id": n, "image_id": 7} for n, one in enumerate(ASKED)]
FILES = {
    "coco": {"info": {}, "images": [{"id": 7, "file_name": "a.png"}], "annotations": ABOUT_ONE},
    "coco by id": {"images": {"7": "a.png"}, "annotations": {str(one["id"]): one for one in ABOUT_ONE}},
    "with a version": {"version": "1.0", "images": [{"file": "a.png", "questions": ASKED}]},
    "with a description": {"info": {"year": 2}, "count": 1, "items": [one | {"image": "a.png"} for one in ASKED]},
    "one picture": {"image": "a.png", "version": "1", "questions_and_answers": ASKED},
    "plain conversations": [{"image": "a.png", "conversations": ASKED}],
}


def read(examples):
    return [(row["image"].rpartition("/")[2], row["question"], row["answer"]) for row in examples]


@pytest.mark.parametrize("name", FILES)
def test_each_reads_as_the_plain_table_does(name, tmp_path):
    examples = load_examples(write_table(tmp_path / "a.json", FILES[name]))
    assert read(examples) == [("a.png", "Which?", "red"), ("a.png", "Why?", "no")]


def test_an_annotation_without_its_picture_is_named(tmp_path):
    with pytest.raises(InputError, match="annotation 0 has an image_id that is not"):
        load_examples(write_table(tmp_path / "a.json", FILES["coco"] | {"images": [{"id": 8, "file_name": "a.png"}]}))


def test_answers_in_a_second_file_and_inactive_records(tmp_path):
    stub = {"id": 0, "active": False}
    questions = {"questions": [stub, {"id": 1, "img_id": 4, "question": "Which?", "active": True}]}
    answers = {"answers": [stub, {"id": 9, "question_id": 1, "answer": "red", "active": True}]}
    files = write_table(tmp_path / "q.json", questions), write_table(tmp_path / "a.json", answers)
    [row] = load_examples(files[0], annotations=files[1])
    assert (row["image_id"], row["question"], row["answer"]) == ("4", "Which?", "red")


def test_two_files_and_cocos_style_as_people_saved_them(real_data):
    folder = real_data / "as-saved"
    rsvqa = load_examples(folder / "two-files/questions.json", annotations=folder / "two-files/answers.json")
    assert rsvqa["answer"][:] == ["yes", "yes"]
    assert load_examples(folder / "images-and-annotations/train.json")["answer"][:] == ["màu lục", "màu lam"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_zipped_imagefolder(trained, shapes, streaming, tmp_path):
    shutil.copytree(shapes / "images", tmp_path / "data/images", ignore=shutil.ignore_patterns("train-*"))
    (tmp_path / "data/metadata.csv").write_text((shapes / "test.csv").read_text().replace("image,", "file_name,", 1))
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "data")
    zipped = datasets.load_dataset("imagefolder", data_files=archive, split="train", streaming=streaming)
    assert hf_mcan.evaluate(trained, zipped)["accuracy"] == hf_mcan.evaluate(trained, shapes / "test.csv")["accuracy"]


def test_no_other_address_in_a_data_set_is_opened(trained, monkeypatch):
    monkeypatch.delattr("fsspec.open")
    rows = {"image": [{"bytes": None, "path": "zip://a.png::memory://a.zip"}], "question": ["Which?"]}
    with pytest.raises(InputError, match="No question has a usable image"):
        hf_mcan.predict(trained, datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()))


@pytest.mark.parametrize(("name", "uploaded"), [("my cat (1).png", "my_cat_1.png"), ("café.png", "café.png")])
def test_label_studios_uploads_are_found_under_their_first_names(name, uploaded, tmp_path):
    (tmp_path / "images").mkdir()
    file = tmp_path / "images" / unicodedata.normalize("NFD", name)
    file.touch()
    rows = [{"image": f"/data/upload/3/0a1b2c3d-{quote(uploaded)}", "question": "Which?"}]
    assert load_examples(rows, images=tmp_path / "images")["image"][:] == [str(file)]


def test_lists_in_another_order_are_remarked_on(picture, cli, tmp_path):
    rows = [{"image": picture, "question": "Which?", "answer": one} for one in ("pink; red", "red; pink", "red")]
    assert "'pink; red' and 'red; pink'" in cli(f"inspect {write_table(tmp_path / 'a.csv', rows)}")[1]


def test_a_cut_file_of_a_model_is_named(trained, picture, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model")
    (model / "tokenizer.json").write_text(json.dumps({"model": "cut"})[:-3])
    with pytest.raises(InputError, match="tokenizer.json, line 1"):
        hf_mcan.ask(model, picture, "Which?")
