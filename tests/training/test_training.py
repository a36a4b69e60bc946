import gzip
import logging
import shutil

import datasets
import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    WIDTH,
    feature_task,
    in_two_processes,
    make_encoder,
    random_batch,
    tiny_model,
    weights_of,
    write_table,
)
from PIL import Image
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForVisualQuestionAnswering, AutoProcessor, Trainer, TrainingArguments

import hf_mcan
from hf_mcan import InputError
from hf_mcan.features.joining import Questions
from hf_mcan.models.text_encoder import TextEncoder
from hf_mcan.planning.recipes import PAPER_RECIPES, choose_recipe
from hf_mcan.processing.backbones import PixelsToRegions
from hf_mcan.training.arguments import VQATrainingArguments, make_optimizer, rate_factor
from hf_mcan.training.holdout import hold_out

NOTHING_RANDOM = {
    "hidden_size": 16,
    "word_dim": 8,
    "dropout": 0,
    "feature_noise": 0,
    "holdout": 0,
    "question_only": False,
}


@pytest.fixture
def task(tmp_path):
    return feature_task(tmp_path) | QUICK | {"output": tmp_path / "model"}


def logits_of(folder, question, regions):
    """Each answer's log-score less the first's, which further answers leave as it is."""
    inputs = AutoProcessor.from_pretrained(folder)(regions=[regions], text=[question])
    scores = AutoModelForVisualQuestionAnswering.from_pretrained(folder)(**inputs).logits[0].sigmoid().log()
    return scores - scores[0]


def test_the_saved_model_is_whole_and_holds_no_pickle_or_local_path(trained, shapes):
    assert hf_mcan.evaluate(trained, shapes / "test.csv")["accuracy"] == 100
    files = [file for file in trained.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".py", ".md", ".png"}
    assert [file.name for file in files if str(shapes.parent).encode() in file.read_bytes()] == []


def test_lists_come_from_all_the_data_and_never_from_eval(task, tmp_path):
    rows = [
        {"image_id": n, "question": f"word{n}", "answer": a}
        for n, a in enumerate(["007", "None", "B+", "B-", " b+", "B+"])
    ]
    unseen = write_table(tmp_path / "eval.csv", [{"image_id": 9, "question": "secret", "answer": "hidden"}])
    for options in ({}, {"eval": unseen, "overwrite": True}):
        record = hf_mcan.train(**task | {"data": write_table(tmp_path / "a.csv", rows)} | options)
        assert list(AutoConfig.from_pretrained(task["output"]).id2label.values()) == ["B+", "007", "B-", "None"]
        assert len(AutoProcessor.from_pretrained(task["output"]).tokenizer) == 2 + 6
    assert record["scores"]["answers_covered"] == 0


def test_two_dozen_embedded_questions_train(encoder, shapes, tmp_path):
    examples = hf_mcan.load_examples(shapes / "test.csv")
    pictures = [Image.open(path).copy() for path in examples["image"]]
    data = datasets.Dataset.from_dict(
        {"image": pictures, "question": examples["question"], "answer": examples["answer"]}
    )
    record = hf_mcan.train(data, tmp_path, encoder=encoder, text_encoder="none", settings={"folds": 2})
    assert record["refitted"] and record["questions"] == 24
    assert hf_mcan.evaluate(tmp_path, shapes / "train.csv")["accuracy"] > 90


@pytest.mark.parametrize("column", ["image_id", "group"])
def test_nothing_held_out_shares_its_image_or_group(column):
    columns = {
        "question": ["q"] * 200,
        "image_id": [str(n // 2) for n in range(200)],
        "group": [str(n // 10) for n in range(200)],
    }
    [(training, held_out)] = hold_out(Questions(columns, {}), 0.1, "patient" if column == "group" else None)
    assert (len(training), len(held_out)) == (180, 20)
    assert not set(training.columns[column]) & set(held_out.columns[column])


@pytest.mark.parametrize(("count", "sizes"), [(60, [6] * 10), (700, [70] * 3), (2000, [200])])
def test_folds_hold_out_other_pictures_until_there_are_enough(count, sizes):
    folds = hold_out(
        Questions({"question": ["q"] * count, "image_id": [str(n // 2) for n in range(count)]}, {}), 0.1, None, 10
    )
    held = [set(validation.columns["image_id"]) for _, validation in folds]
    assert [len(validation) for _, validation in folds] == sizes and len(set().union(*held)) == sum(sizes) // 2
    assert not any(part & set(training.columns["image_id"]) for part, (training, _) in zip(held, folds, strict=True))


def test_group_by_reads_its_column(task):
    scores = hf_mcan.train(**task, group_by="answer")["scores"]  # each picture joins two answers' groups
    assert (scores["questions"], scores["commonest_answer_accuracy"], scores["answers_covered"]) == (24, 50, 0)
    with pytest.raises(InputError, match="'patient'"):
        hf_mcan.train(**task, group_by="patient", overwrite=True)


def test_images_are_encoded_once_and_again_only_when_they_change(shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "data") / "test.csv"
    encoded, forward = [], PixelsToRegions.forward
    monkeypatch.setattr(
        PixelsToRegions, "forward", lambda self, pixels: encoded.append(len(pixels)) or forward(self, pixels)
    )

    def count(seed):
        encoded.clear()
        hf_mcan.train(
            data, tmp_path / "model", encoder=make_encoder("siglip", tmp_path / "e", seed), overwrite=True, **QUICK
        )
        return sum(encoded)

    assert (count(seed=5), count(seed=5)) == (12, 0)
    Image.new("RGB", (5, 5), "pink").save(data.parent / "images" / "test-red-0.png")
    assert (count(seed=5), count(seed=6)) == (1, 12)


def test_all_bad_images_are_listed_and_can_be_skipped(encoder, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data") / "test.csv"
    (data.parent / "images" / "test-red-0.png").unlink()
    (data.parent / "images" / "test-blue-1.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"(?s)2 images.*test-red-0.png.*test-blue-1.png.*--skip-missing"):
        hf_mcan.train(data, tmp_path / "model", encoder=encoder, **QUICK)
    record = hf_mcan.train(data, tmp_path / "model", encoder=encoder, skip_missing=True, **QUICK)
    assert record["questions"] + record["scores"]["questions"] == 20


def test_missing_features_are_listed_before_training(task):
    for image in (3, 17):
        (task["features"] / f"{image}.npy").unlink()
    with pytest.raises(InputError, match=r"(?s)2 images.*3: no features.*17: no features"):
        hf_mcan.train(**task)
    assert not task["output"].exists()


def test_a_model_trained_from_a_store_takes_pictures_and_refuses_other_features(encoder, shapes, picture, tmp_path):
    for grid in (1, 2):
        hf_mcan.extract(shapes / "images", tmp_path / f"grid{grid}", encoder=encoder, grid=grid)
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", features=tmp_path / "grid2", **QUICK)
    stored = hf_mcan.predict(tmp_path / "model", shapes / "test.csv", features=tmp_path / "grid2", scores=True)[0]
    assert hf_mcan.ask(tmp_path / "model", picture, "What colour is it?")[0]["score"] == pytest.approx(
        stored["score"], abs=5e-3
    )
    with pytest.raises(ValueError, match="trained on .*2x2 grid.*come from .*1x1 grid"):
        hf_mcan.evaluate(tmp_path / "model", shapes / "test.csv", features=tmp_path / "grid1")
    with pytest.raises(InputError, match=f"width 16, and these are {WIDTH} wide"):
        hf_mcan.evaluate(tmp_path / "model", **feature_task(tmp_path))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_text_encoder_is_saved_whole_and_frozen_or_tuned(task, text_encoder, frozen, tmp_path, monkeypatch):
    source = shutil.copytree(text_encoder, tmp_path / "bert")
    calls, forward = [], TextEncoder.forward
    monkeypatch.setattr(TextEncoder, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    hf_mcan.train(**task | {"text_encoder": source, "epochs": 4, "settings": {"freeze_words": frozen, "folds": 2}})
    assert (len(calls) <= 2) == frozen
    before = hf_mcan.processing.encoder.load_text_model(str(source))[0].embeddings.word_embeddings.weight
    shutil.rmtree(source)
    model = AutoModelForVisualQuestionAnswering.from_pretrained(task["output"])
    assert (
        torch.equal(model.get_input_embeddings().weight, before)
        == frozen
        != model.get_input_embeddings().weight.requires_grad
    )
    assert logits_of(task["output"], "?", np.ones((1, WIDTH))).isfinite().all()


def test_siglips_text_tower_reads_questions_and_gives_the_answer_prior(shapes, picture, tmp_path):
    siglip = make_encoder("siglip-with-text", tmp_path / "siglip")
    options = {"epochs": 2, "settings": {"final_fit": False}}
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", encoder=siglip, text_encoder=siglip, **options)
    shutil.rmtree(siglip)
    assert AutoConfig.from_pretrained(tmp_path / "model").answer_prior
    more = write_table(tmp_path / "more.csv", [{"image": picture, "question": "what", "answer": "pink"}])
    hf_mcan.train(more, tmp_path / "tuned", from_model=tmp_path / "model", epochs=0)
    regions = AutoProcessor.from_pretrained(tmp_path / "model").to_regions([picture])[0]
    for question in ("red", "red pink"):
        old_logits = logits_of(tmp_path / "model", question, regions)
        assert_close(logits_of(tmp_path / "tuned", question, regions)[:5], old_logits)


def test_answers_that_a_question_mentions_are_found_by_their_tokens(picture, tmp_path):
    answers = ["Left", "traffic light", "the one on the far left", "absent"]
    questions = ["Left or right?", "Is the light for traffic?", "Is it the one on the far left?", "Is it light?"]
    rows = [{"image": picture, "question": q, "answer": a} for q, a in zip(questions, answers, strict=True)]
    siglip = make_encoder("siglip-with-text", tmp_path / "siglip")
    hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", encoder=siglip, **QUICK)
    model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path / "model")
    inputs = AutoProcessor.from_pretrained(tmp_path / "model")(picture, [*questions, "unknown"])
    found = model.answer_text.mentions.find(inputs.input_ids, inputs.attention_mask)
    names = [[model.config.id2label[index] for index in row.nonzero()[:, 0].tolist()] for row in found]
    assert names == [["Left"], ["traffic light"], ["Left"], [], []]


def fit_to(model, inputs, labels):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model(**inputs, labels=torch.eye(model.config.num_labels)[labels]).loss.backward()
        optimizer.step()


def test_mentions_let_a_model_say_whether_it_sees_something_that_it_was_never_asked_about():
    things, texts = 20, torch.linalg.qr(torch.randn(32, 32)).Q[:22]
    sizes = {"visual_feat_dim": 32, "num_labels": 22, "answer_mentions": True, "dropout": 0}
    model = hf_mcan.BUTDForVisualQuestionAnswering(hf_mcan.BUTDConfig(vocab_size=22, hidden_size=8, **sizes)).eval()
    model.answer_text.set_vectors(texts, texts[:things])
    words = torch.arange(1, things + 1)[:, None]
    model.answer_text.mentions.set_answers([*words.tolist(), [], []], words, torch.ones_like(words))

    def batch(asked):  # each thing is asked about in a picture of it (answer 20), and in one of another (21)
        shown, labels = torch.cat([asked, asked.roll(1)]), torch.tensor([20, 21]).repeat_interleave(len(asked))
        boxes = torch.tensor([0.0, 0, 1, 1]).expand(len(shown), 1, 4)
        return {"input_ids": words[asked.repeat(2)], "visual_feats": texts[shown, None], "visual_pos": boxes}, labels

    fit_to(model, *batch(torch.arange(12)))
    inputs, labels = batch(torch.arange(12, things))
    assert model(**inputs).logits.argmax(1).tolist() == labels.tolist()


def test_mention_attention_reads_the_region_of_a_thing_that_it_was_never_asked_about():
    things, texts, turn = 20, torch.linalg.qr(torch.randn(32, 32)).Q[:22], torch.linalg.qr(torch.randn(32, 32)).Q
    sizes = {"visual_feat_dim": 32, "num_labels": 22, "answer_mentions": True, "mention_attention": True}
    model = hf_mcan.BUTDForVisualQuestionAnswering(hf_mcan.BUTDConfig(vocab_size=22, hidden_size=8, **sizes)).eval()
    words, regions = torch.arange(1, things + 1)[:, None], texts @ turn.T  # the regions have a space of their own
    model.answer_text.set_vectors(texts, texts[:things])
    model.answer_text.mentions.set_answers([*words.tolist(), [], []], words, torch.ones_like(words))
    model.answer_text.attention.set_projection(turn, texts, [regions])

    def batch(asked):  # the thing has one colour (answer 20 or 21), and the thing beside it has the other
        asked, labels = asked.repeat(2), torch.tensor([20, 21]).repeat_interleave(len(asked))
        own, other = regions[asked] + regions[labels], regions[asked.roll(1)] + regions[41 - labels]
        shown = torch.stack([own, other, torch.ones_like(own)], 1)
        return {"input_ids": words[asked], "visual_feats": shown, "whole_region": torch.full_like(asked, 2)}, labels

    fit_to(model, *batch(torch.arange(12)))
    inputs, labels = batch(torch.arange(12, things))
    assert (20 + model(**inputs).logits[:, 20:].argmax(1)).tolist() == labels.tolist()


def test_glove_starts_the_words(task, tmp_path):
    with gzip.open(glove := tmp_path / "glove.txt.gz", "wt") as file:
        file.write("3 3\nabsent 4 5 6\nwhich . . 9 9 9\nwhich 1 2 3\n")
    hf_mcan.train(**task | {"epochs": 0, "settings": {}}, glove=glove)
    index = AutoProcessor.from_pretrained(task["output"]).tokenizer.vocab["which"]
    assert weights_of(task["output"])["model.words.weight"][index].tolist() == [1, 2, 3]


@pytest.mark.parametrize("family", ["mcan", "ban"])
def test_fine_tuning_with_new_answers_starts_from_the_old_logits(task, family, tmp_path):
    hf_mcan.train(**task | {"epochs": 5}, model=family)
    rows = [{"image_id": n, "question": "which colour", "answer": ["violet", "YES"][n % 2]} for n in range(24)]
    more = {"data": write_table(tmp_path / "more.csv", rows), "features": task["features"]}
    hf_mcan.train(**more, output=tmp_path / "start", from_model=task["output"], epochs=0)
    regions = hf_mcan.load_regions(task["features"])["0"]
    for question in ("which one", "which colour"):
        assert_close(logits_of(tmp_path / "start", question, regions)[:4], logits_of(task["output"], question, regions))
    assert AutoConfig.from_pretrained(tmp_path / "start").id2label[4] == "violet"
    assert "colour" in AutoProcessor.from_pretrained(tmp_path / "start").tokenizer.vocab
    hf_mcan.train(**more, output=tmp_path / "tuned", from_model=task["output"], learning_rate=0.01)
    assert hf_mcan.evaluate(tmp_path / "tuned", **more)["accuracy"] > 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"settings": {"hidden_size": "big"}}, "hidden_size"),
        ({"settings": {"vocab_size": 5}}, "follows from the data"),
        ({"model": "mcna"}, "Did you mean 'mcan'"),
        ({"model": "ban", "recipe": "mcan-large"}, "is for mcan, not ban"),
        ({"batch_size": 0}, "batch_size must be above 0"),
        ({"settings": {"betas": [1]}}, "betas are two numbers"),
        ({"settings": {"workers": -1}}, "workers cannot be negative"),
        ({"settings": {"report_to": "nobody"}}, "no installed logger 'nobody'"),
        ({"preset": "bets"}, "Did you mean 'best'"),
        ({"columns": {"answer": "absent"}}, "no answers"),
        ({"learning_rate": 1e30, "epochs": 9}, r"not finite at step \d"),
    ],
)
def test_mistakes_are_refused(task, options, message):
    with pytest.raises(InputError, match=message):
        hf_mcan.train(**task | options)
    assert not (task["output"] / "config.json").exists()


def test_the_recipe_follows_the_data_and_is_announced(task, caplog):
    below, above = (choose_recipe(None, None, ["what"] * count, count) for count in (99_999, 100_000))
    assert below == above and (above.name, above.min_answer_count, above.max_question_length) == ("small-data", 1, 256)
    assert [choose_recipe("paper", None, ["what"] * count).min_answer_count for count in (3000, 400_000)] == [1, 9]
    assert "multilingual" in choose_recipe(None, None, ["图中有几只猫"]).text_encoder
    with caplog.at_level(logging.INFO, "hf_mcan"):
        hf_mcan.train(**task)
    assert "Recipe small-data: mcan" in caplog.text


@pytest.mark.parametrize("name", PAPER_RECIPES)
def test_every_papers_recipe_runs(task, name):
    sizes = hf_mcan.FAMILIES[PAPER_RECIPES[name].model].config_at(16)
    record = hf_mcan.train(**task | {"epochs": 2, "settings": sizes}, recipe=name)
    assert record["plan"]["name"] == name and np.isfinite(record["history"][-1]["train_loss"])


def test_the_papers_schedule_and_loss_scale(tmp_path):
    recipe = PAPER_RECIPES["mcan-small"]
    arguments = VQATrainingArguments.of(recipe, tmp_path)
    rates = [rate_factor(arguments, step, steps_per_epoch=2, total=26) for step in range(26)]
    assert rates[::2] == rates[1::2] == pytest.approx([0.25, 0.5, 0.75] + [1] * 7 + [0.2, 0.2, 0.04])
    ours, theirs = (tiny_model("mcan") for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    summed = torch.optim.Adam(theirs.parameters(), 1e-4, betas=(0.9, 0.98), eps=1e-9)
    batch = random_batch() | {"labels": torch.rand(3, 7)}
    for model, optimizer, scale in ((ours, make_optimizer(ours, arguments), 1), (theirs, summed, recipe.batch_size)):
        (model(**batch).loss * scale).backward()
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=1e-6)


def assert_same_weights(first, second):
    # Adam magnifies rounding where the true gradient is zero, as it is for a bias before a softmax.
    first, second = (
        {name: value for name, value in weights_of(one).items() if value.ndim > 1} for one in (first, second)
    )
    assert_close(first, second, atol=2e-5, rtol=1e-3)


def test_accumulation_gives_the_weights_of_one_batch(task, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    for steps in (1, 4):
        settings = NOTHING_RANDOM | {
            "accumulation_steps": steps,
            "optimizer": "adam",
            "epsilon": 1,
        }  # so that the scale shows
        hf_mcan.train(
            **task | {"output": tmp_path / str(steps), "epochs": 3, "settings": settings},
            batch_size=20,
            learning_rate=0.1,
        )
    assert_same_weights(tmp_path / "1", tmp_path / "4")


def test_a_users_trainer_accumulates_exactly_and_can_evaluate(tmp_path):
    batch = random_batch((3,) * 5, (2,) * 5) | {"labels": torch.rand(5, 7)}
    rows, models = [{name: value[row] for name, value in batch.items()} for row in range(5)], []
    for size, steps in ((5, 1), (2, 3)):
        torch.manual_seed(0)
        models.append(tiny_model("mcan", dropout=0))
        options = {
            "optim": "sgd",
            "learning_rate": 0.1,
            "max_grad_norm": 0,
            "max_steps": 1,
            "save_strategy": "no",
            "use_cpu": True,
        }
        arguments = TrainingArguments(
            tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=steps, **options
        )
        (trainer := Trainer(models[-1], arguments, train_dataset=rows)).train()
    assert_close(models[0].state_dict(), models[1].state_dict())
    assert trainer.predict(rows).predictions.shape == (5, 7)


def test_two_processes_give_the_weights_of_one(encoder, shapes, tmp_path):
    options = {
        "encoder": encoder,
        "text_encoder": "none",
        "epochs": 2,
        "batch_size": 16,
        "eval": str(shapes / "test.csv"),
    }
    options |= {"data": str(shapes / "train.csv"), "learning_rate": 0.1, "settings": NOTHING_RANDOM | {"epsilon": 1}}
    ranks = in_two_processes("train_and_extract", tmp_path, options)
    assert ranks == [{"world_size": 2, "encoded": 24, "extracted": 24, "scored": 24}] * 2
    hf_mcan.train(**options, output=tmp_path / "one")
    assert_same_weights(tmp_path / "one", tmp_path / "two")


def test_real_data_in_its_own_layouts(real_data, encoder, tmp_path):
    vqa, real = real_data / "vqa-v2-sample", real_data / "region-features"
    ids = hf_mcan.load_regions(real / "bottom_up_36.tsv")
    made_up = write_table(
        tmp_path / "made-up.csv", [{"image_id": key, "question": "Which?", "answer": key} for key in ids]
    )
    cases = {
        395: {
            "data": next(vqa.glob("*questions.json")),
            "annotations": next(vqa.glob("*annotations.json")),
            "images": vqa,
        },
        24: {"data": real / "questions.jsonl", "features": real / "npz"},
        4: {"data": made_up, "features": real / "bottom_up_36.tsv"},
    }
    for count, case in cases.items():
        model = tmp_path / str(count)
        hf_mcan.train(**case, output=model, encoder=None if "features" in case else encoder, **QUICK)
        assert hf_mcan.evaluate(model, **case)["questions"] == len(hf_mcan.predict(model, **case)) == count


@pytest.mark.parametrize("family", ["mcan", "dcn"])
def test_a_deep_models_residual_branches_start_and_learn_at_a_share_of_the_rest(task, family, tmp_path):
    def measured(depth):
        options = {"features": task["features"], "model": family, "text_encoder": "none"}
        parts = hf_mcan.prepare(task["data"], settings={"num_hidden_layers": depth}, **options)
        groups = parts.with_recipe(tmp_path)["optimizers"][0].param_groups
        rates = {one: group["initial_lr"] for group in groups for one in group["params"]}
        last, first = parts["model"].model.residual_outputs()[0].weight, parts["model"].model.visual_proj.weight
        return torch.tensor([last.std(), rates[last], rates[first]])

    assert (measured(1) / measured(6)).tolist() == pytest.approx([6, 6, 1], rel=0.05)


def test_the_width_grows_with_the_data_and_never_jumps():
    widths = [choose_recipe(None, None, ["what"] * count).config["hidden_size"] for count in range(1, 80_000, 2000)]
    assert (widths[0], widths[-1], max(np.diff(widths))) == (128, 256, 16)


@pytest.mark.parametrize(
    ("questions", "pictures", "share"), [(500, 50, 0.2), (2000, 200, 0.25), (2000, 400, 0.15), (9000, 900, 0.1)]
)
def test_more_is_held_out_of_few_pictures_with_many_questions(questions, pictures, share):
    assert choose_recipe(None, None, ["what"] * questions, pictures).holdout == share
