"""A user's own `Trainer`, and what people do next."""

import json
from pathlib import Path

import datasets
import pandas
import peft
import pytest
import torch
from helpers import feature_task, run_python, tiny_model, tiny_processor, weights_of
from mock_hub import TOKEN, running_hub
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoModelForVisualQuestionAnswering,
    AutoProcessor,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
    pipeline,
)

import hf_mcan
from hf_mcan import InputError
from hf_mcan.models.answers import CHOICE_BIAS
from hf_mcan.processing.backbones import PixelsToRegions
from hf_mcan.processing.blip import BlipQuestionEncoder

LORA = {"target_modules": ["qkv_proj", "q_proj", "kv_proj", "o_proj", "fc1", "fc2"], "modules_to_save": ["classifier"]}
SMALL = {"text_encoder": "none", "settings": {"hidden_size": 32, "word_dim": 16}}
SPLITS = ("train.csv", "test.csv")
FORMS = {
    "path": lambda table: table,
    "dicts": lambda table: hf_mcan.load_examples(table).select_columns(["image", "question", "answer"]).to_list(),
    "pictures": lambda table: [row | {"image": Image.open(row["image"])} for row in FORMS["dicts"](table)],
    "DataFrame": lambda table: pandas.DataFrame(FORMS["dicts"](table)),
    "ClassLabel": lambda table: datasets.Dataset.from_list(FORMS["pictures"](table)).class_encode_column("answer"),
}


@pytest.fixture
def nothing_is_encoded(monkeypatch):
    def forbid():
        for network, method in ((PixelsToRegions, "forward"), (BlipQuestionEncoder, "encode_questions")):
            monkeypatch.setattr(network, method, None)

    return forbid


@pytest.mark.parametrize("form", FORMS)
def test_the_librarys_own_trainer_and_arguments_are_all_that_it_takes(form, shapes, encoder, picture, tmp_path):
    training, validation = (FORMS[form](shapes / name) for name in ("train.csv", "test.csv"))
    parts = hf_mcan.prepare(training, eval=validation, encoder=encoder, **SMALL)
    trainer = Trainer(args=TrainingArguments(tmp_path, learning_rate=0.01, num_train_epochs=8), **parts)
    trainer.train()
    trainer.save_model()
    assert trainer.evaluate()["eval_accuracy"] == hf_mcan.evaluate(tmp_path, shapes / "test.csv")["accuracy"] > 90
    assert pipeline("visual-question-answering", model=str(tmp_path))(picture, "Is it red?")[0]["answer"] == "yes"


def test_the_recipe_and_the_mix_give_the_commands_model(shapes, tiny_presets, picture, tmp_path, nothing_is_encoded):
    options = {"eval": shapes / "test.csv", "epochs": 15, "learning_rate": 5e-3, "settings": {"question_only": False}}
    record = hf_mcan.train(shapes / "train.csv", tmp_path / "command", **options)
    expected = hf_mcan.ask(tmp_path / "command", picture, "Is it red?")[0]
    inputs = AutoProcessor.from_pretrained(tmp_path / "command")(picture, "Is it red?")

    nothing_is_encoded()
    parts = hf_mcan.prepare(shapes / "train.csv", **options)
    (trainer := Trainer(**parts.with_recipe(tmp_path / "script"))).train()
    assert parts.mix()["accuracy"] == trainer.evaluate()["eval_accuracy"] == record["scores"]["accuracy"]
    assert trainer.evaluate(parts.dataset(shapes / "train.csv"))["eval_accuracy"] > 90
    trainer.save_model()
    model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path / "script")
    [best] = model.top_answers(model(**inputs.to(model.device)).logits, 1)[0]
    assert best == expected | {"score": pytest.approx(expected["score"], abs=0.15)}

    row = hf_mcan.load_examples(shapes / "test.csv").map(AutoProcessor.from_pretrained(tmp_path / "script"))[1]
    assert_close(torch.tensor([row["text_feats"]]), inputs.text_feats, atol=0.05, rtol=0.01)


@pytest.mark.parametrize("start", ["pretrained", "fine_tuned"])
def test_ones_own_arguments_fine_tune_the_default(start, request, shapes, tmp_path):
    swapped = {"red": "pink", "green": "blue", "blue": "green", "yes": "no", "no": "yes"}
    data = [[row | {"answer": swapped[row["answer"]]} for row in FORMS["dicts"](shapes / name)] for name in SPLITS]
    parts = hf_mcan.prepare(data[0], eval=data[1], from_model=request.getfixturevalue(start))
    trainer = Trainer(args=TrainingArguments(tmp_path, learning_rate=0.01, num_train_epochs=15), **parts)
    assert trainer.evaluate()["eval_accuracy"] < 60
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] > 90


@pytest.mark.parametrize("steps", [{"max_steps": 30}, {}])
def test_the_learning_rate_rises_and_falls_in_every_run_whatever_its_length(steps, tmp_path):
    parts = hf_mcan.prepare(**feature_task(tmp_path), **SMALL, epochs=2, batch_size=4)
    trainer = Trainer(**parts.with_recipe(tmp_path / "out", logging_steps=1, eval_strategy="no", **steps))
    for _ in range(2):
        trainer.train()
        rates = [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]
        assert 0 < min(rates) == rates[-1] < max(rates) / 10


@pytest.mark.parametrize(
    ("reduce", "arguments"),
    [
        (lambda logits, _: logits.argmax(-1, keepdim=True), {}),
        (lambda logits, _: logits.argmax(-1), {}),
        (None, {"batch_eval_metrics": True}),
        (None, {"eval_do_concat_batches": False}),
    ],
)
def test_the_metric_is_the_same_however_trainer_gathers_it(reduce, arguments, trained, shapes, tmp_path):
    parts = hf_mcan.prepare(shapes / "train.csv", eval=shapes / "test.csv", from_model=trained)
    trainer = Trainer(args=TrainingArguments(tmp_path, **arguments), preprocess_logits_for_metrics=reduce, **parts)
    assert trainer.evaluate()["eval_accuracy"] == trainer.evaluate()["eval_accuracy"] == 100


@pytest.mark.parametrize("loss", ["bce", "kl"])
def test_ten_answers_get_the_vqa_score(loss, tmp_path):
    task = feature_task(tmp_path)
    rows = [{"image_id": n, "question": "which", "answers": ["a"] * (n % 5) + ["b"] * (10 - n % 5)} for n in range(24)]
    parts = hf_mcan.prepare(rows, eval=rows, features=task["features"], **SMALL | {"settings": {"loss": loss}})
    parts["model"].classifier.bias.data.copy_(torch.tensor([0.0, 9.0]))
    expected = hf_mcan.evaluate((parts["model"], parts["processing_class"]), rows, features=task["features"])
    assert Trainer(args=TrainingArguments(tmp_path), **parts).evaluate()["eval_accuracy"] == expected["accuracy"] < 90


def test_callbacks_and_resuming(tmp_path):
    task, trainers = feature_task(tmp_path), []
    for name, resume in (("whole", None), ("resumed", str(tmp_path / "whole" / "checkpoint-6"))):
        parts = hf_mcan.prepare(**task, **SMALL, epochs=2, batch_size=8)
        options = {"save_steps": 3, "eval_steps": 3, "save_total_limit": None, "metric_for_best_model": "accuracy"}
        trainers.append(Trainer(**parts.with_recipe(tmp_path / name, **options), callbacks=[EarlyStoppingCallback(9)]))
        trainers[-1].train(resume_from_checkpoint=resume)
        trainers[-1].save_model()
    assert_close(weights_of(tmp_path / "whole"), weights_of(tmp_path / "resumed"))
    assert trainers[0].state.best_metric > 1
    optimizer, _ = parts.with_recipe(tmp_path, learning_rate=0.5, adam_beta1=0.7)["optimizers"]
    assert optimizer.defaults["lr"] == 0.5 and optimizer.defaults["betas"][0] == 0.7
    with pytest.raises(InputError, match="recipe sets lr_scheduler_type"):
        parts.with_recipe(tmp_path, lr_scheduler_type="cosine")


@pytest.mark.parametrize("base", ["trained", "fine_tuned"])
def test_a_lora_with_new_answers_is_loaded_again(base, request, shapes, picture, tmp_path):
    answers = {"red": "very ripe", "green": "sour", "blue": "What"}  # the default has the last already
    pictures = {colour: shapes / "images" / f"test-{colour}-0.png" for colour in answers}
    rows = [{"image": pictures[one], "question": "Is it ripe?", "answer": answers[one]} for one in answers] * 8
    parts = hf_mcan.prepare(rows, eval=rows, from_model=request.getfixturevalue(base), epochs=12, learning_rate=0.02)
    parts["model"] = peft.get_peft_model(parts["model"], peft.LoraConfig(r=4, **LORA))
    (trainer := Trainer(**parts.with_recipe(tmp_path, save_strategy="no"))).train()
    trainer.save_model()
    assert trainer.evaluate()["eval_accuracy"] == 100 == hf_mcan.evaluate(tmp_path, rows)["accuracy"]
    expected = hf_mcan.ask((trainer.model, trainer.processing_class), picture, "Is it ripe?", top_k=1)
    [best] = pipeline("vqa", model=str(tmp_path))(picture, "Is it ripe?", top_k=1)
    assert best["answer"] == expected[0]["answer"] and best["score"] == pytest.approx(expected[0]["score"], abs=1e-3)
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name: one.clone() for name, one in weights.items() if "classifier" not in name}, file)
    with pytest.raises(ValueError, match="classifier.* was not loaded"):
        pipeline("vqa", model=str(tmp_path))
    with pytest.raises(InputError, match="merge_and_unload"):
        parts.mix()
    trainer.model = trainer.model.merge_and_unload()
    assert parts.mix()["accuracy"] == 100


def test_answers_are_added_to_the_default_model_in_one_call(fine_tuned, picture):
    vqa = pipeline("vqa", model=str(fine_tuned))
    collate = hf_mcan.VQACollator(vqa.processor, vqa.model.config)
    as_choices = vqa(picture, "Is it red?", candidate_labels=["pink", "what"])
    known = vqa.model.config.num_labels
    vqa.model.add_answers(["pink", "Red", "what"], vqa.processor)
    assert vqa.model.config.answers[known:] == ["pink"]
    as_labels = vqa(picture, "Is it red?", candidate_labels=["pink", "what"])
    [before, after] = ({one["answer"]: one["score"] for one in own}["pink"] for own in (as_choices, as_labels))
    lost_log_odds = torch.logit(torch.tensor(before)) - torch.logit(torch.tensor(after))
    assert lost_log_odds.item() == pytest.approx(CHOICE_BIAS * vqa.model.text_rows.scale.item(), abs=1e-2)
    batch = collate([{"image": picture, "question": "Is it?", "answer": one} for one in ("pink", "what")])
    vqa.model.train()(**batch).loss.backward()
    assert vqa.model.classifier.bias.grad[batch["labels"].argmax(1)].lt(0).all()


@pytest.mark.parametrize(("answer", "message"), [(1, "ClassLabel"), ("maybe", "'maybe' is not in")])
def test_a_label_outside_the_list_is_never_silent_zeros(answer, message):
    config, regions = hf_mcan.MCANConfig(id2label={0: "yes", 1: "1"}), {"1": torch.ones(2, 3).numpy()}
    rows = [{"image_id": "1", "question": "w1", "answer": one} for one in ("yes", answer)]
    with pytest.raises(InputError, match=message):
        hf_mcan.VQACollator(tiny_processor(), config, regions)(rows)
    collate = hf_mcan.VQACollator(tiny_processor(), config, regions, allow_unknown=True)
    assert answer == 1 or collate(rows)["labels"].tolist() == [[1, 0], [0, 0]]


def test_answers_that_are_too_rare_are_counted(tmp_path, caplog):
    rows = [{"image_id": n, "question": "which", "answer": "a" if n > 2 else str(n)} for n in range(24)]
    settings = {"min_answer_count": 2, "holdout": 0}
    hf_mcan.prepare(rows, features=feature_task(tmp_path)["features"], **SMALL | {"settings": settings})
    assert "3 questions have only answers that are too rare" in caplog.text


def test_empty_answer_vectors_are_not_trained_on():
    model = hf_mcan.MCANForVisualQuestionAnswering(tiny_model("mcan-pretrained").config)
    with pytest.raises(ValueError, match="hf_mcan.prepare"):
        model.train()(torch.ones(1, 2).long(), None, torch.ones(1, 2, 10), whole_region=torch.zeros(1))


@pytest.mark.parametrize("form", ["dicts", "pictures"])
def test_a_data_set_is_extracted(form, shapes, encoder, trained, tmp_path):
    data = datasets.Dataset.from_list(FORMS[form](shapes / "test.csv"))
    store = hf_mcan.extract(data, tmp_path, encoder=encoder)
    assert len(store) == 12 and hf_mcan.evaluate(trained, data, features=store)["accuracy"] == 100


def test_a_dataframes_gaps_and_arrays_are_read_for_what_they_are():
    frame = pandas.DataFrame(
        {"image": ["a", "b"], "question": ["q", "q"], "answer": [2, None], "n": [torch.ones(2).numpy()] * 2}
    )
    assert hf_mcan.load_examples(frame).select_columns(["answer", "n"]).to_dict() == {
        "answer": ["2", None],
        "n": ["[1.0, 1.0]"] * 2,
    }
    with pytest.raises(InputError, match="not int"):
        hf_mcan.load_examples(7)


def test_the_pipeline_stops_at_a_torch_data_sets_length(trained, picture):
    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, row):
            return dict.fromkeys(range(3), {"image": picture, "question": "Is it red?"})[row]

    assert len(pipeline("vqa", model=str(trained))(Pairs())) == 3


def test_a_missing_plug_in_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glance2", "auto_map": {"AutoConfig": "a.B"}}))
    with pytest.raises(InputError, match="'glance2', which is not installed. Install its plug-in"):
        hf_mcan.ask(tmp_path, "a.png", "Why?")


THROUGH_THE_HUB = """
import sys, huggingface_hub, transformers as hf, hf_mcan
data, picture, token = sys.argv[1:]
hub = {"cache_dir": "cache", "token": token}
names = {"encoder": "a/siglip", "text_encoder": "a/blip", "settings": {"calibrate": False}}
parts = hf_mcan.prepare(data, preset="balanced", **names, **hub)
parts.mix()
parts["model"].push_to_hub("a/first", processor=parts["processing_class"], token=token)
hf.AutoModelForVisualQuestionAnswering.from_pretrained("a/first", **hub).push_to_hub("a/second", token=token)
processor = hf.AutoProcessor.from_pretrained("a/second", **hub)
assert processor(picture, "what").text_feats.any()
huggingface_hub.get_session().send = None  # any request now fails
assert hf.AutoProcessor.from_pretrained("a/second", **hub, local_files_only=True)(picture, "what")
"""


def test_the_hubs_keywords_reach_every_encoder_and_a_model_takes_its_processor_along(
    default_parts, blip, shapes, picture, tmp_path
):
    with running_hub(tmp_path / "home") as (hub, environment):
        for name, folder in (
            ("siglip", default_parts["encoder"]),
            ("blip", blip),
        ):
            hub.repositories[f"a/{name}"] = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        hub.needs_token = True
        run_python("-c", THROUGH_THE_HUB, shapes / "test.csv", picture, TOKEN, cwd=tmp_path, env=environment)
    assert not list((tmp_path / "home").glob("hub/models--*/snapshots"))  # all went to `cache_dir`
    assert TOKEN.encode() not in b"".join(hub.repositories["a/second"].values())
