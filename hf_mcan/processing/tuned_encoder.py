"""An image encoder whose last blocks, or all of it, belong to the model and are trained with it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from .backbones import Backbone, GridEncoder, PixelsToRegions
from .encoder import ImageEncoder, register_kind
from .errors import InputError
from .regions import Pixels, Regions

ALL_BLOCKS = "all"


@dataclass(eq=False, kw_only=True)
class TunedEncoder(ImageEncoder):
    """It gives the states that enter the model's blocks as `image_states` or, with "all", the `pixel_values`."""

    kind: ClassVar[str] = "tuned_encoder"

    tuned_blocks: int | str

    @classmethod
    def cut_from(cls, encoder: ImageEncoder, count: int | str) -> Self:
        backbone = encoder.backbone
        if count == ALL_BLOCKS and not backbone.can_be_tuned_whole:
            raise InputError(f"A {encoder.model_type} encoder cannot be tuned whole.")
        if count != ALL_BLOCKS:
            if not backbone.parts:
                other = f" Set tuned_blocks={ALL_BLOCKS}." * backbone.can_be_tuned_whole
                raise InputError(f"The last blocks of a {encoder.model_type} encoder cannot be tuned alone.{other}")
            depth = len(encoder.grid_encoder().model.get_submodule(backbone.parts["blocks"]))
            if not (isinstance(count, int) and 0 < count <= depth):
                raise InputError(f"tuned_blocks is 0 to {depth}, or {ALL_BLOCKS!r}, not {count!r}.")
        settings = {one.name: getattr(encoder, one.name) for one in fields(ImageEncoder) if one.init}
        return cls(**settings, tuned_blocks=count)

    @property
    def gives_pixels(self) -> bool:
        return self.tuned_blocks == ALL_BLOCKS

    @property
    def layout(self) -> str:
        return f"{super().layout}, {self.tuned_blocks} blocks tuned"

    @property
    def region_count(self) -> None:
        return None

    @property
    def is_worth_caching(self) -> bool:
        return not self.gives_pixels

    def _load_network(self) -> nn.Module:
        whole = self.grid_encoder()
        whole.model.to(self.dtype)
        frozen = FrozenBlocks(whole.model, whole.backbone, whole.grid, int(self.tuned_blocks))
        return PixelsToRegions(self.normalizer, frozen)

    def encode(self, pixels: Iterable[np.ndarray]) -> Iterator[Regions | Pixels]:
        if self.gives_pixels:
            return (Pixels(picture, self.identity) for picture in pixels)
        return (replace(cast(Regions, one), boxes=None, grid=None, whole=None) for one in super().encode(pixels))

    def batch(self, images: Sequence[Regions | Pixels], most: int | None, dtype: type | None) -> dict[str, np.ndarray]:
        if not self.gives_pixels:
            return {"image_states": super().batch(images, None, dtype)["visual_feats"]}
        if not all(hasattr(one, "rgb") for one in images):
            raise InputError("This model owns its whole image encoder, so it takes pictures and not regions.")
        pixels = torch.from_numpy(np.stack([cast(Pixels, one).rgb for one in images]))
        return {"pixel_values": self.normalizer(pixels).contiguous().numpy()}

    def followed_by(self, blocks: nn.Module) -> nn.Module:
        """The whole encoder, from bytes to features and boxes."""
        return _WholeEncoder(self, blocks)


class _WholeEncoder(nn.Module):
    def __init__(self, encoder: TunedEncoder, blocks: nn.Module) -> None:
        super().__init__()
        self.gives_pixels = encoder.gives_pixels
        self.frozen = encoder.normalizer if self.gives_pixels else encoder.network
        self.blocks = blocks

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.gives_pixels:
            return self.blocks(pixel_values=self.frozen(pixels))
        return self.blocks(image_states=self.frozen(pixels)[0])


class FrozenBlocks(GridEncoder):
    """An encoder less its last blocks, which a model owns. It gives the states that enter them, with empty boxes."""

    def __init__(self, model: nn.Module, backbone: Backbone, grid: int, tuned_blocks: int) -> None:
        super().__init__(model, backbone, grid)
        del self.model.get_submodule(backbone.parts["blocks"])[-tuned_blocks:]
        for name in backbone.parts.keys() - {"blocks"}:
            self.model.set_submodule(backbone.parts[name], _Skipped())

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        states = self.tokens(pixel_values)[0]
        return states, states.new_zeros(states.shape[0], states.shape[1], 4)


class _Skipped(nn.Module):
    def forward(self, states: Tensor, *_: object) -> Tensor:
        return states


register_kind(TunedEncoder)
