import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, make_encoder, random_batch, run_python, tiny_model, tiny_processor, without
from PIL import Image
from transformers import pipeline

import hf_mcan
from hf_mcan.processing.answer_tree import AnswerTree
from hf_mcan.sharing.graphs import quantize, write_graph
from hf_mcan.sharing.runner import Runner


def exported_logits(folder, batch):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {one.name: batch[one.name].numpy() for one in session.get_inputs()})[0]


# An export takes seconds, so these are the fewest variants that reach every kind of recurrent layer and attention.
@pytest.mark.parametrize("name", ["mcan-pretrained", "hiecoatt-parallel", "ban-counter", "dcn"])
def test_onnx_matches_pytorch_at_other_shapes(name, tmp_path):
    (model := tiny_model(name, mix="softmax")).save_pretrained(tmp_path / "model")
    tiny_processor().save_pretrained(tmp_path / "model")
    hf_mcan.export(tmp_path / "model", tmp_path / "onnx")
    for sizes in (((6, 0, 16, 3), (13, 5, 0, 21)), ((1,), (1,))):
        batch = random_batch(*sizes)
        np.testing.assert_allclose(exported_logits(tmp_path / "onnx", batch), model(**batch).logits.detach(), atol=1e-4)


def test_int8_is_smaller_and_close(tmp_path):
    (model := tiny_model("mcan", hidden_size=256)).save_pretrained(tmp_path / "model")
    tiny_processor().save_pretrained(tmp_path / "model")
    hf_mcan.export(tmp_path / "model", tmp_path / "onnx", int8=True)
    assert (tmp_path / "onnx" / "model.onnx").stat().st_size < 0.6 * 4 * model.num_parameters()
    assert "visual_pos" not in [one.name for one in onnx.load(tmp_path / "onnx" / "model.onnx").graph.input]
    np.testing.assert_allclose(
        exported_logits(tmp_path / "onnx", random_batch()), model(**random_batch()).logits.detach(), atol=0.06
    )


@pytest.mark.parametrize("name", hf_mcan.FAMILIES)
def test_torch_export_keeps_the_batch_size_free(name):
    model, batch, other = tiny_model(name), random_batch(), random_batch((3, 7, 1, 2, 2), (12, 2, 5, 5, 1))
    size = torch.export.Dim("batch", max=1024)
    program = torch.export.export(model, (), batch, dynamic_shapes={name: {0: size} for name in batch})
    torch.testing.assert_close(program.module()(**other).logits, model(**other).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "resnet"])
def test_other_encoders_export(kind, tmp_path):
    encoder = hf_mcan.ImageEncoder.from_name(make_encoder(kind, tmp_path / "encoder"), image_size=48)
    samples = [{"pixels": torch.randint(256, (count, 48, 48, 3), dtype=torch.uint8)} for count in (2, 3)]
    assert (
        write_graph(encoder.network, samples, {"pixels": ("batch",)}, ["features", "boxes"], tmp_path / "a.onnx") < 1e-4
    )


def test_in_int8_one_tokens_outliers_change_no_other_token(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Embedding(70, 128), twice := torch.nn.Linear(128, 128), twice)
    layers[0].weight.data[0, 0] = 1e4
    samples = [{"ids": torch.randint(1, 70, (2, 30))}] * 2
    write_graph(layers, samples, {"ids": ("batch",)}, ["out"], file := tmp_path / "a.onnx")
    quantize(file)
    assert file.stat().st_size < 0.4 * 4 * (70 + 128) * 128
    (ids := samples[0]["ids"])[0] = 0
    [out] = onnxruntime.InferenceSession(file).run(None, {"ids": ids.numpy()})
    np.testing.assert_allclose(out[1], layers(ids[1]).detach(), atol=0.04)


def test_the_export_decodes_the_same_prefixes_where_they_tie(tmp_path):
    class Prefixes(AnswerTree):
        def forward(self, scores):
            return self.likeliest(scores, 12, None)

    tree = Prefixes([[5, token] for token in range(6, 200)], 0, 1)
    samples = [{"scores": torch.zeros(count, len(tree.tokens))} for count in (2, 3)]
    assert write_graph(tree, samples, {"scores": ("batch",)}, ["prefixes"], tmp_path / "a.onnx") == 0


@pytest.mark.parametrize("name", ["fine_tuned", "ensemble"])
def test_from_a_jpeg_and_a_string_to_the_pipelines_answer_without_torch(name, fine_tuned, picture, tmp_path):
    model = fine_tuned if name == "fine_tuned" else ROOT / "tests" / "fixtures" / "format-1" / "trained" / "default"
    hf_mcan.export(model, folder := tmp_path / "onnx")
    Image.open(picture).save(jpeg := tmp_path / "picture.jpg")
    code = without("torch", "hf_mcan", "transformers") + (ROOT / "examples" / "ask_with_onnx.py").read_text()
    score, answer = run_python("-c", code, folder, jpeg, "What colour is it?").stdout.split()
    questions, vqa = ["What colour is it?", "?", "Is it [PAD] red?"], pipeline("vqa", model=str(model))
    for name in ("encoder", "question_encoder"):  # the export is in fp32
        setattr(vqa.processor, name, getattr(vqa.processor, name).in_half(False))
    expected = [
        [one | {"score": pytest.approx(one["score"], abs=2e-4)} for one in own]
        for own in vqa(str(jpeg), questions, top_k=2)
    ]
    assert {"score": float(score), "answer": answer} == expected[0][0]
    assert Runner(folder)(jpeg, questions, top_k=2) == expected
    assert not any(str(ROOT).encode() in file.read_bytes() for file in folder.glob("*.onnx"))
