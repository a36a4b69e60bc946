"""A pretrained VQA model's answer scores as a prior."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import BLIP_WORDS, QUICK, random_batch, tiny_model, with_share, write_table
from PIL import Image
from torch.testing import assert_close

import hf_mcan
from hf_mcan import InputError
from hf_mcan.processing.blip import BlipGrounder
from hf_mcan.processing.grounder import Grounder
from hf_mcan.training import building, choosing, recipes
from hf_mcan.training.presets import PRESETS

QUESTIONS = ["What colour is it?", "Is it?"]


def test_a_reading_gives_blips_own_probabilities(blip, picture):
    grounder, model = Grounder.from_name(blip), hf.BlipForQuestionAnswering.from_pretrained(blip)
    pixels = grounder.resize(Image.open(picture))
    scores = torch.from_numpy(grounder.read(pixels, QUESTIONS)) @ grounder.answer_table(["Red", "no_pink"]).T
    for question, ours in zip(QUESTIONS, scores, strict=True):
        input_ids = hf.AutoTokenizer.from_pretrained(blip)(question, return_tensors="pt").input_ids
        input_ids[0, 0] = len(BLIP_WORDS) + 1
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        pixel_values = grounder.normalizer(torch.from_numpy(pixels[None].copy()))
        [logits] = model.generate(input_ids, pixel_values, interpolate_pos_encoding=True, **options).logits
        assert_close(
            ours, logits[0].log_softmax(0)[[BLIP_WORDS.index("red"), BLIP_WORDS.index("no")]], atol=1e-4, rtol=1e-4
        )


def test_pictures_read_together_get_what_each_would_alone(blip):
    grounder, random = Grounder.from_name(blip), np.random.default_rng(0)
    pixels = list(random.integers(256, size=(3, 224, 224, 3), dtype=np.uint8))
    asked = [QUESTIONS, QUESTIONS[::-1], ["what", "is it red"]]
    alone = np.stack([grounder.read(*one) for one in zip(pixels, asked, strict=True)])
    assert_close(grounder.read_together(pixels, asked), alone, atol=1e-5, rtol=1e-5)
    assert abs(grounder.read_together(pixels[::-1], asked) - alone).max() > 1e-4


def test_the_prior_follows_the_grounder_where_training_gave_no_example():
    sizes = {"vocab_size": 3, "visual_feat_dim": 4, "num_labels": 3, "hidden_size": 8, "num_hidden_layers": 1}
    model = hf_mcan.MCANForVisualQuestionAnswering(hf_mcan.MCANConfig(grounded_dim=3, **sizes)).eval()
    readings = (20 * torch.eye(3)).log_softmax(1)
    model.grounded_prior.set_answers(torch.eye(3), readings)
    logits = model(torch.ones(3, 1, dtype=torch.long), visual_feats=torch.ones(3, 1, 4), grounded_feats=readings).logits
    assert logits.argmax(1).tolist() == [0, 1, 2]


def test_the_cache_the_pipeline_and_a_users_collator_agree(grounded, shapes, tmp_path):
    examples = hf_mcan.load_examples(shapes / "test.csv")
    cached = [one["score"] for one in hf_mcan.predict(grounded, examples, scores=True)]
    vqa = hf.pipeline("vqa", model=str(grounded))
    assert [best["score"] for [best] in vqa(examples, top_k=1)] == pytest.approx(cached, abs=5e-3)
    batch = hf_mcan.VQACollator(vqa.processor, vqa.model.config)(list(examples))
    assert vqa.model(**batch).logits.sigmoid().amax(1).tolist() == pytest.approx(cached, abs=5e-3)
    moved = vqa.model(**batch | {"grounded_feats": batch["grounded_feats"].roll(1, 0)}).logits
    assert moved.sigmoid().amax(1).tolist() != pytest.approx(cached, abs=5e-3)
    assert hf_mcan.evaluate(grounded, examples)["accuracy"] > 90
    assert hf_mcan.ask(grounded, examples[0]["image"], QUESTIONS[0], plot=tmp_path / "why.png")[0]["answer"] == "red"


def test_a_picture_is_looked_at_once_for_all_its_questions(grounded, shapes, picture, tmp_path, monkeypatch):
    looks, look = [], BlipGrounder.look
    monkeypatch.setattr(BlipGrounder, "look", lambda blip, pixels: looks.extend(pixels) or look(blip, pixels))
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    for _ in range(2):
        hf_mcan.predict(grounded, shapes / "test.csv")
    vqa = hf.pipeline("vqa", model=str(grounded))
    assert len(vqa(picture, QUESTIONS * 20) + vqa(picture, QUESTIONS)) == 42 and len(looks) == 12 + 1


def test_fine_tuning_adds_answers_to_the_prior(grounded, picture, tmp_path):
    more = write_table(tmp_path / "more.csv", [{"image": picture, "question": QUESTIONS[0], "answer": "pink"}])
    hf_mcan.train(more, tmp_path / "tuned", from_model=grounded, epochs=0)
    before, after = (hf_mcan.ask(model, picture, QUESTIONS[0], top_k=9) for model in (grounded, tmp_path / "tuned"))
    assert [one["score"] for one in after if one["answer"] != "pink"] == pytest.approx(
        [one["score"] for one in before], abs=1e-6
    )


def test_with_regions_alone_it_answers_and_says_what_is_missing(grounded, shapes, encoder, tmp_path):
    store = hf_mcan.extract(shapes / "images", tmp_path / "store", encoder=encoder)
    with pytest.warns(UserWarning, match="without its grounder"):
        assert len(hf_mcan.predict(grounded, shapes / "test.csv", features=store.folder)) == 24
    with pytest.raises(InputError, match="Leave out --features"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", features=store.folder, preset="best")
    with pytest.raises(InputError, match="cannot read a question"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", encoder=encoder, settings={"grounder": encoder})


def test_with_few_labels_the_grounders_own_answers_can_be_given(blip, encoder, picture, tmp_path):
    rows = [{"image": picture, "question": f"what {n}", "answer": f"thing{n}"} for n in range(4)]
    options = QUICK | {"epochs": 0, "settings": {"grounder": str(blip), "holdout": 0}}
    hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", encoder=encoder, **options)
    answers = {one["answer"] for one in hf_mcan.ask(tmp_path / "model", picture, "what", top_k=99)}
    assert answers > {"thing0", "red", "pink"} and "[PAD]" not in answers


def test_a_proposed_answer_is_finished_where_only_one_way_is_likely(blip, monkeypatch):
    following = {
        "red": {"[SEP]": 1},
        "no": {"pink": 0.9, "red": 0.1},
        "green": {"red": 0.9, "[SEP]": 0.1},  # it can end there
        "blue": {"red": 0.4, "pink": 0.3, "green": 0.3},
        "yes": {"yes": 1},
        "it": {"?": 1},
    }
    chances = torch.tensor(
        [[following.get(last, following["red"]).get(word, 0) for word in BLIP_WORDS] for last in BLIP_WORDS]
    )
    grounder = Grounder.from_name(blip)
    monkeypatch.setattr(grounder.network.head, "decoder", torch.nn.Identity())
    monkeypatch.setattr(BlipGrounder, "decode", lambda _, answers, *context: chances[answers].log())
    reading = torch.tensor([[5.0 * (word in following) for word in BLIP_WORDS] + [1, 0]])
    assert sorted(grounder.likely_answers(reading, len(following))) == ["blue", "green", "no pink", "red"]


@pytest.mark.parametrize("is_right", [True, False])
def test_held_out_questions_decide_how_far_the_grounder_is_followed(is_right, blip, encoder, tmp_path, monkeypatch):
    colours, random = ["red", "green", "blue"], np.random.default_rng(0)
    opinions = {f"what {n}": random.integers(3) for n in range(160)}
    truth = opinions if is_right else dict.fromkeys(opinions, 0)  # known only to the grounder, or only from the labels
    readings = {question: torch.eye(3)[index].log_softmax(0) for question, index in opinions.items()}
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(BlipGrounder, "read", lambda _, pictures, asked: torch.stack([readings[one] for one in asked]))
    table = {colour: torch.eye(3)[index] for index, colour in enumerate(colours)}
    monkeypatch.setattr(
        BlipGrounder, "answer_table", lambda _, names: torch.stack([table.get(one, torch.ones(3)) for one in names])
    )
    rows = []
    for n, (question, index) in enumerate(truth.items()):
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(file := tmp_path / f"{n}.png")
        rows.append({"image": file, "question": question, "answer": colours[index] if n > 5 else f"rare {n}"})
    settings = QUICK["settings"] | {"grounder": str(blip), "holdout": 0.5, "folds": 1}
    options = QUICK | {"epochs": 20, "learning_rate": 0.01, "settings": settings}
    record = hf_mcan.train(write_table(tmp_path / "a.csv", rows[:100]), tmp_path / "model", encoder=encoder, **options)
    accuracy = hf_mcan.evaluate(tmp_path / "model", write_table(tmp_path / "new.csv", rows[100:]))["accuracy"]
    assert accuracy > 90 and (record["grounder_share"] > 0) == is_right
    assert any("can write any answer" in caution for caution in record["scores"]["cautions"]) == is_right


def test_fine_tuning_drops_the_share_of_a_grounder_that_is_wrong_about_the_new_data(grounded, tmp_path):
    random, rows = np.random.default_rng(0), []
    for n in range(20):
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(file := tmp_path / f"{n}.png")
        rows += [
            {"image": file, "question": "what " + "it " * index, "answer": BLIP_WORDS[10 + index % 6]}
            for index in range(10)
        ]
    parent = with_share(shutil.copytree(grounded, tmp_path / "parent"), 0.95)
    options = {"epochs": 10, "learning_rate": 0.01, "settings": {"holdout": 0.5, "folds": 1, "question_only": False}}
    record = hf_mcan.train(write_table(tmp_path / "more.csv", rows), tmp_path / "tuned", from_model=parent, **options)
    assert record["grounder_share"] == 0


def test_a_correction_overrules_the_grounders_share_only_where_it_is(grounded, picture, tmp_path):
    parent = with_share(shutil.copytree(grounded, tmp_path / "parent"), 0.95)
    more = write_table(tmp_path / "more.csv", [{"image": picture, "question": "it it it", "answer": "pink"}])
    record = hf_mcan.train(more, tmp_path / "tuned", from_model=parent, epochs=30, learning_rate=0.03)
    before, after = record["rehearsal"]["before"], record["rehearsal"]["after"]
    assert (before["new"], after["new"]) == (0, 100) and after["old"] < before["old"] + 15 < 100


def test_more_data_is_learnt_without_the_grounders_share_which_stays(grounded, picture, tmp_path):
    rows = [{"image": picture, "question": f"what {n % 4}", "answer": "red"} for n in range(200)]
    options = {"epochs": 1, "settings": {"holdout": 0}}
    records = [
        hf_mcan.train(
            write_table(tmp_path / "more.csv", rows),
            tmp_path / f"tuned-{share}",
            from_model=with_share(shutil.copytree(grounded, tmp_path / f"parent-{share}"), share),
            **options,
        )
        for share in (0, 0.7)
    ]
    assert records[0]["weights"] == records[1]["weights"] and records[1]["grounder_share"] == 0.7


def test_without_a_reading_the_grounders_share_is_not_taken():
    model, batch = tiny_model("mcan", grounded_dim=3, grounder_share=0.9), random_batch()
    assert_close(model(**batch, grounded_feats=torch.zeros(3, 3)).logits, model(**batch).logits)


def test_a_grounder_that_knows_the_labels_proposes_more_answers(blip, encoder, picture, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "PROPOSED_ANSWERS", 2)
    rows = [{"image": picture, "question": f"what {n}", "answer": f"thing{n}"} for n in range(4)]
    options = QUICK | {"epochs": 0, "settings": {"grounder": str(blip), "holdout": 0}, "overwrite": True}
    counts = []
    for enough in (building.APT, 0):  # it gives these labels little chance, which only the second takes for enough
        monkeypatch.setattr(building, "APT", enough)
        hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", encoder=encoder, **options)
        counts.append(len(hf_mcan.ask(tmp_path / "model", picture, "what", top_k=99)))
    assert counts[0] <= 4 + 2 < counts[1]


@pytest.mark.parametrize(
    ("people", "answers", "is_own", "warns"),
    [(100, 100, True, True), (99, 99, True, False), (100, 2, True, False), (100, 100, False, False)],
)
def test_the_grounders_own_rows_are_warned_of_beside_enough_open_answers(
    people, answers, is_own, warns, blip, encoder, picture, cli
):
    marks = ["person"] * people + [f"model:{blip.name if is_own else 'another'}"] * 3
    rows = [
        {"image": picture, "question": f"what {n}", "answer": f"thing{n % answers}", "labelled_by": mark}
        for n, mark in enumerate(marks)
    ]
    flags = f"--encoder {encoder} --text-encoder none --epochs 0 --set holdout=0 --set grounder={blip}"
    status, _, log = cli(f"train {write_table(Path('a.csv'), rows)} -o model {flags}")
    assert status == 0 and (f"3 answers come from {blip.name}" in log) == warns


def test_the_default_preset_is_announced_with_its_time(blip, encoder, text_encoder, shapes, cli, monkeypatch):
    monkeypatch.setattr(choosing, "DEFAULT_ENCODER", encoder)
    monkeypatch.setattr(recipes, "ENGLISH_ENCODER", text_encoder)
    monkeypatch.setitem(PRESETS, "balanced", replace(PRESETS["balanced"], grounder=str(blip)))
    for flags, said in (
        ("", "Preset balanced:"),
        (f"--encoder {encoder}", "Preset fast, since"),
        ("--preset fast", "Preset fast:"),
    ):
        status, _, log = cli(f"train {shapes}/test.csv -o model --overwrite --epochs 0 --set holdout=0 {flags}")
        processor = hf_mcan.MCANProcessor.from_pretrained("model")
        assert status == 0 and said in log and "Training takes a minute or less" in log
        assert (processor.grounder is not None, processor.encoder.half) == (not flags, "--encoder" not in flags)


def test_half_precision_changes_features_by_rounding_alone(encoder, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: True)
    exact = hf_mcan.ImageEncoder.from_name(encoder)
    [ours], [theirs] = (one.encode([one.resize(Image.open(picture))]) for one in (exact.in_half(True), exact))
    assert 0 < abs(ours.features - theirs.features).max() < 0.1 and (ours.boxes == theirs.boxes).all()
    assert ours.encoder != theirs.encoder
    hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(["a"]), exact)(regions=ours, text="a")
