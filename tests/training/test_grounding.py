"""A pretrained VQA model's answer scores as a prior."""

import shutil

import pytest
import torch
import transformers as hf
from helpers import QUICK, TINY_TRANSFORMER, write_table
from PIL import Image
from torch.testing import assert_close

import hf_mcan
from hf_mcan import InputError
from hf_mcan.processing.blip import BlipGrounder
from hf_mcan.processing.grounder import Grounder

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] what colour is it ? red green blue yes no pink".split()  # noqa: SIM905
QUESTIONS = ["What colour is it?", "Is it?"]


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(WORDS) + 2, "bos_token_id": len(WORDS), "sep_token_id": 3}
    config = hf.BlipConfig(
        text_config=TINY_TRANSFORMER | tokens | {"encoder_hidden_size": 16},
        vision_config=TINY_TRANSFORMER | {"image_size": 64, "patch_size": 32},
    )
    model = hf.BlipForQuestionAnswering(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # BLIP's own start is too small for a picture to matter
    model.save_pretrained(folder := tmp_path_factory.mktemp("blip"))
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def grounded(blip, shapes, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grounded")
    settings = QUICK["settings"] | {"grounder": str(shutil.copytree(blip, folder / "blip"))}
    options = QUICK | {"epochs": 20, "settings": settings}
    hf_mcan.train(shapes / "train.csv", folder / "model", encoder=encoder, preset="best", **options)
    shutil.rmtree(folder / "blip")
    return folder / "model"


def test_a_reading_gives_blips_own_probabilities(blip, picture):
    grounder, model = Grounder.from_name(blip), hf.BlipForQuestionAnswering.from_pretrained(blip)
    pixels = grounder.resize(Image.open(picture))
    scores = torch.from_numpy(grounder.read(pixels, QUESTIONS)) @ grounder.answer_table(["Red", "no_pink"]).T
    for question, ours in zip(QUESTIONS, scores, strict=True):
        input_ids = hf.AutoTokenizer.from_pretrained(blip)(question, return_tensors="pt").input_ids
        input_ids[0, 0] = len(WORDS) + 1
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        pixel_values = grounder.normalizer(torch.from_numpy(pixels[None].copy()))
        [logits] = model.generate(input_ids, pixel_values, interpolate_pos_encoding=True, **options).logits
        assert_close(ours, logits[0].log_softmax(0)[[WORDS.index("red"), WORDS.index("no")]], atol=1e-4, rtol=1e-4)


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
    monkeypatch.setattr(BlipGrounder, "look", lambda *inputs: looks.append(1) or look(*inputs))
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


def test_what_a_grounder_cannot_do_is_refused(grounded, shapes, encoder, tmp_path):
    store = hf_mcan.extract(shapes / "images", tmp_path / "store", encoder=encoder)
    with pytest.raises(InputError, match="Leave out --features"):
        hf_mcan.predict(grounded, shapes / "test.csv", features=store.folder)
    with pytest.raises(InputError, match="takes pictures"):
        hf_mcan.explain(grounded, None, "why", regions=store["test-red-0"])
    with pytest.raises(InputError, match="cannot be exported"):
        hf_mcan.export(grounded, tmp_path / "onnx")
    with pytest.raises(InputError, match="cannot read a question"):
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", encoder=encoder, settings={"grounder": encoder})
