"""MCAN against its equations."""

import pytest
import torch
from helpers import random_batch, tiny_model
from torch.nn import functional as F
from torch.testing import assert_close

from hf_mcan import MCANConfig, MCANForVisualQuestionAnswering
from hf_mcan.models.attention import AttentionOptions, GuidedAttention, SelfAttention
from hf_mcan.models.layers import Rows, dropout


@pytest.mark.parametrize(("preset", "count"), [("small", 57_812_491), ("large", 201_722_891)])
def test_the_presets_have_the_papers_parameters(preset, count):
    with torch.device("meta"):
        config = MCANConfig.preset(preset, vocab_size=20572, visual_feat_dim=2048, num_labels=3129)
        assert MCANForVisualQuestionAnswering(config).num_parameters() == count
    assert MCANConfig().to_dict() == MCANConfig.preset("small").to_dict()


def padded_logits(model, batch):
    """The paper, on padded tensors, with the model's weights and none of its code."""
    config, weights = model.config, {name.removeprefix("model."): value for name, value in model.state_dict().items()}
    words, regions = batch["attention_mask"] == 0, batch["visual_attention_mask"] == 0

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return (
            weights[f"{name}.weight"] * (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6)
            + weights[f"{name}.bias"]
        )

    def mlp(name, x):
        return linear(f"{name}.fc2", linear(f"{name}.fc1", x).relu())

    def attention(name, parts, padding):
        q, k, v = (part.unflatten(-1, (config.num_attention_heads, -1)) for part in parts)
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5
        maps = scores.masked_fill(padding[:, None, None], -1e9).softmax(-1)
        return linear(f"{name}.o_proj", torch.einsum("bhij,bjhd->bihd", maps, v).flatten(2))

    def unit(name, x, padding, self_attention, guide=None):
        if self_attention:
            parts = linear(f"{name}.self_attention.qkv_proj", x).chunk(3, -1)
            x = norm(f"{name}.self_norm", x + attention(f"{name}.self_attention", parts, padding))
        if guide is not None:
            guided = f"{name}.guided_attention"
            parts = linear(f"{guided}.q_proj", x), *linear(f"{guided}.kv_proj", guide).chunk(2, -1)
            x = norm(f"{name}.guided_norm", x + attention(guided, parts, words))
        return norm(f"{name}.mlp_norm", x + mlp(f"{name}.mlp", x))

    def reduce(name, x, padding):
        alpha = mlp(f"{name}.scores", x).masked_fill(padding[..., None], -1e9).softmax(1)
        return linear(f"{name}.merge", torch.einsum("big,bid->bgd", alpha, x).flatten(1))

    ys = [model.model.lstm(weights["words.weight"][batch["input_ids"]])[0]]
    for depth in range(config.num_hidden_layers):
        ys.append(ys[-1] if config.layer == "id-ga" else unit(f"text_layers.{depth}", ys[-1], words, True))
    x = linear("visual_proj", batch["visual_feats"])
    for depth in range(config.num_hidden_layers):
        guide = ys[depth + 1 if config.cascade == "stacking" else -1]
        x = unit(f"visual_layers.{depth}", x, regions, config.layer == "sa-sga", guide)
    return linear(
        "classifier", norm("fusion_norm", reduce("text_pool", ys[-1], words) + reduce("visual_pool", x, regions))
    )


@pytest.mark.parametrize("cascade", ["stacking", "encoder-decoder"])
@pytest.mark.parametrize("layer", ["id-ga", "sa-ga", "sa-sga"])
@pytest.mark.parametrize(
    ("width", "sizes"),
    [(16, ((5, 2, 7), (4, 12, 1))), (16, ((3, 3), (4, 4))), (256, ((5, 2, 7, 3), (40, 90, 25, 1)))],
    ids=["ragged", "unpadded", "wide"],
)
def test_the_packed_path_equals_a_plain_padded_one(layer, cascade, width, sizes):
    model = tiny_model("mcan", layer=layer, cascade=cascade, num_hidden_layers=3, num_glimpses=2, hidden_size=width)
    batch = random_batch(*sizes)
    expected = padded_logits(model, batch)
    assert_close(model(**batch).logits, expected, atol=1e-5, rtol=1e-4)
    with torch.no_grad():
        assert_close(model(**batch).logits, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("depth", "layer", "same"), [(1, "sa-sga", True), (3, "id-ga", True), (2, "sa-sga", False)])
def test_when_the_cascades_coincide(depth, layer, same):
    first, second = (
        tiny_model("mcan", num_hidden_layers=depth, layer=layer, cascade=c) for c in ("stacking", "encoder-decoder")
    )
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(**random_batch()).logits, second(**random_batch()).logits) == same


def test_wide_layers_have_the_same_gradients_one_by_one_as_padded():
    model, batch = tiny_model("mcan", hidden_size=256), random_batch((5, 2, 7), (40, 90, 1))
    outputs = [model(**batch, output_attentions=padded).logits.square().sum() for padded in (False, True)]
    assert_close(*(torch.autograd.grad(output, list(model.parameters())) for output in outputs), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [SelfAttention, GuidedAttention])
@pytest.mark.parametrize("width", [16, 256], ids=["padded", "one by one"])
@torch.no_grad()
def test_attention_drops_weights_in_training_and_keeps_their_mean(kind, width):
    layer, regions, words = kind(width, 4, 0.5), *(Rows(torch.ones(1, n, dtype=torch.bool)) for n in (16, 3))
    inputs = [torch.randn(16, width), regions] + [torch.randn(3, width), words] * (kind is GuidedAttention)
    expected = layer.eval()(*inputs)[0]
    errors = torch.stack([layer.train()(*inputs)[0] for _ in range(400)]) - expected
    assert errors.mean(0).norm() < errors[0].norm() / 10 > 0.01


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    dropped = dropout(torch.ones(401, 499), rate)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    shares = [(dropped.flatten()[lane::4] == 0).float().mean().item() for lane in range(4)]
    assert shares == pytest.approx([rate] * 4, abs=0.01)


def test_scores_of_112_and_96_give_weights_of_88_and_12_percent():
    query, keys = torch.ones(1, 64), torch.tensor([[112 / 64], [96 / 64]]).expand(2, 64)
    key_value = torch.cat([keys, torch.eye(2, 64)], 1)
    layouts = Rows(torch.ones(1, 1, dtype=torch.bool)), Rows(torch.ones(1, 2, dtype=torch.bool))
    _, weights = SelfAttention(64, 1, 0).attend(query, key_value, *layouts, AttentionOptions(keep_weights=True))
    fused, _ = SelfAttention(64, 1, 0).attend(query, key_value, *layouts, AttentionOptions())
    assert weights.flatten().tolist() == pytest.approx([0.88, 0.12], abs=0.001)
    assert fused[0, :2].tolist() == pytest.approx([0.88, 0.12], abs=0.001)


def test_attention_maps_have_the_padded_shape():
    output = tiny_model("mcan", num_hidden_layers=2)(**random_batch(), output_attentions=True)
    kinds = output.text_attentions, output.visual_attentions, output.cross_attentions
    assert [[tuple(one.shape) for one in kind] for kind in kinds] == [
        [(3, 4, 7, 7)] * 2,
        [(3, 4, 12, 12)] * 2,
        [(3, 4, 12, 7)] * 2,
    ]
    assert_close(output.cross_attentions[1][0, :, :4, :5].sum(-1), torch.ones(4, 4))


@pytest.mark.parametrize(
    "settings", [{"hidden_size": 30}, {"layer": "sga"}, {"num_hidden_layers": 0}, {"dropout": 1.5}]
)
def test_impossible_configs_are_refused(settings):
    with pytest.raises(Exception, match=next(iter(settings))):
        MCANConfig(**settings)
