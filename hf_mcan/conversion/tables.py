"""For each family: where the authors keep each of our weights, and how their sizes give our config."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Shape = Callable[[str], tuple[int, ...]]  # the shape of one of their tensors
Count = Callable[[str], int]  # how many numbered modules they have under a name


@dataclass(frozen=True)
class Source:
    """
    Args:
        renames: Substitutions, in order, from our key to theirs. `{a,b}` joins several of their tensors into one.
        config: Our config's fields from their shapes, and from their settings for what shapes cannot show.
        stated: Their settings that the shapes must agree with, and our field for each.
        unused: Their keys that have no effect on the logits.
    """

    renames: list[tuple[str, str]]
    config: Callable[[Shape, Count, Mapping[str, Any]], dict[str, Any]]
    stated: dict[str, str]
    unused: tuple[str, ...] = ()

    def keys_for(self, ours: str) -> list[str]:
        theirs = ours.removeprefix("model.")
        for pattern, replacement in [*self.renames, *_SHARED]:
            theirs = re.sub(pattern, replacement, theirs)
        joined = re.search(r"\{(.*)\}", theirs)
        if joined:
            return [theirs.replace(joined[0], part) for part in joined[1].split(",")]
        return [theirs]


_SHARED = [
    (r"^words\.", "embedding."),
    (r"\.fc1\.", ".fc.linear."),
    (r"\.fc2\.", ".linear."),
    (r"\.direction$", ".weight_v"),
    (r"\.gain$", ".weight_g"),
]


def _mcan_config(shape: Shape, count: Count, settings: Mapping[str, Any]) -> dict[str, Any]:
    has_boxes = count("adapter.bbox_linear") > 0
    box_dim = shape("adapter.bbox_linear.weight")[0] if has_boxes else 0
    hidden_size, visual_width = shape("adapter.frcn_linear.weight")
    return ({"use_boxes": True, "box_dim": box_dim} if has_boxes else {}) | {
        "hidden_size": hidden_size,
        "visual_feat_dim": visual_width - box_dim,
        "num_hidden_layers": count("backbone.dec_list"),
        "num_attention_heads": settings.get("MULTI_HEAD", 8),
        "intermediate_size": shape("backbone.dec_list.0.ffn.mlp.fc.linear.weight")[0],
        "num_glimpses": shape("attflat_img.mlp.linear.weight")[0],
        "pool_size": shape("attflat_img.mlp.linear.weight")[1],
        "fused_size": shape("proj.weight")[1],
        "dropout": settings.get("DROPOUT_R", 0.1),
    }


MCAN = Source(
    renames=[
        (r"^visual_proj", "adapter.frcn_linear"),
        (r"^box_proj", "adapter.bbox_linear"),
        (r"norm\.weight$", "norm.a_2"),
        (r"norm\.bias$", "norm.b_2"),
        (r"^(text_layers.*)self_attention", r"\1mhatt"),
        (r"^(text_layers.*)mlp_norm", r"\1norm2"),
        (r"^text_layers", "backbone.enc_list"),
        (r"^visual_layers", "backbone.dec_list"),
        (r"self_attention", "mhatt1"),
        (r"guided_attention", "mhatt2"),
        (r"self_norm", "norm1"),
        (r"guided_norm", "norm2"),
        (r"mlp_norm", "norm3"),
        (r"\.qkv_proj", ".linear_{q,k,v}"),
        (r"\.kv_proj", ".linear_{k,v}"),
        (r"\.q_proj", ".linear_q"),
        (r"\.o_proj", ".linear_merge"),
        (r"\.mlp\.", ".ffn.mlp."),
        (r"^text_pool", "attflat_lang"),
        (r"^visual_pool", "attflat_img"),
        (r"\.scores\.", ".mlp."),
        (r"\.merge\.", ".linear_merge."),
        (r"^fusion_norm", "proj_norm"),
        (r"^classifier", "proj"),
    ],
    config=_mcan_config,
    stated={
        "LAYER": "num_hidden_layers",
        "HIDDEN_SIZE": "hidden_size",
        "FLAT_MLP_SIZE": "pool_size",
        "FLAT_GLIMPSES": "num_glimpses",
        "FLAT_OUT_SIZE": "fused_size",
    },
)


def _classifier_config(shape: Shape, settings: Mapping[str, Any]) -> dict[str, Any]:
    fused_size, hidden_size = shape("classifer.0.weight_v")
    return {
        "hidden_size": hidden_size,
        "fused_size": fused_size,
        "dropout": settings.get("DROPOUT_R", 0.2),
        "classifier_dropout": settings.get("CLASSIFER_DROPOUT_R", 0.5),
        "openvqa_padding": True,
    }


def _ban_config(shape: Shape, count: Count, settings: Mapping[str, Any]) -> dict[str, Any]:
    config = _classifier_config(shape, settings)
    rank, visual_width = shape("backbone.BiAtt.logits.v_net.mlp.1.weight_v")
    sizes = {"num_glimpses": count("backbone.b_net"), "rank_factor": rank // config["hidden_size"]}
    return config | sizes | {"visual_feat_dim": visual_width}


_CLASSIFIER = [(r"^fusion", "classifer.0"), (r"^classifier", "classifer.3")]
BAN = Source(
    renames=[
        (r"^gru", "rnn"),
        (r"^glimpse_weights\.direction", "backbone.BiAtt.logits.h_mat_v"),
        (r"^glimpse_weights\.gain", "backbone.BiAtt.logits.h_mat_g"),
        (r"^attention", "backbone.BiAtt.logits"),
        (r"^glimpses", "backbone.b_net"),
        (r"text_proj", "q_net.mlp.1"),
        (r"visual_proj", "v_net.mlp.1"),
        (r"^updates\.(\d+)", r"backbone.q_prj.\1.mlp.1"),
        *_CLASSIFIER,
    ],
    config=_ban_config,
    stated={"HIDDEN_SIZE": "hidden_size", "GLIMPSE": "num_glimpses", "K_TIMES": "rank_factor"},
    unused=("backbone.BiAtt.logits.h_bias",),
)

BUTD = Source(
    renames=[
        (r"^lstm", "rnn"),
        (r"^text_key", "backbone.v_att.linear_q"),
        (r"^visual_key", "backbone.v_att.linear_v"),
        (r"^joint_key", "backbone.v_att.nonlinear.mlp.1"),
        (r"^score", "backbone.v_att.linear"),
        (r"^text_proj", "backbone.q_net.mlp.0"),
        (r"^visual_proj", "backbone.v_net.mlp.0"),
        *_CLASSIFIER,
    ],
    config=lambda shape, _, settings: (
        _classifier_config(shape, settings) | {"visual_feat_dim": shape("backbone.v_att.linear_v.weight_v")[1]}
    ),
    stated={"HIDDEN_SIZE": "hidden_size", "FLAT_OUT_SIZE": "fused_size"},
    unused=("backbone.v_att.linear.bias",),
)


def _mfb_config(shape: Shape, count: Count, settings: Mapping[str, Any]) -> dict[str, Any]:
    expanded, visual_width = shape("backbone.i_att.mfb.proj_i.weight")
    pool_size, block_size = shape("backbone.i_att.mlp.fc.linear.weight")
    return {
        "high_order": count("backbone.mfh2") > 0,
        "visual_feat_dim": visual_width,
        "hidden_size": shape("lstm.weight_hh_l0")[1],
        "pool_size": pool_size,
        "block_size": block_size,
        "rank_factor": expanded // block_size,
        "text_glimpses": shape("backbone.q_att.mlp.linear.weight")[0],
        "visual_glimpses": shape("backbone.i_att.mlp.linear.weight")[0],
        "dropout": settings.get("DROPOUT_R", 0.1),
        "openvqa_padding": True,
    }


def _mfb_source(blocks: list[str]) -> Source:
    return Source(
        renames=[
            (r"^text_pool", "backbone.q_att.mlp"),
            (r"^visual_pool", "backbone.i_att.mlp"),
            (r"^attention_block", "backbone.i_att.mfb"),
            *((rf"^blocks\.{index}", f"backbone.{name}") for index, name in enumerate(blocks)),
            (r"visual_proj", "proj_i"),
            (r"text_proj", "proj_q"),
            (r"^classifier", "proj"),
        ],
        config=_mfb_config,
        stated={
            "HIGH_ORDER": "high_order",
            "LSTM_OUT_SIZE": "hidden_size",
            "MFB_K": "rank_factor",
            "MFB_O": "block_size",
        },
        unused=("adapter.frcn_linear.weight", "adapter.frcn_linear.bias"),
    )


SOURCES = {"mcan": MCAN, "ban": BAN, "butd": BUTD, "mfb": _mfb_source(["mfb"]), "mfh": _mfb_source(["mfh1", "mfh2"])}
