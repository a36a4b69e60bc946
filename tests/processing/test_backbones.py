"""Every row of the table, and the blocks that a model may own."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from helpers import QUICK, TINY_TRANSFORMER, make_encoder, tiny_processor, weights_of
from PIL import Image
from torch.testing import assert_close

import hf_mcan
from hf_mcan import ImageEncoder, InputError
from hf_mcan.features.answer_vectors import patch_projection
from hf_mcan.processing.backbones import BACKBONES
from hf_mcan.processing.packing import with_packed_weights

PATCHES = TINY_TRANSFORMER | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WINDOWS = {"image_size": 32, "patch_size": 4, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}
TEXT = TINY_TRANSFORMER | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0}
NAFLEX = TINY_TRANSFORMER | {"num_patches": 16, "patch_size": 8}
TINY = {
    **dict.fromkeys(["siglip_vision_model", "clip_vision_model", "dinov2", "vit", "beit", "deit"], PATCHES),
    **dict.fromkeys(["dinov2_with_registers", "dinov3_vit"], PATCHES | {"num_register_tokens": 9}),
    **dict.fromkeys(["siglip", "clip", "blip"], {"vision_config": PATCHES, "text_config": TEXT}),
    "siglip2": {"vision_config": NAFLEX, "text_config": TEXT},
    "siglip2_vision_model": NAFLEX,
    **dict.fromkeys(["convnext", "convnextv2"], STAGES | {"num_stages": 2}),
    **dict.fromkeys(["swin", "swinv2"], WINDOWS),
    "resnet": STAGES | {"embedding_size": 8},
    "regnet": STAGES | {"embedding_size": 8, "groups_width": 8},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
}
PICTURE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def saved(model_type, folder, **settings):
    auto = hf.AutoModelForVisualQuestionAnswering if model_type == "blip" else hf.AutoModel
    auto.from_config(hf.AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    return folder


def test_every_row_is_tried():
    assert BACKBONES.keys() - TINY.keys() == {"detr", "timm_wrapper"}  # those two with their real weights


@pytest.mark.parametrize("model_type", TINY)
def test_a_rows_cells_are_its_patches(model_type, tmp_path):
    encoder = ImageEncoder.from_name(saved(model_type, tmp_path, **TINY[model_type]), grid=1, image_size=32)
    [regions] = tiny_processor(encoder).to_regions([PICTURE])
    states, leading, _ = encoder.network.encoder.tokens(encoder.normalizer(torch.from_numpy(PICTURE[None])))
    assert states.shape[1] - leading in (1, 16) and (len(regions.features), regions.whole) == (2, 1)
    assert_close(torch.from_numpy(regions.features[0]), states[0, leading:].mean(0))
    [in_int8] = tiny_processor(encoder.in_half(True, True)).to_regions([PICTURE])
    assert np.abs(in_int8.features - regions.features).max() <= 0.1 * np.abs(regions.features).max()


def test_naflex_gets_the_patches_that_its_own_processor_makes(tmp_path):
    [regions] = tiny_processor(saved("siglip2_vision_model", tmp_path, **NAFLEX)).to_regions([PICTURE])
    inputs = hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)(
        Image.fromarray(PICTURE), return_tensors="pt"
    )
    expected = hf.AutoModel.from_pretrained(tmp_path)(**inputs).pooler_output[0]
    assert_close(torch.from_numpy(regions.features[regions.whole]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["yolos", "vit_mae", "conditional_detr", "bert"])
def test_an_architecture_with_no_row_is_refused_by_name(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "num_channels": 3}))
    with pytest.raises(ValueError, match=f"'{model_type}' is not a known image encoder"):
        ImageEncoder.from_name(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "blocks"),
    [*((name, 1) for name in ("siglip_vision_model", "siglip2_vision_model", "clip_vision_model", "dinov2", "vit"))]
    + [("vit", 2), *((name, "all") for name in ("siglip_vision_model", "dinov2", "resnet"))],
)
def test_moving_the_cut_changes_no_logit_until_the_blocks_are_trained(model_type, blocks, shapes, picture, tmp_path):
    encoder = saved(model_type, tmp_path / "encoder", **TINY[model_type] | {"num_hidden_layers": 2})
    exact = {"half_encoders": False}
    options = {"encoder": encoder, "image_size": 48, "text_encoder": "none", "epochs": 0}
    hf_mcan.train(shapes / "test.csv", tmp_path / "frozen", settings=exact, **options)
    hf_mcan.train(shapes / "test.csv", tmp_path / "tuned", settings=exact | {"tuned_blocks": blocks}, **options)
    frozen, tuned = (hf_mcan.explain(tmp_path / name, picture, "what colour") for name in ("frozen", "tuned"))
    assert_close(tuned.regions.features, frozen.regions.features, atol=1e-4, rtol=1e-4)
    assert (tuned.regions.grid, tuned.regions.whole, tuned.region_weights.shape) == ((3, 3), 9, (10,))


@pytest.mark.parametrize(("blocks", "takes"), [(1, "image_states"), ("all", "pixel_values")])
def test_a_model_trains_the_blocks_that_it_owns(blocks, takes, shapes, picture, tmp_path):
    siglip = make_encoder("siglip-with-text", tmp_path / "siglip")
    options = QUICK | {"encoder": siglip, "epochs": 15, "settings": QUICK["settings"] | {"tuned_blocks": blocks}}
    hf_mcan.train(shapes / "train.csv", model := tmp_path / "model", **options)
    hf_mcan.train(shapes / "test.csv", tmp_path / "more", from_model=model, epochs=1)
    name = next(name for name in weights_of(model) if "image_blocks" in name and name.endswith("0.mlp.fc1.weight"))
    before = hf.SiglipVisionModel.from_pretrained(siglip).encoder.layers[0].mlp.fc1.weight
    assert 0 < (weights_of(model)[name] - before).abs().max() < 0.05
    assert hf_mcan.evaluate(tmp_path / "more", shapes / "test.csv")["accuracy"] > 90

    inputs = hf.AutoProcessor.from_pretrained(model)(picture, "What colour is it?")
    logits = hf.AutoModelForVisualQuestionAnswering.from_pretrained(model)(**inputs).logits
    assert takes in inputs and hf.pipeline("vqa", model=str(model))(picture, "What colour is it?")[0]["answer"] == "red"

    if blocks == "all":  # an export takes long, and the two differ only in where the frozen part ends
        return
    hf_mcan.export(model, onnx := tmp_path / "onnx")
    pixels = hf.AutoProcessor.from_pretrained(model).encoder.resize(Image.open(picture))[None]
    features, boxes = onnxruntime.InferenceSession(onnx / "image_encoder.onnx").run(None, {"pixels": pixels})
    given = {name: value.numpy() for name, value in inputs.items()}
    given |= {"visual_feats": features, "visual_pos": boxes, "visual_attention_mask": np.ones((1, 10), np.int64)}
    session = onnxruntime.InferenceSession(onnx / "model.onnx")
    [exported] = session.run(["logits"], {one.name: given[one.name] for one in session.get_inputs()})
    assert_close(torch.from_numpy(exported), logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "blocks", "message"), [("resnet", 1, "tuned_blocks=all"), ("siglip", 2, "0 to 1")])
def test_blocks_that_are_not_there_are_refused(kind, blocks, message, shapes, tmp_path):
    with pytest.raises(InputError, match=message):
        encoder = make_encoder(kind, tmp_path / "encoder")
        hf_mcan.train(shapes / "test.csv", tmp_path / "model", encoder=encoder, settings={"tuned_blocks": blocks})


def test_siglips_projection_is_what_its_pooling_attention_does_to_one_patch(encoder):
    encoder = ImageEncoder.from_name(encoder)
    attention = encoder.grid_encoder().model.head.attention
    patches = torch.randn(2, 1, attention.embed_dim)
    pooled = attention(patches, patches, patches)[0]
    projected = patches @ patch_projection(encoder, attention.embed_dim)
    assert_close(projected[0] - projected[1], pooled[0] - pooled[1], atol=2e-3, rtol=0)


def test_the_quicker_gelu_beside_int8_layers_is_the_same_function():
    usual, states = hf.activations.GELUTanh(), torch.linspace(-200, 200, 40_001)
    [quick] = with_packed_weights(torch.nn.Sequential(usual), int8=True)
    assert quick is not usual
    assert_close(quick(states), usual(states), atol=1e-6, rtol=1e-6)
