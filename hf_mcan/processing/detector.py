"""Object regions from DETR (Carion et al., ECCV 2020)."""

import re
from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import DetrConfig, DetrForObjectDetection, PreTrainedConfig, ResNetConfig
from transformers.utils import cached_file

from .backbones import DETECTIONS, Backbone, register_backbone
from .pretrained import load_whole, loading

RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
# Published DETR weights name their ResNet as timm does. Renamed, they load without timm and torchvision.
_TIMM_NAMES: list[tuple[str, str | Callable[[re.Match], str]]] = [
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"layer(\d)\.(\d+)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
]


class Detector(nn.Module):
    """Pixels to the decoder states and boxes of the most confident detections, best first."""

    def __init__(self, name: str, **hub: object) -> None:
        super().__init__()
        with loading(name):
            settings = PreTrainedConfig.get_config_dict(name, **hub)[0]
            if settings.get("backbone") not in RESNET_DEPTHS or settings.get("dilation"):
                self.model = load_whole(DetrForObjectDetection, name, torch.float32, **hub)
                return
            weights = load_file(cached_file(name, "model.safetensors", **hub))
        backbone = ResNetConfig(depths=RESNET_DEPTHS[settings["backbone"]], out_indices=[1, 2, 3, 4])
        settings = {key: value for key, value in settings.items() if "backbone" not in key}
        self.model = load_whole(
            DetrForObjectDetection,
            None,
            config=DetrConfig(**settings, backbone_config=backbone),
            state_dict={_native_name(key): value for key, value in weights.items()},
        )

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixel_values=pixel_values)
        confidence = output.logits.softmax(-1)[..., :-1].amax(-1)  # the last class is "no object"
        best = confidence.topk(min(DETECTIONS, self.model.config.num_queries)).indices[..., None]
        centre, size = output.pred_boxes.gather(1, best.expand(-1, -1, 4)).chunk(2, -1)
        states = output.last_hidden_state.gather(1, best.expand(-1, -1, self.model.config.d_model))
        return states, torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)


def _native_name(key: str) -> str:
    if ".backbone." in key:
        for pattern, replacement in _TIMM_NAMES:
            key = re.sub(pattern, replacement, key)
    return key


register_backbone("detr", Backbone(detector=Detector, size=512))
