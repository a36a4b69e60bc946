"""The part of an image encoder that a model owns and trains: its last blocks, or all of it."""

from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from .layers import ModelInputError, register_part


class ImageBlocks(nn.Module):
    """Gives regions, from the states that enter its first block or, if it is the whole encoder, from pixels.

    It knows no architecture. The encoder's row in the table of backbones writes `settings`:
        network, config, call: The class in `transformers`, its config, and the keywords to call it with.
        parts: The paths of its `blocks`, and of any `norm` and `head` after them. None for the whole encoder.
        pooled: Whether the last region is the encoder's own pooled vector.
        shares_shape, regions: The sizes of the buffers. `shares` says how much of each region each state is.
    """

    shares: Tensor
    boxes: Tensor

    def __init__(self, settings: dict) -> None:
        super().__init__()
        self.call = settings["call"]
        self.pooled = settings["pooled"]
        self.parts = settings["parts"]
        network_class = getattr(transformers, settings["network"])
        if not issubclass(network_class, transformers.PreTrainedModel):
            raise ValueError(f"{settings['network']} is not a model.")
        config = network_class.config_class(**settings["config"])
        network = network_class._from_config(config, dtype=torch.get_default_dtype())
        self.takes_pixels = self.parts is None
        self.pretrained = self.parts_of(network)
        self.register_buffer("shares", torch.empty(settings["shares_shape"]))
        self.register_buffer("boxes", torch.empty(settings["regions"], 4))
        self.train()

    def parts_of(self, network: nn.Module, count: int = 0) -> Any:
        """What this module keeps of a network: all its blocks, or the last `count`."""
        if self.takes_pixels:
            return nn.ModuleDict({"network": network})
        parts: dict[str, Any] = {name: network.get_submodule(path) for name, path in self.parts.items()}
        return nn.ModuleDict(parts | {"blocks": parts["blocks"][-count:]})

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.shares)
        nn.init.zeros_(self.boxes)

    def train(self, mode: bool = True) -> Self:
        # Batch statistics of a few pictures, and dropout that the frozen part lacks, would only add noise.
        super().train(mode)
        for module in self.modules():
            module.training = mode and not isinstance(module, nn.Dropout | nn.modules.batchnorm._BatchNorm)
        return self

    def forward(self, pixel_values: Tensor | None = None, image_states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The (images, regions, width) features and their boxes. The last region is the whole picture."""
        inputs = pixel_values if self.takes_pixels else image_states
        if inputs is None:
            name = "pixel_values" if self.takes_pixels else "image_states"
            raise ModelInputError(f"This model owns part of its image encoder, and takes its processor's `{name}`.")
        encode = self._from_pixels if self.takes_pixels else self._from_states
        states, pooled = encode(inputs.to(self.shares.dtype))
        features = self.shares @ states
        if self.pooled and pooled is not None:
            features = torch.cat([features, pooled[:, None]], 1)
        return features, self.boxes.expand(features.shape[0], -1, -1)

    def _from_pixels(self, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self.pretrained.network(pixel_values=pixel_values, **self.call)
        states = output.last_hidden_state
        return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states, output.get("pooler_output")

    def _from_states(self, states: Tensor) -> tuple[Tensor, Tensor | None]:
        for block in self.pretrained.blocks:
            states = block(states, None)
        states = self.pretrained.norm(states) if "norm" in self.pretrained else states
        return states, self.pretrained.head(states) if self.pooled else None


register_part("image_blocks", ImageBlocks)
