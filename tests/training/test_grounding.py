"""A pretrained VQA model as the second expert, and the rule that mixes it with the network."""

import json
import logging
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import BLIP_WORDS, QUICK, write_table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from transformers import pipeline

import hf_mcan
from hf_mcan import InputError
from hf_mcan.processing.answer_tree import AnswerTree
from hf_mcan.processing.blip import BlipGrounder
from hf_mcan.processing.grounder import Grounder
from hf_mcan.questions.answer_list import common_answers
from hf_mcan.training import choosing, mixing, recipes

QUESTIONS = ["What colour is it?", "Is it?"]
COLOURS = ["red", "green", "blue", "purple"]


def blips_own(blip, pixel_values, question, answer):
    """The log-probability of a whole answer, from `transformers` alone."""
    model, tokenizer = hf.BlipForQuestionAnswering.from_pretrained(blip), hf.AutoTokenizer.from_pretrained(blip)
    asked, given = (tokenizer(text, return_tensors="pt").input_ids for text in (question, answer))
    asked[0, 0], given[0, 0] = len(BLIP_WORDS) + 1, len(BLIP_WORDS)
    picture = model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state
    states = model.text_encoder(asked, encoder_hidden_states=picture).last_hidden_state
    logits = model.text_decoder(given, encoder_hidden_states=states).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, given[0, 1:, None]).sum().item()


@pytest.mark.parametrize("among_many", [False, True])
def test_whole_answers_get_blips_own_probabilities(blip, picture, among_many):
    grounder, answers = Grounder.from_name(blip), ["Red", "no_pink", "no red", "no", "it is green"]
    others = [f"{one} {other}" for one in BLIP_WORDS[5:] for other in ("yes", "blue")] * among_many
    offered = (torch.arange(len(answers + others)) < len(answers)).expand(2, -1) if among_many else None
    pixels = grounder.resize(Image.open(picture))
    scores = grounder.score(
        grounder.encode_questions(grounder.encode_images([pixels]), QUESTIONS), answers + others, offered
    )
    pixel_values = grounder.normalizer(torch.tensor(pixels[None]))
    expected = [[blips_own(blip, pixel_values, text, one.replace("_", " ")) for one in answers] for text in QUESTIONS]
    np.testing.assert_allclose(scores[:, : len(answers)], expected, atol=1e-3)


def test_an_open_question_is_scored_alike_beside_one_with_choices(blip, picture):
    grounder = Grounder.from_name(blip)
    answers = [" ".join(words) for words in product(BLIP_WORDS[5:11], repeat=4)]
    states = grounder.encode_questions(grounder.encode_images([grounder.resize(Image.open(picture))]), QUESTIONS)
    offered = torch.arange(len(answers)) < torch.tensor([[len(answers)], [2]])
    alone, together = grounder.score(states, answers), grounder.score(states, answers, offered)
    np.testing.assert_allclose(together[0], alone[0], atol=1e-4)
    thorough = replace(grounder, prefixes=12).score(states, answers, offered)
    np.testing.assert_allclose(together[1], thorough[1], atol=1e-4)
    assert abs(together[0] - thorough[0]).max() > 0.1


@given(st.sets(st.lists(st.integers(2, 5), max_size=4).map(tuple), min_size=1), st.integers(1, 6))
def test_answers_never_share_more_than_all_the_probability(answers, count):
    tree, start = AnswerTree(list(answers), start=0, end=1), torch.zeros(1, 1, dtype=torch.long)
    following = torch.randn(len(tree.tokens), 6).log_softmax(-1)
    nodes = tree.likeliest(tree.log_probabilities(start, following[start]), count, None)
    assert nodes[0, 0] == 0 and {tree.parents[node].item() for node in nodes[0]} <= {-1, *nodes[0].tolist()}
    assert 0 < tree.log_probabilities(nodes, following[nodes])[0, tree.leaves].exp().sum() <= 1 + 1e-5


def test_pictures_encoded_together_get_what_each_would_alone(blip):
    grounder, random = Grounder.from_name(blip), np.random.default_rng(0)
    pixels, asked = list(random.integers(256, size=(2, 224, 224, 3), dtype=np.uint8)), [*QUESTIONS, "what", "is it red"]

    def read(pixels, questions):
        return grounder.encode_questions(grounder.encode_images(pixels), questions)

    alone = [read([pixels[row // 2]], [text])[0] for row, text in enumerate(asked)]
    assert_close(read(pixels, asked), alone, atol=1e-5, rtol=1e-5)
    assert abs(read(pixels[::-1], asked)[0] - alone[0]).max() > 1e-4


def test_the_cache_the_pipeline_and_a_users_collator_agree(grounded, shapes, tmp_path):
    examples = hf_mcan.load_examples(shapes / "test.csv")
    cached = [one["score"] for one in hf_mcan.predict(grounded, examples, scores=True)]
    vqa = hf.pipeline("vqa", model=str(grounded))
    assert [best["score"] for [best] in vqa(examples, top_k=1)] == pytest.approx(cached, abs=5e-3)
    batch = hf_mcan.VQACollator(vqa.processor, vqa.model.config)(list(examples))
    assert (logits := vqa.model(**batch).logits).sigmoid().amax(1).tolist() == pytest.approx(cached, abs=5e-3)
    assert not torch.allclose(vqa.model(**batch | {"grounded_feats": batch["grounded_feats"].flip(1)}).logits, logits)
    assert hf_mcan.evaluate(grounded, examples)["accuracy"] > 90
    assert hf_mcan.ask(grounded, examples[0]["image"], QUESTIONS[0], plot=tmp_path / "why.png")[0]["answer"] == "red"


@pytest.mark.parametrize("model", ["grounded", "trained"])
def test_scores_add_up(model, request, picture):
    vqa = hf.pipeline("vqa", model=str(request.getfixturevalue(model)))
    for answers in vqa(picture, [*QUESTIONS, "Is it red?", "?"], top_k=None):
        assert sum(one["score"] for one in answers) <= 1 + 1e-4
    scores = {one["answer"]: one["score"] for one in vqa(picture, "?", top_k=None)}
    [best, _] = vqa(picture, "?", candidate_labels=["red", "yes"])
    assert best["score"] == pytest.approx(scores[best["answer"]] / (scores["red"] + scores["yes"]), abs=0.02)


def test_the_list_is_the_labels_and_the_common_answers(grounded):
    answers = hf.AutoConfig.from_pretrained(grounded).answers
    assert sorted(answers) == sorted(common_answers()) and set(answers[:5]) == {"red", "green", "blue", "yes", "no"}


def test_a_picture_is_encoded_once_for_all_its_questions(grounded, shapes, picture, tmp_path, monkeypatch):
    seen, encode = [], BlipGrounder.encode_images
    monkeypatch.setattr(BlipGrounder, "encode_images", lambda blip, pixels: seen.extend(pixels) or encode(blip, pixels))
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    for _ in range(2):
        hf_mcan.predict(grounded, shapes / "test.csv")
    vqa = hf.pipeline("vqa", model=str(grounded))
    assert len(vqa(picture, QUESTIONS * 20) + vqa(picture, QUESTIONS)) == 42 and len(seen) == 12 + 1


def test_it_never_answers_without_its_grounder(grounded, shapes, default_parts, picture, tmp_path, monkeypatch):
    encoder = default_parts["encoder"]
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    store, vqa = (
        hf_mcan.extract(shapes / "images", tmp_path / "store", encoder=encoder),
        hf.pipeline("vqa", str(grounded)),
    )
    with pytest.raises(InputError, match="needs the pictures"):
        hf_mcan.predict(grounded, shapes / "test.csv", features=store.folder)
    with pytest.raises(InputError, match="needs the pictures"):
        vqa(next(iter(store.values())), "what")
    with pytest.raises(ValueError, match="grounded_feats"):
        vqa.model(**dict(vqa.processor(picture, "what")) | {"grounded_feats": None})
    with pytest.raises(InputError, match="Leave out --features"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", features=store.folder, preset="best")
    with pytest.raises(InputError, match="cannot answer questions"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", encoder=encoder, settings={"grounder": encoder})


@pytest.fixture
def oracle(blip, encoder, tmp_path, monkeypatch):
    """A grounder that answers "what N" with colour N % 4, rows for it, and a way to train with it."""
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    random, encoded = np.random.default_rng(0), []

    def encode(_, pixels, questions):
        encoded.extend(questions)
        return [np.array([[int(one.split()[-1]) % 4]], np.float32) for one in questions]

    def score(_, states, answers, offered=None):
        rest = np.log(0.2 / len(answers))
        return np.stack([np.where(np.array(answers) == COLOURS[int(one[0, 0])], np.log(0.8), rest) for one in states])

    def rows(numbers, answer=lambda n: COLOURS[n % 4], **cells):
        for n in numbers:
            Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(file := tmp_path / f"{n}.png")
            yield {"image": file, "question": f"what {n}", "answer": answer(n)} | cells

    def train(rows, name="model", epochs=10, **settings):
        settings = QUICK["settings"] | {"grounder": str(blip)} | settings
        options = QUICK | {"epochs": epochs, "learning_rate": 0.01, "settings": settings, "encoder": encoder}
        return hf_mcan.train(write_table(tmp_path / f"{name}.csv", list(rows)), tmp_path / name, **options)

    def accuracy(rows, name="model"):
        return hf_mcan.evaluate(tmp_path / name, write_table(tmp_path / "new.csv", list(rows)))["accuracy"]

    monkeypatch.setattr(Grounder, "encode_questions", encode)
    monkeypatch.setattr(Grounder, "score", score)
    monkeypatch.setattr(mixing, "common_answers", lambda: [*COLOURS, "maroon", *common_answers()[:50]])
    return type("Oracle", (), {"rows": rows, "train": train, "accuracy": accuracy, "encoded": encoded})


@pytest.mark.parametrize("labels", [1, 10, 150])
def test_a_grounder_that_knows_is_followed_from_the_first_label(oracle, labels):
    scores = oracle.train(oracle.rows(n for n in range(4 * labels // 3 + 1) if n % 4 < 3))["scores"]
    assert oracle.accuracy(oracle.rows(range(400, 440))) == 100  # with purple, which no label gave
    assert labels < 150 or scores["accuracy"] == scores["grounder_accuracy"] == 100 > scores["network_accuracy"] + 30


def test_a_grounder_that_adds_nothing_is_dropped_having_seen_only_the_held_out_rows(oracle, tmp_path):
    scores = oracle.train(oracle.rows(range(400), lambda n: "steel"), epochs=1, holdout=0.5)["scores"]
    assert (scores["accuracy"], scores["grounder_accuracy"], len(oracle.encoded)) == (100, 0, 200)
    vqa = hf.pipeline("vqa", model=str(tmp_path / "model"))
    assert vqa.processor.grounder is None and vqa.model.config.answers == ["steel"]


def test_the_probe_answers_what_an_untrained_network_cannot(default_parts, shapes, tmp_path):
    for probe in (True, False):
        options = default_parts | {"epochs": 1, "learning_rate": 1e-9, "settings": {"probe": probe, "folds": 1}}
        hf_mcan.train([shapes / "train.csv"] * 8, tmp_path / str(probe), **options)
    accuracies = [hf_mcan.evaluate(tmp_path / one, shapes / "test.csv")["accuracy"] for one in ("True", "False")]
    assert accuracies[0] > 90 > 60 > accuracies[1]


def test_a_probe_of_more_questions_has_more_frequencies_and_loads_with_them(default_parts, shapes, tmp_path):
    rows = len(hf_mcan.load_examples(shapes / "train.csv"))
    copies, options = 600 // rows + 1, default_parts | {"epochs": 0, "settings": {"probe": True, "holdout": 0}}
    hf_mcan.train([shapes / "train.csv"] * copies, tmp_path, **options)
    model = hf.AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path)
    assert model.probe.frequencies.shape[1] == 2 * copies * rows and model.probe.weight.any()


def test_held_out_answers_do_not_help_to_score_themselves(oracle):
    scores = oracle.train(oracle.rows(range(40), lambda n: f"thing{n}"), epochs=1)["scores"]
    assert scores["answers_covered"] == 0 == scores["accuracy"]


def test_the_mix_is_inside_the_weights_digest(grounded):
    model = hf.AutoModelForVisualQuestionAnswering.from_pretrained(grounded)
    recorded = json.loads((grounded / "training.json").read_text())["weights"]
    assert hf_mcan.saving.history.weights_digest(model) == recorded
    model.mix.grounder_weight += 0.1
    assert hf_mcan.saving.history.weights_digest(model) != recorded


@pytest.mark.parametrize(("taught", "kept"), [("steel", 60), ("brass", 0)])
def test_a_teachers_rows_are_kept_only_if_they_help(oracle, taught, kept):
    def truth(n):
        return "steel" if n % 10 < 4 or not kept else f"thing{n}"

    people = [row | {"question": "what 0"} for row in oracle.rows(range(20), truth, labelled_by="person")]
    teacher = [
        row | {"question": "what 0"} for row in oracle.rows(range(20, 80), lambda n: taught, labelled_by="model:a")
    ]
    record = oracle.train(people + teacher, epochs=30, grounder="none", feature_noise=0)
    assert sum(record["teachers"].values()) == kept


def test_corrections_overrule_a_trusted_grounder_only_where_they_are(oracle, tmp_path):
    oracle.train(oracle.rows(range(100)))
    fixes = [row | {"question": f"is it {n}"} for n, row in enumerate(oracle.rows(range(200, 204), lambda n: "maroon"))]
    hf_mcan.train(
        write_table(tmp_path / "fixes.csv", fixes),
        tmp_path / "tuned",
        from_model=tmp_path / "model",
        settings={"holdout": 0},
    )
    assert oracle.accuracy(fixes, "tuned") == 100 == oracle.accuracy(oracle.rows(range(400, 440)), "tuned")


def test_naming_a_default_changes_nothing(blip, encoder, text_encoder, shapes, cli, monkeypatch, caplog):
    monkeypatch.setattr(choosing, "DEFAULT_ENCODER", encoder)
    for module in (recipes, choosing):
        monkeypatch.setattr(module, "ENGLISH_ENCODER", str(text_encoder))
    monkeypatch.setitem(recipes.PRESETS, "balanced", {"grounder": str(blip)})
    caplog.set_level(logging.INFO)
    for flags, said, has_grounder in (
        ("", "Preset balanced.", True),
        (f"--encoder {encoder} --text-encoder {text_encoder} --recipe small-data", "Preset balanced.", True),
        ("--text-encoder none", "Preset fast, since", False),
    ):
        status, out, log = cli(f"train {shapes}/test.csv -o model --overwrite --epochs 0 {flags}")
        processor = hf_mcan.MCANProcessor.from_pretrained(Path("model"))
        assert status == 0 and said in log and processor.encoder.half and bool(processor.grounder) == has_grounder
        assert ("The grounder alone" in out) == ("The network alone" in out) == has_grounder and "\x1b" not in log


def test_half_precision_changes_features_by_rounding_alone(encoder, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: True)
    exact = hf_mcan.ImageEncoder.from_name(encoder)
    [ours], [theirs] = (one.encode([one.resize(Image.open(picture))]) for one in (exact.in_half(True), exact))
    assert 0 < abs(ours.features - theirs.features).max() < 0.1 and (ours.boxes == theirs.boxes).all()
    assert ours.encoder != theirs.encoder
    hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(["a"]), exact)(regions=ours, text="a")


def test_int8_features_are_close_and_never_mixed_with_others_unnoticed(encoder, shapes, picture, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: False)
    monkeypatch.setattr(hf_mcan.features.extracting, "DEFAULT_ENCODER", encoder)
    exact, key = hf_mcan.ImageEncoder.from_name(encoder), Path(picture).stem
    if not (quick := exact.at_its_quickest()).int8:
        pytest.skip("int8 needs an x86 processor")
    [ours], [theirs] = (one.encode([one.resize(Image.open(picture))]) for one in (quick, exact))
    assert 0 < abs(ours.features - theirs.features).max() < 0.1
    with pytest.warns(match="another precision"):
        hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(["a"]), exact)(regions=ours, text="a")
    hf_mcan.extract(picture, tmp_path / "exact", encoder=encoder)
    for name, identity in (("exact", exact.identity), ("new", quick.identity)):  # a store goes on as it began
        assert hf_mcan.extract(shapes / "images", tmp_path / name)[key].encoder == identity
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_int8", lambda device: False)  # as on a GPU
    with pytest.raises(hf_mcan.InputError, match="holds features from .*int8"):
        hf_mcan.extract(picture, tmp_path / "new")


def test_bf16_and_fp32_are_never_mixed_unnoticed(encoder, shapes, picture, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_int8", lambda device: False)
    monkeypatch.setattr(hf_mcan.features.extracting, "DEFAULT_ENCODER", encoder)
    options, features = {"encoder": encoder, "text_encoder": "none", "settings": {"half_encoders": True}}, []
    for has_bf16, source in ((True, picture), (False, shapes / "images")):
        monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device, has=has_bf16: has)
        features.append(hf_mcan.prepare(shapes / "test.csv", **options)["train_dataset"].first_regions().features)
        hf_mcan.extract(source, tmp_path / "store")
    assert (features[0] != features[1]).any() and caplog.text.count("began in bf16") == 1


def test_a_model_keeps_int8(default_parts, shapes, tmp_path):
    settings = default_parts["settings"] | {"half_encoders": True, "int8_encoders": True}
    options = default_parts | {"preset": "balanced", "epochs": 12, "settings": settings}
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", **options)
    vqa = pipeline("vqa", model=str(tmp_path / "model"))
    assert vqa.processor.encoder.int8 and vqa.processor.grounder.int8
    assert hf_mcan.evaluate(vqa, shapes / "test.csv")["accuracy"] > 90
