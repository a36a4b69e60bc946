"""A chat model as the question encoder."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.nn import functional as F

import hf_mcan
from hf_mcan.processing.chat import INSTRUCTION, templated
from hf_mcan.processing.question_encoder import QuestionEncoder

QUESTIONS = ["Is it red?", "What colour is it, is it pink?"]


def test_the_states_are_those_of_each_whole_prompt_alone(llava):
    reader = QuestionEncoder.from_name(llava)
    pictures = list(np.random.default_rng(0).integers(256, size=(2, 512, 512, 3), dtype=np.uint8))
    states = iter(reader.encode_questions(reader.encode_images(pictures), QUESTIONS * 2))
    model, processor = hf.AutoModel.from_pretrained(llava), hf.AutoProcessor.from_pretrained(llava)
    for picture in pictures:
        for question, own in zip(QUESTIONS, states, strict=False):
            prompt = templated(processor, INSTRUCTION + question)
            inputs = processor(Image.fromarray(picture), prompt, add_special_tokens=False, return_tensors="pt")
            opening = 5 + len(processor.tokenizer.tokenize(INSTRUCTION))  # the picture's tokens come first
            with torch.no_grad():
                expected = F.layer_norm(model(**inputs).last_hidden_state[0, opening:], (16,))
            np.testing.assert_allclose(own, expected, atol=1e-4)


def test_a_network_starts_from_standardized_states_and_the_output_embedding(llava, default_parts, shapes):
    parts = hf_mcan.prepare(shapes / "train.csv", encoder=default_parts["encoder"], text_encoder=llava)
    model, processor, training = parts["model"], parts["processing_class"], parts["train_dataset"]
    batch = parts["data_collator"]([training[row] for row in range(len(training))])
    inputs = {name: batch[name] for name in ("text_feats", "attention_mask", "visual_feats")}
    words = model.model(**inputs).word_vectors[batch["attention_mask"].bool()]
    assert words.mean(0).abs().max() < 0.01 and (words.std(0) - 1).abs().max() < 0.05
    table = hf.AutoModelForImageTextToText.from_pretrained(llava).lm_head.weight
    red = (table - table.mean(0))[processor.tokenizer.convert_tokens_to_ids("red")]
    torch.testing.assert_close(model.classifier.weight[model.config.label2id["red"]], F.normalize(red, dim=0))


def test_it_trains_is_saved_whole_and_answers(llava, default_parts, shapes, picture, tmp_path):
    settings = {"hidden_size": 32, "final_fit": False, "question_only": False}
    options = {"encoder": default_parts["encoder"], "text_encoder": llava, "epochs": 20, "settings": settings}
    hf_mcan.train(shapes / "train.csv", tmp_path / "model", **options)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    vqa = hf.pipeline("vqa", model=str(moved))
    assert vqa(picture, "What colour is it?", top_k=1)[0]["answer"] == "red"
    assert vqa.processor.question_encoder.name == str(moved / "question_encoder") and (moved / "chat.py").exists()
    assert vqa.processor.token_ids(["is"]) == [vqa.processor.tokenizer.convert_tokens_to_ids(["is", "?"])]
    assert vqa.processor.tokenizer.convert_tokens_to_ids("<image>") not in vqa.processor.token_ids(["<image>"])[0]
    with pytest.raises(hf_mcan.InputError, match="cannot be exported"):
        hf_mcan.export(moved, tmp_path / "onnx")
