"""What a comparison can be trusted for, and what every family can learn."""

import csv
import importlib.util
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, WIDTH, feature_task, random_batch, tiny_model, write_table

import hf_mcan
from hf_mcan.evaluation.comparison_tables import summary_rows
from hf_mcan.training import comparison


def imported(file):
    module = sys.modules[file.stem] = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location(file.stem, file)
    )
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("family", hf_mcan.FAMILIES)
def test_every_family_learns_what_needs_both_the_picture_and_the_question(family, tmp_path):
    """The picture has one of two things. Either side alone says yes half the time."""
    random, features, rows = np.random.default_rng(0), {}, []
    for image in range(160):
        features[image] = random.normal(size=(3, WIDTH))
        features[image][image % 3, image % 2] += 8
        asked = enumerate(("is there a cat", "is there a dog"))
        rows += [{"image_id": image, "question": text, "answer": str(kind == image % 2)} for kind, text in asked]
    settings = {
        "hidden_size": 32,
        "word_dim": 16,
        "feature_noise": 0,
        "holdout": 0.2,
        "final_fit": False,
        "question_only": False,
    }
    options = {"model": family, "text_encoder": "none", "epochs": 24, "batch_size": 32, "learning_rate": 0.004}
    record = hf_mcan.train(
        write_table(tmp_path / "a.jsonl", rows), tmp_path / "model", features=features, settings=settings, **options
    )
    assert record["scores"]["accuracy"] > 90 and record["scores"]["shuffled_accuracy"] < 75


@pytest.mark.parametrize("form", ["hiecoatt-parallel", "hiecoatt-alternating", "hiecoatt-max"])
@pytest.mark.parametrize(
    ("field", "flat_words", "flat_regions"),
    [
        ("question_attention", [0, 1, 2], []),
        ("image_attention", [], [0, 1, 2]),
        ("phrase_convolution", [], []),
        *((f"{name}_level_attention", [n], [n]) for n, name in enumerate(("word", "phrase", "question"))),
    ],
)
def test_an_ablation_flattens_just_its_own_attention(form, field, flat_words, flat_regions):
    model = tiny_model(form, **{field: False})
    output = model(**random_batch((5,), (4,)), output_attentions=True, output_hidden_states=True)
    for weights, flat in ((output.text_weights, flat_words), (output.visual_weights, flat_regions)):
        assert [level for level in range(3) if weights[0, level].std() == 0] == flat
    assert torch.equal(*output.text_hidden_states[:2]) == (field == "phrase_convolution")
    output.logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_scenes_are_seeded_and_their_answers_balanced(tmp_path):
    scenes = imported(ROOT / "examples" / "scenes.py")
    for name in "ab":
        scenes.generate(tmp_path / name, {"train": 3000})
    assert (tmp_path / "a/train.jsonl").read_text() == (tmp_path / "b/train.jsonl").read_text()
    examples, regions = hf_mcan.load_examples(tmp_path / "a/train.jsonl"), hf_mcan.load_regions(tmp_path / "a/features")
    assert len(regions) == 3000 and regions["train-0"].boxes.max() <= 1
    forms = [tuple(question.split()[:2]) for question in examples["question"][:]]
    for form in set(forms):
        counts = Counter(
            answer for own, answer in zip(forms, examples["answer"][:], strict=True) if own == form
        ).values()
        assert max(counts) < 1.6 * min(counts)
    scene = [
        scenes.Thing("red", "cube", 0.1, 0.9),
        scenes.Thing("blue", "ball", 0.8, 0.2),
        scenes.Thing("blue", "cone", 0.3, 0.9),
    ]
    asked = ["ball -", "red -", "ball -", "blue -", "red blue", "ball cone", "red ball", "red ball", "red -"]
    answers = [form[-1](scene, *names.split()) for form, names in zip(scenes.FORMS, asked, strict=True)]
    assert answers == ["blue", "left", "top", "2", "no", "yes", "yes", "no", "cone"]


def test_a_paired_interval_sees_a_small_steady_gain_and_not_one_that_seeds_explain():
    base = np.tile([0.0, 1.0], 200)
    gained = np.maximum(base, np.arange(400) < 24)
    runs = {"first": [base] * 2, "steady": [gained] * 2, "lucky": [np.ones(400), base * 0.5]}
    test = hf_mcan.features.joining.Questions(
        {"image_id": list(map(str, range(400))), "question_type": ["a", "b"] * 200}, {}
    )
    first, steady, lucky = summary_rows({name: [{"scores": one} for one in own] for name, own in runs.items()}, test)
    assert first["difference"] is None and 0 < steady["difference_low"] < steady["difference"] == 3
    assert lucky["difference_low"] < 0 < lucky["difference"] and steady["by_type"]["a"]["accuracy"] == 6


def test_models_accumulate_and_changed_code_is_run_again(tmp_path, monkeypatch):
    source = (ROOT / "examples/gated_mcan/gated_mcan.py").read_text()
    (file := tmp_path / "changing.py").write_text(source)
    task, trained, train = feature_task(tmp_path, 8), [], comparison.train
    monkeypatch.setattr(
        comparison, "train", lambda *args, **kwargs: trained.append(args[1].parent.name) or train(*args, **kwargs)
    )

    def compare(*models, **options):
        trained.clear()
        shared = {"eval": task["data"], "output": tmp_path / "out", "seeds": 1, "epochs": 0, "text_encoder": "none"}
        return [row["model"] for row in hf_mcan.compare(**task, **shared, models=models, **options)][2:], trained

    with mock.patch.dict(
        hf_mcan.FAMILIES, {name: row for name, row in hf_mcan.FAMILIES.items() if name != "gated-mcan"}, clear=True
    ):
        imported(file)
        assert compare("butd") == (["butd"], ["question_only", "butd"])
        assert compare("gated-mcan") == (["butd", "gated-mcan"], ["gated-mcan"])
        file.write_text(f"{source}\n# changed")
        assert compare("butd") == (["butd", "gated-mcan"], ["gated-mcan"])
        assert compare(redo=["butd"]) == (["butd", "gated-mcan"], ["butd"])
    with (tmp_path / "out" / "questions.csv").open() as stream:
        ids = [row["question_id"] for row in csv.DictReader(stream) if row["model"] == "butd"]
    assert ids == hf_mcan.load_examples(task["data"])["question_id"][:]


def test_one_width_sets_the_others(tmp_path):
    settings = {"hidden_size": 16, "pool_size": 5, "holdout": 0}
    record = hf_mcan.train(
        **feature_task(tmp_path), output=tmp_path / "model", text_encoder="none", epochs=0, settings=settings
    )
    assert [record["plan"]["config"][name] for name in ("intermediate_size", "fused_size", "pool_size")] == [32, 32, 5]


def test_evaluate_writes_each_questions_result_under_its_own_id(trained, picture, tmp_path):
    rows = [
        {"qid": n, "image": picture, "question": "What colour is it?", "answer": one}
        for n, one in ((7, "red"), (8, "tan"))
    ]
    hf_mcan.evaluate(
        trained, data := write_table(tmp_path / "a.json", rows), results=tmp_path / "r.csv", report=tmp_path / "r.html"
    )
    with (tmp_path / "r.csv").open() as stream:
        assert [(row["question_id"], row["earned"]) for row in csv.DictReader(stream)] == [("7", "1.0"), ("8", "0.0")]
    assert [one["question_id"] for one in hf_mcan.predict(trained, data)] == hf_mcan.load_examples(data)["question_id"][
        :
    ]
    assert (
        hf_mcan.predict(trained, write_table(data, {"questions": rows}))[0]["question_id"] == 7
    )  # for VQA's evaluator
    assert "model on a.json" in (tmp_path / "r.html").read_text()
