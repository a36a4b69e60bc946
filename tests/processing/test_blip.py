"""BLIP as a question encoder and as a teacher, and the precisions of the frozen encoders."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import BLIP_WORDS
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from transformers import pipeline

import hf_mcan
from hf_mcan.processing.answer_tree import AnswerTree
from hf_mcan.processing.grounder import Grounder
from hf_mcan.processing.question_encoder import QuestionEncoder

QUESTIONS = ["What colour is it?", "Is it?"]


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


def test_the_word_states_are_blips_own_and_no_decoder_is_loaded(blip, picture):
    reader = QuestionEncoder.from_name(blip)
    pixels = reader.resize(Image.open(picture))
    [states] = reader.encode_questions(reader.encode_images([pixels]), QUESTIONS[:1])
    model = hf.BlipForQuestionAnswering.from_pretrained(blip)
    asked = hf.AutoTokenizer.from_pretrained(blip)(QUESTIONS[0], return_tensors="pt").input_ids
    asked[0, 0] = len(BLIP_WORDS) + 1
    patches = model.vision_model(reader.normalizer(torch.tensor(pixels[None])), interpolate_pos_encoding=True)[0]
    assert_close(
        torch.tensor(states), model.text_encoder(asked, encoder_hidden_states=patches)[0][0], atol=1e-4, rtol=0
    )
    assert not any("decoder" in name for name in reader.network.state_dict())


def test_an_answers_vector_comes_from_the_output_embedding(blip):
    table = hf.BlipForQuestionAnswering.from_pretrained(blip).text_decoder.get_output_embeddings().weight.detach()
    expected = table[[10, 12]].mean(0) - table.mean(0)
    assert_close(QuestionEncoder.from_name(blip).answer_vectors([[10, 12]])[0], expected / expected.norm())


def test_half_precision_changes_features_by_rounding_alone(encoder, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: True)
    exact = hf_mcan.ImageEncoder.from_name(encoder)
    [ours], [theirs] = (one.encode([one.resize(Image.open(picture))]) for one in (exact.in_half(True), exact))
    assert 0 < abs(ours.features - theirs.features).max() < 0.1 and (ours.boxes == theirs.boxes).all()
    assert ours.encoder != theirs.encoder
    hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(["a"]), exact)(regions=ours, text="a")


def test_int8_is_close_and_its_store_goes_on_without_it(encoder, shapes, picture, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: False)
    monkeypatch.setattr(hf_mcan.features.extracting, "DEFAULT_ENCODER", encoder)
    exact, key = hf_mcan.ImageEncoder.from_name(encoder), Path(picture).stem
    if not (quick := exact.at_its_quickest()).runs_in_int8:
        pytest.skip("int8 needs an x86 processor")
    [ours], [theirs] = (one.encode([one.resize(Image.open(picture))]) for one in (quick, exact))
    assert 0 < abs(ours.features - theirs.features).max() < 0.1
    hf_mcan.FeatureStore.create(tmp_path / "exact", exact.identity, exact.to_dict())
    for name, identity in (("exact", exact.identity), ("new", quick.identity)):  # a store goes on as it began
        assert hf_mcan.extract(shapes / "images", tmp_path / name)[key].encoder == identity
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_int8", lambda device: False)  # as on a GPU
    Image.new("RGB", (9, 9)).save(tmp_path / "more.png")
    assert len(hf_mcan.extract(tmp_path / "more.png", tmp_path / "new")) == 49 and "began in int8" in caplog.text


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


def test_the_machine_that_runs_a_model_chooses_its_precision(pretrained, shapes, tmp_path, monkeypatch):
    def as_on(has_bf16, has_int8):
        monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: has_bf16)
        monkeypatch.setattr(hf_mcan.processing.encoder, "has_int8", lambda device: has_int8)

    options = {"from_model": pretrained, "epochs": 15, "learning_rate": 5e-3, "resume": True}
    options["settings"] = {"final_fit": False, "question_only": False}
    is_x86 = hf_mcan.processing.packing.has_int8(torch.device("cpu"))
    as_on(False, is_x86)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(hf_mcan.training.run, "guard", lambda *_: 1 / 0)
        hf_mcan.train(shapes / "train.csv", tmp_path, **options)
    as_on(True, False)  # the run goes on as on a GPU
    hf_mcan.train(shapes / "train.csv", tmp_path, **options)
    for precision, machine in {"int8" if is_x86 else "fp32": (False, is_x86), "bf16": (True, True)}.items():
        as_on(*machine)
        vqa = pipeline("vqa", model=str(tmp_path))
        assert vqa.processor.encoder.precision == vqa.processor.question_encoder.precision == precision
        assert hf_mcan.evaluate(vqa, shapes / "test.csv")["accuracy"] > 90


def test_a_gpu_without_bf16_encodes_in_fp16_and_no_gpu_plans_cudnn_kernels(fine_tuned, shapes, tmp_path, monkeypatch):
    encoders = hf_mcan.processing.encoder
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path))
    monkeypatch.setattr(encoders, "has_quick_bf16", lambda device: False)
    monkeypatch.setattr(encoders, "has_int8", lambda device: False)
    on_a_t4 = encoders.quickest_dtype(torch.device("cuda"))
    monkeypatch.setattr(encoders, "quickest_dtype", lambda device: on_a_t4)
    calls = set()
    attend = torch.nn.functional.scaled_dot_product_attention

    def noted(query, *rest, **options):
        calls.add((query.dtype, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    assert hf_mcan.evaluate(fine_tuned, shapes / "test.csv")["accuracy"] > 90
    assert (torch.float16, False) in calls and (torch.float16, True) not in calls
