"""The pretrained vision architectures, by `model_type`. All that is particular to one stands in its row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .blip import BlipGrounder, BlipImageEncoder, BlipQuestionEncoder
from .detector import Detector
from .errors import InputError

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CENTRED = [0.5] * 3, [0.5] * 3


def call_on_pixels(network: Any, pixel_values: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    output = network(pixel_values=pixel_values, **keywords)
    return output.last_hidden_state, output.get("pooler_output")


@dataclass(frozen=True)
class Backbone:
    """
    Args:
        network: The class to load, or its name in `transformers`.
        run: From the network and `pixel_values`: its states, as (batch, tokens, width) or as a map with the channels
            first, and its pooled vector.
        leading: From the network and the number of tokens: how many come before the patches. The first of them stands
            for the whole picture; with none, the patches' mean does.
        pooled: The pooled vector stands for the whole picture instead.
        interpolates: The network needs `interpolate_pos_encoding` at any size but its own.
        preprocessing: From the config: the `size`, `image_mean` and `image_std` that no preprocessor file gives.
        detector: In place of a grid: makes, from a name and the Hub's keywords, a module from `pixel_values` to
            features and boxes.
        size: A side in pixels, in place of the checkpoint's own.
        parts: The paths of its `blocks`, and of any `norm` and `head` after them, so that the last blocks can be tuned.
        text_tower: The class of a text model whose pooled vectors share a space with the pictures'.
        grounder: A class like `BlipGrounder`, which also scores answers, and so can be a teacher.
        to_text: From the network: the matrix that takes a patch's state into the text tower's space, if needed.
        question_encoder: A class like `BlipQuestionEncoder`, which reads questions against a picture.
    """

    network: str | type = "AutoModel"
    run: Callable[..., tuple[Tensor, Tensor | None]] = call_on_pixels
    leading: Callable[[Any, int], int] = lambda network, tokens: 0
    pooled: bool = False
    interpolates: bool = False
    preprocessing: Callable[[dict], dict] = lambda config: {}
    detector: Callable[..., nn.Module] | None = None
    size: int | None = None
    parts: dict[str, str] = field(default_factory=dict)
    text_tower: str | None = None
    grounder: Callable[..., nn.Module] | None = None
    to_text: Callable[[Any], Tensor] | None = None
    question_encoder: Callable[..., nn.Module] | None = None

    @property
    def can_be_tuned_whole(self) -> bool:
        """A model's own code must be able to build and call it."""
        return self.detector is None and self.run is call_on_pixels and isinstance(self.network, str)


def _class_tokens(count: int) -> Callable[[Any, int], int]:
    return lambda network, tokens: count + getattr(network.config, "num_register_tokens", 0)


def _centred(config: dict) -> dict:
    return dict(zip(("image_mean", "image_std"), CENTRED, strict=True))


def _naflex_preprocessing(config: dict) -> dict:
    return _centred(config) | {"size": math.isqrt(config.get("num_patches", 256)) * config.get("patch_size", 16)}


def _call_on_patches(network: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
    size = network.config.patch_size
    patches = pixel_values.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
    batch, rows, columns = patches.shape[:3]  # then a patch's rows, columns and channels
    return call_on_pixels(
        network,
        patches.reshape(batch, rows * columns, -1),
        pixel_attention_mask=None,
        spatial_shapes=torch.tensor([rows, columns], device=patches.device).expand(batch, 2),
    )


def _timm_preprocessing(config: dict) -> dict:
    trained = config["pretrained_cfg"]
    return {"size": trained["input_size"][-1], "image_mean": trained["mean"], "image_std": trained["std"]}


def _call_timm(network: Any, pixel_values: Tensor) -> tuple[Tensor, None]:
    states = network.timm_model.forward_features(pixel_values)
    channels_last = getattr(network.timm_model, "output_fmt", None) == "NHWC"
    return states.permute(0, 3, 1, 2) if channels_last else states, None


def _call_blip(network: Any, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
    return call_on_pixels(network.vision_model, pixel_values, interpolate_pos_encoding=True)


def _pooling_values(network: Any) -> Tensor:
    """The value and output projections of the attention that pools the patches, as in MaskCLIP (Zhou et al. 2022)."""
    attention = network.head.attention
    return (attention.out_proj.weight @ attention.in_proj_weight.chunk(3)[2]).T


_SIGLIP = Backbone(
    "SiglipVisionModel",
    pooled=True,
    interpolates=True,
    preprocessing=_centred,
    parts={"blocks": "encoder.layers", "norm": "post_layernorm", "head": "head"},
    to_text=_pooling_values,
)
_NAFLEX = replace(
    _SIGLIP, network="Siglip2VisionModel", run=_call_on_patches, interpolates=False, preprocessing=_naflex_preprocessing
)
_CLIP = Backbone("CLIPVisionModel", leading=_class_tokens(1), interpolates=True, parts={"blocks": "encoder.layers"})
_DINOV2 = Backbone(leading=_class_tokens(1), parts={"blocks": "encoder.layer", "norm": "layernorm"})

BACKBONES: dict[str, Backbone] = {
    "siglip": replace(_SIGLIP, text_tower="SiglipTextModel"),  # also SigLIP 2 at a fixed size
    "siglip_vision_model": _SIGLIP,
    "siglip2": replace(_NAFLEX, text_tower="Siglip2TextModel"),
    "siglip2_vision_model": _NAFLEX,
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "blip": Backbone(
        BlipImageEncoder, _call_blip, _class_tokens(1), grounder=BlipGrounder, question_encoder=BlipQuestionEncoder
    ),
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": Backbone(leading=_class_tokens(1)),
    "vit": Backbone(leading=_class_tokens(1), interpolates=True, parts={"blocks": "layers", "norm": "layernorm"}),
    "beit": Backbone(leading=_class_tokens(1)),
    "deit": Backbone(leading=_class_tokens(2)),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2", "efficientnet", "mobilenet_v2"), Backbone()),
    **dict.fromkeys(("swin", "swinv2"), Backbone()),
    "timm_wrapper": Backbone(
        run=_call_timm,
        leading=lambda network, tokens: getattr(network.timm_model, "num_prefix_tokens", 0),
        preprocessing=_timm_preprocessing,
    ),
    "detr": Backbone(detector=Detector, size=512),
}
# Saved settings from before there was a table may name any architecture, and keep the regions that they had.
UNLISTED = Backbone(leading=lambda network, tokens: tokens - math.isqrt(tokens) ** 2)


def register_backbone(model_type: str, backbone: Backbone) -> None:
    BACKBONES[model_type] = backbone


def backbone_for(model_type: str) -> Backbone:
    if model_type not in BACKBONES:
        raise InputError(
            f"The architecture {model_type!r} is not a known image encoder. These are: {', '.join(BACKBONES)}. "
            "`hf_mcan.register_backbone` adds one."
        )
    return BACKBONES[model_type]
