"""The pretrained vision architectures, by `model_type`, and the module that turns the output of any into regions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .errors import InputError
from .regions import boxes_with_whole

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CENTRED = [0.5] * 3, [0.5] * 3
DETECTIONS = 36  # the regions that a detector gives


def call_on_pixels(network: PreTrainedModel, pixel_values: Tensor, **keywords: object) -> tuple[Tensor, Tensor | None]:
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
        to_text: From the network: the matrix that takes a patch's state into the text tower's space, if needed.
    """

    network: str | type = "AutoModel"
    run: Callable[..., tuple[Tensor, Tensor | None]] = call_on_pixels
    leading: Callable[[PreTrainedModel, int], int] = lambda network, tokens: 0
    pooled: bool = False
    interpolates: bool = False
    preprocessing: Callable[[dict], dict] = lambda config: {}
    detector: Callable[..., nn.Module] | None = None
    size: int | None = None
    parts: dict[str, str] = field(default_factory=dict)
    text_tower: str | None = None
    to_text: Callable[[PreTrainedModel], Tensor] | None = None

    @property
    def can_be_tuned_whole(self) -> bool:
        """A model's own code must be able to build and call it."""
        return self.detector is None and self.run is call_on_pixels and isinstance(self.network, str)


def class_tokens(count: int) -> Callable[[PreTrainedModel, int], int]:
    return lambda network, tokens: count + getattr(network.config, "num_register_tokens", 0)


def _centred(config: dict) -> dict:
    return dict(zip(("image_mean", "image_std"), CENTRED, strict=True))


def _naflex_preprocessing(config: dict) -> dict:
    return _centred(config) | {"size": math.isqrt(config.get("num_patches", 256)) * config.get("patch_size", 16)}


def _call_on_patches(network: PreTrainedModel, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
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


def _call_timm(network: PreTrainedModel, pixel_values: Tensor) -> tuple[Tensor, None]:
    states = network.timm_model.forward_features(pixel_values)
    channels_last = getattr(network.timm_model, "output_fmt", None) == "NHWC"
    return states.permute(0, 3, 1, 2) if channels_last else states, None


def _pooling_values(network: PreTrainedModel) -> Tensor:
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
_CLIP = Backbone("CLIPVisionModel", leading=class_tokens(1), interpolates=True, parts={"blocks": "encoder.layers"})
_DINOV2 = Backbone(leading=class_tokens(1), parts={"blocks": "encoder.layer", "norm": "layernorm"})

BACKBONES: dict[str, Backbone] = {
    "siglip": replace(_SIGLIP, text_tower="SiglipTextModel"),  # also SigLIP 2 at a fixed size
    "siglip_vision_model": _SIGLIP,
    "siglip2": replace(_NAFLEX, text_tower="Siglip2TextModel"),
    "siglip2_vision_model": _NAFLEX,
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": Backbone(leading=class_tokens(1)),
    "vit": Backbone(leading=class_tokens(1), interpolates=True, parts={"blocks": "layers", "norm": "layernorm"}),
    "beit": Backbone(leading=class_tokens(1)),
    "deit": Backbone(leading=class_tokens(2)),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2", "efficientnet", "mobilenet_v2"), Backbone()),
    **dict.fromkeys(("swin", "swinv2"), Backbone()),
    "timm_wrapper": Backbone(
        run=_call_timm,
        leading=lambda network, tokens: getattr(network.timm_model, "num_prefix_tokens", 0),
        preprocessing=_timm_preprocessing,
    ),
}


def register_backbone(model_type: str, backbone: Backbone) -> None:
    BACKBONES[model_type] = backbone


def backbone_for(model_type: str) -> Backbone:
    if model_type not in BACKBONES:
        raise InputError(
            f"The architecture {model_type!r} is not a known image encoder. These are: {', '.join(BACKBONES)}. "
            "`hf_mcan.register_backbone` adds one."
        )
    return BACKBONES[model_type]


class GridEncoder(nn.Module):
    """The cells of a grid, row by row, and then one region for the whole image."""

    boxes: Tensor

    def __init__(self, model: nn.Module, backbone: Backbone, grid: int) -> None:
        super().__init__()
        self.model: PreTrainedModel = model
        self.backbone = backbone
        self.grid = grid
        self.register_buffer("boxes", torch.from_numpy(boxes_with_whole(grid)))

    def keywords(self, size: int) -> dict[str, bool]:
        resized = self.backbone.interpolates and size != self.model.config.image_size
        return {"interpolate_pos_encoding": True} if resized else {}

    def tokens(self, pixel_values: Tensor) -> tuple[Tensor, int, Tensor | None]:
        """The (batch, tokens, width) states, how many come before the patches, and any pooled vector to be used."""
        size = int(pixel_values.shape[-1])
        pixel_values = pixel_values.to(next(self.model.parameters()).dtype)
        try:
            states, pooled = self.backbone.run(self.model, pixel_values, **self.keywords(size))
        except (ValueError, AssertionError) as error:  # how `transformers` and timm refuse a size
            raise InputError(f"The encoder does not take pictures of {size} pixels: {error}") from error
        states = states.float()
        pooled = pooled.float() if self.backbone.pooled and pooled is not None else None
        if states.ndim == 4:  # a convolutional map
            return states.flatten(2).transpose(1, 2), 0, pooled
        return states, self.backbone.leading(self.model, int(states.shape[1])), pooled

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the boxes."""
        features = grid_features(*self.tokens(pixel_values), self.grid)
        return features, self.boxes.expand(features.shape[0], -1, -1)


def grid_features(states: Tensor, leading: int, whole: Tensor | None, grid: int) -> Tensor:
    """From what `GridEncoder.tokens` gives."""
    patches = states[:, leading:]
    if whole is None:
        whole = states[:, 0] if leading else patches.mean(1)
    cells = cell_shares(int(patches.shape[1]), grid).to(patches) @ patches
    return torch.cat([cells, whole[:, None]], 1)


@lru_cache
def _cell_shares(patches: int, grid: int) -> np.ndarray:
    side = math.isqrt(patches)
    if side**2 != patches:
        raise InputError(f"The encoder gives {patches} patches, which do not make a square.")
    patch_edges = np.linspace(0, 1, side + 1)
    cell_edges = np.linspace(0, 1, grid + 1)[:, None]
    overlap = np.minimum(cell_edges[1:], patch_edges[1:]) - np.maximum(cell_edges[:-1], patch_edges[:-1])
    shares = overlap.clip(min=0) * grid
    return np.kron(shares, shares).astype(np.float32)


def cell_shares(patches: int, grid: int) -> Tensor:
    """(cells, patches): how much of each cell each patch covers."""
    return torch.tensor(_cell_shares(patches, grid))


class Normalizer(nn.Module):
    """(batch, size, size, 3) bytes to `pixel_values`."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() / 255 - self.mean) / self.std).permute(0, 3, 1, 2)


class PixelsToRegions(nn.Module):
    def __init__(self, normalizer: Normalizer, encoder: nn.Module) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(self.normalizer(pixels))
