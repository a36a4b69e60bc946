import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, VARIANTS, make_encoder, random_batch, run_python, tiny_model, tiny_processor, without
from PIL import Image

import hf_mcan


def exported_logits(folder, batch):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {one.name: batch[one.name].numpy() for one in session.get_inputs()})[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_onnx_matches_pytorch_at_other_shapes(name, tmp_path):
    (model := tiny_model(name)).save_pretrained(tmp_path / "model")
    tiny_processor().save_pretrained(tmp_path / "model")
    hf_mcan.export(tmp_path / "model", tmp_path / "onnx")
    for sizes in (((6, 0, 16, 3), (13, 5, 0, 21)), ((1,), (1,))):
        batch = random_batch(*sizes)
        np.testing.assert_allclose(exported_logits(tmp_path / "onnx", batch), model(**batch).logits.detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["mcan", "ban", "dcn"])
def test_int8_is_smaller_and_close(name, tmp_path):
    (model := tiny_model(name, hidden_size=256)).save_pretrained(tmp_path / "model")
    tiny_processor().save_pretrained(tmp_path / "model")
    hf_mcan.export(tmp_path / "model", tmp_path / "onnx", int8=True)
    assert (tmp_path / "onnx" / "model.onnx").stat().st_size < 0.6 * 4 * model.num_parameters()
    np.testing.assert_allclose(
        exported_logits(tmp_path / "onnx", random_batch()), model(**random_batch()).logits.detach(), atol=0.06
    )


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_other_encoders_export(kind, tmp_path):
    tiny_model("mcan", visual_feat_dim=16).save_pretrained(tmp_path / "model")
    tiny_processor(make_encoder(kind, tmp_path / "encoder")).save_pretrained(tmp_path / "model")
    assert hf_mcan.export(tmp_path / "model", tmp_path / "onnx")["image_encoder"] < 1e-4


def test_from_a_jpeg_and_a_string_to_an_answer_without_torch(trained, picture, tmp_path):
    hf_mcan.export(trained, tmp_path / "onnx")
    Image.open(picture).save(jpeg := tmp_path / "picture.jpg")
    code = without("torch", "hf_mcan", "transformers") + (ROOT / "examples" / "ask_with_onnx.py").read_text()
    for question in ("What colour is it?", "?"):
        score, answer = run_python("-c", code, tmp_path / "onnx", jpeg, question).stdout.split()
        assert {"score": pytest.approx(float(score), abs=2e-4), "answer": answer} == hf_mcan.ask(
            trained, jpeg, question
        )[0]
