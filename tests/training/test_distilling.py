"""Pretraining on a teacher's scores."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers as hf
from helpers import LISTED, weights_of, write_table
from PIL import Image
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import hf_mcan
from hf_mcan.processing.blip_decoder import BlipGrounder
from hf_mcan.processing.grounder import Grounder
from hf_mcan.training import distilling
from hf_mcan.training.question_pool import QuestionPool

SMALL = {"hidden_size": 16, "intermediate_size": 16, "pool_size": 16, "batch_size": 32}


@pytest.fixture(autouse=True)
def few_answers(monkeypatch):
    monkeypatch.setattr(distilling, "common_answers", lambda: LISTED)


def test_the_student_comes_near_its_teacher(pretrained, blip, pool, shapes, picture, tmp_path):
    hf_mcan.distill(shapes / "images", pool, tmp_path, teacher=blip, epochs=0, settings=SMALL)
    teacher = Grounder.from_name(blip)
    questions = ["What colour is it?", "Is it red?"]
    states = teacher.encode_questions(teacher.encode_images([teacher.resize(Image.open(picture))]), questions)
    wanted = torch.tensor(teacher.score(states, LISTED)).softmax(1)

    def distance(folder):
        inputs = hf.AutoProcessor.from_pretrained(folder)(picture, questions)
        logits = hf.AutoModelForVisualQuestionAnswering.from_pretrained(folder)(**inputs).logits
        return (logits.softmax(1) - wanted).abs().sum()

    assert distance(pretrained) < distance(tmp_path) / 2


def test_it_is_stored_in_half_precision_and_loads_whole(pretrained):
    assert {one.dtype for one in load_file(pretrained / "model.safetensors").values()} == {torch.float16}
    model = hf.AutoModelForVisualQuestionAnswering.from_pretrained(pretrained)
    assert model.dtype == torch.float32 and model.config.answers == LISTED
    assert hf_mcan.saving.history.History.of(model, pretrained).is_distilled


def test_nothing_that_is_scored_is_trained_on(blip, pool, shapes, picture, tmp_path, cli):
    scored = write_table(tmp_path / "scored.csv", [{"image": picture, "question": "is it RED", "answer": "yes"}])
    settings = " ".join(f"--set {name}={value}" for name, value in SMALL.items())
    with mock.patch.object(distilling, "_train", return_value=[]) as train:
        status, out, _ = cli(f"distill {shapes}/images --pool {pool} --eval {scored} --teacher {blip} -o m {settings}")
    trained_on = train.call_args.args[3].columns
    assert status == 0 and "Its teacher" in out
    assert len(set(trained_on["image_id"])) == 47 and not any("test-red-0" in key for key in trained_on["image_id"])
    assert {text.rstrip("?") for text in trained_on["question"]} == {"What colour is it", "Is it blue", "What is it"}


def test_an_interrupted_run_goes_on_without_its_teacher(blip, pool, shapes, tmp_path, monkeypatch):
    options = {"teacher": blip, "epochs": 2, "settings": SMALL | {"checkpoint_steps": 2}}
    hf_mcan.distill(shapes / "images", pool, tmp_path / "whole", **options)
    steps = []

    def stop_at_the_fifth(*_):
        steps.append(1)
        if len(steps) == 5:
            raise KeyboardInterrupt

    for method in ("encode_questions", "score"):
        monkeypatch.setattr(BlipGrounder, method, None)
    with register_optimizer_step_post_hook(stop_at_the_fifth):
        with pytest.raises(KeyboardInterrupt):
            hf_mcan.distill(shapes / "images", pool, tmp_path / "resumed", **options)
        record = hf_mcan.distill(shapes / "images", pool, tmp_path / "resumed", resume=True, **options)
    assert len(steps) == record["history"][-1]["step"] + 1
    assert_close(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))
    assert str(tmp_path) not in json.dumps(record)


def test_a_picture_is_asked_its_own_questions_and_those_of_like_pictures():
    rows = [("1", "Is the zebra awake?", "yes"), ("2", "How many zebra stripes?", "9")]
    rows += [(str(n), f"Where is bus {n}?", "here") for n in range(3, 40)]
    asked = QuestionPool(*zip(*rows, strict=True)).questions_for("1", count=6)
    assert [text.rstrip("?") for text in asked[:2]] == ["Is the zebra awake", "How many zebra stripes"]


def test_an_answer_is_lent_to_the_likest_pictures_and_never_to_its_own():
    rows = [("1", "Is the zebra awake?", "yes"), ("2", "Which animal?", "zebra"), ("3", "How many zebra stripes?", "9")]
    rows += [(str(n), f"Where is bus {n}?", "here") for n in range(4, 40)]
    lent = QuestionPool(*zip(*rows, strict=True)).lent_to({"1", "3", "4", "5"}, 1)
    pictures = {question: picture for picture, question, _ in lent}
    assert pictures["Is the zebra awake?"] == "3" and pictures["Which animal?"] in "13"
    assert pictures["Where is bus 4?"] == "5"


def test_a_tiny_student_learns_the_pools_answers(tiny_preset, blip, shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(distilling.PRESETS, "tiny", tiny_preset)
    (folder := tmp_path / "images").mkdir()
    pictures = [shutil.copy(file, folder / f"{n}.png") for n, file in enumerate(sorted(shapes.glob("images/*"))[:12])]
    rows = [{"image_id": n, "question": "What is it?", "answer": "red blue"} for n in range(60)]
    options = {"teacher": blip, "preset": "tiny", "epochs": 10, "settings": SMALL | {"learning_rate": 0.01}}
    hf_mcan.distill(folder, write_table(tmp_path / "pool.csv", rows), tmp_path / "model", **options)
    assert hf_mcan.ask(tmp_path / "model", pictures[0], "What is it?")[0]["answer"] == "red blue"


def test_the_bilinear_pooling_is_idle_until_it_is_fine_tuned(pretrained, fine_tuned):
    folders = pretrained, hf_mcan.pretrained("mcan-base"), fine_tuned
    assert [bool(weights_of(one)["model.bilinear.merge.weight"].any()) for one in folders] == [False, False, True]
