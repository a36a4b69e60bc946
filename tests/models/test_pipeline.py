import shutil

import datasets
import numpy as np
import pytest
import torch
from helpers import random_batch, tiny_model
from PIL import Image
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

COLOUR, IS_RED = "What colour is it?", "Is it red?"


@pytest.fixture
def vqa(trained):
    return pipeline("visual-question-answering", model=str(trained))


@pytest.fixture
def pictures(shapes):
    return [str(shapes / "images" / f"test-{colour}-1.png") for colour in ("red", "blue")]


def best(results):
    return [answers[0]["answer"] for answers in results]


@pytest.mark.parametrize("task", ["visual-question-answering", "vqa", "mcan-vqa"])
def test_every_task_name_needs_no_trust_flag(trained, picture, task):
    answers = pipeline(task, model=str(trained))(image=picture, question=COLOUR, top_k=3)
    assert [sorted(one) for one in answers] == [["answer", "score"]] * 3
    assert answers[0]["answer"] == "red" and answers[0]["score"] > answers[1]["score"] >= answers[2]["score"]


def test_single_forms(vqa, picture):
    expected = vqa(picture, COLOUR)
    assert vqa({"image": picture, "question": COLOUR}) == vqa(Image.open(picture), COLOUR) == expected
    assert len(expected) == len(vqa(picture, COLOUR, top_k=99)) == 5


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_list_forms(vqa, pictures, batch_size):
    pairs = [{"image": one, "question": COLOUR} for one in pictures]
    table = datasets.Dataset.from_list(pairs)
    for form in (pairs, (pair for pair in pairs), table):
        assert best(vqa(form, batch_size=batch_size)) == ["red", "blue"]
    for images in (pictures, KeyDataset(table, "image")):
        assert best(vqa(images, COLOUR, batch_size=batch_size)) == ["red", "blue"]
    assert best(vqa(pictures[1], [COLOUR, IS_RED], batch_size=batch_size)) == ["blue", "no"]
    assert best(vqa(pictures, [COLOUR, IS_RED], batch_size=batch_size)) == ["red", "blue", "yes", "no"]
    assert vqa([]) == []


def test_a_picture_is_encoded_once_for_all_its_questions_and_again_when_it_changes(vqa):
    encoded = []
    vqa.processor.encoder.network.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0])))
    picture = Image.new("RGB", (8, 8), (220, 30, 30))
    assert set(best(vqa(picture, [COLOUR] * 40) + [vqa(picture, COLOUR)])) == {"red"} and encoded == [1]
    picture.paste((30, 30, 220), (0, 0, 8, 8))
    assert vqa(picture, COLOUR)[0]["answer"] == "blue"


@pytest.mark.parametrize("arguments", [("a.png",), ({"image": "a.png"},), (None, COLOUR)])
def test_incomplete_calls_are_explained(vqa, arguments):
    with pytest.raises(ValueError, match="question"):
        vqa(*arguments)


def test_a_saved_pipeline_answers_the_same(vqa, picture, tmp_path):
    vqa.save_pretrained(tmp_path)
    assert pipeline("vqa", model=str(tmp_path))(picture, COLOUR) == vqa(picture, COLOUR)


def test_answers_are_ranked_on_logits_where_scores_tie():
    model = tiny_model("mcan")
    model.classifier.bias.data = torch.tensor([30.0, 90, 60, 0, 0, 0, 0])
    [answers, *_] = model.top_answers(model(**random_batch()).logits, 3)
    assert [(one["answer"], one["score"]) for one in answers] == [("LABEL_1", 1), ("LABEL_2", 1), ("LABEL_0", 1)]


@pytest.mark.parametrize("kind", [np.ones, torch.ones])
def test_an_array_of_floats_is_regions_and_never_a_grey_picture(vqa, picture, kind):
    [regions] = vqa.processor.to_regions([picture])
    assert vqa(regions.features.astype(np.float32), COLOUR, top_k=1)[0]["answer"] == "red"
    for count in (9, 36):
        with pytest.raises(ValueError, match=f"takes 10, not {count}"):
            vqa(kind((count, 16)), COLOUR)


def test_another_kind_of_model_is_refused_by_name(blip, tmp_path):
    folder = shutil.copytree(blip, tmp_path / "blip")
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "BlipImageProcessor"}')
    with pytest.raises(ValueError, match="BlipForQuestionAnswering is not one"):
        pipeline("visual-question-answering", model=str(folder))


def test_choices_that_would_tie_whatever_the_picture_are_refused(trained, fine_tuned, picture):
    for model, message in ((trained, "cannot tell the choices"), (fine_tuned, "cannot read the choice")):
        with pytest.raises(ValueError, match=message):
            pipeline("vqa", model=str(model))(picture, COLOUR, candidate_labels=["猫", "狗"])
