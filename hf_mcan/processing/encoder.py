"""The frozen image encoder: its settings, which are saved, and its network, which loads on first use."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from .backbones import BACKBONES, IMAGENET, UNLISTED, Backbone, backbone_for
from .errors import InputError
from .networks import FrozenBlocks, GridEncoder, Normalizer, PixelsToRegions
from .packing import has_int8, with_packed_weights
from .pretrained import copy_model, folder_digest, load_whole, loading, model_files
from .regions import Pixels, Regions
from .text_models import load_text_model, tower_vectors

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_GRID = 3
MAX_GRID, MAX_IMAGE_SIZE = 48, 2048
ALL_BLOCKS = "all"
HALF, INT8 = ", half", ", int8"  # in an identity
TEXT_BATCH_SIZE = 32


@dataclass(eq=False)
class ImageEncoder:
    """
    Args:
        name: A Hub id or a folder.
        revision: The Hub's commit, or a digest of the folder's files.
        image_size: Pictures are resized to this square, uncropped, so that the regions cover all of them.
        grid: Cells on each side, or None for a detector.
        mean, std: The encoder's normalisation of pixels in 0..1.
        tuned_blocks: How many of its last blocks belong to the model, or "all".
        is_listed: It was made from a row of `BACKBONES`, which older settings may not have been.
        half: Trade rounding for speed: compute in bf16 on a device that is quicker at that, and decode a large JPEG at
            no less than twice `image_size`.
        int8: With `half`, run the linear layers in int8 on any x86 processor.
        copy_digest: Of a folder's copy in a saved model, which has no pickle or path and gives the same features.
    """

    name: str
    revision: str
    is_local: bool
    model_type: str
    image_size: int
    grid: int | None
    mean: list[float]
    std: list[float]
    tuned_blocks: int | str = 0
    is_listed: bool = False
    half: bool = False
    copy_digest: str | None = None
    int8: bool = False
    _where: dict[str, Any] = field(default_factory=dict, repr=False)
    _hub: dict[str, Any] = field(default_factory=dict, repr=False)  # `token` and the like
    _device: torch.device | str = field(default="cpu", repr=False)
    _network: nn.Module | None = field(default=None, repr=False)
    _tower: tuple[Any, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_name(
        cls, name: str | PathLike, grid: int | None = None, image_size: int | None = None, **hub: Any
    ) -> Self:
        """Pin an encoder as it is now. Its architecture must have a row in `BACKBONES`."""
        is_local = Path(name).is_dir()
        name = str(Path(name).absolute() if is_local else name)
        with loading(name):
            folder = Path(cached_file(name, "config.json", **hub)).parent
            config = PreTrainedConfig.get_config_dict(str(folder))[0]
            preprocessing = cached_file(
                name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False, **hub
            )
        backbone = backbone_for(model_type := config.get("model_type", ""))
        native_size, mean, std = _native_settings(backbone, config.get("vision_config", config), preprocessing)
        if backbone.detector and grid is not None:
            raise InputError(f"{name} detects objects, and has no grid to set.")
        grid = None if backbone.detector else DEFAULT_GRID if grid is None else grid
        image_size = native_size if image_size is None else image_size
        _check_sizes(image_size, grid)
        revision = folder_digest(folder) if is_local else folder.name
        return cls(name, revision, is_local, model_type, image_size, grid, mean, std, is_listed=True, _hub=hub)

    def resized(self, image_size: int | None, grid: int | None) -> Self:
        image_size = self.image_size if image_size is None else image_size
        grid = self.grid if grid is None else grid
        _check_sizes(image_size, grid)
        return replace(self, image_size=image_size, grid=grid, _network=None)

    def with_tuned_blocks(self, count: int | str) -> Self:
        """This encoder, cut before its last `count` blocks."""
        backbone = self.backbone
        if count == ALL_BLOCKS and not backbone.can_be_tuned_whole:
            raise InputError(f"A {self.model_type} encoder cannot be tuned whole.")
        if count not in (0, ALL_BLOCKS):
            if not backbone.parts:
                other = f" Set tuned_blocks={ALL_BLOCKS}." * backbone.can_be_tuned_whole
                raise InputError(f"The last blocks of a {self.model_type} encoder cannot be tuned alone.{other}")
            depth = len(self.grid_encoder().model.get_submodule(backbone.parts["blocks"]))
            if not (isinstance(count, int) and 0 < count <= depth):
                raise InputError(f"tuned_blocks is 0 to {depth}, or {ALL_BLOCKS!r}, not {count!r}.")
        return replace(self, tuned_blocks=count, _network=None)

    def in_half(self, half: bool, int8: bool = False) -> Self:
        is_same = (half, int8 := half and int8) == (self.half, self.int8)
        return self if is_same else replace(self, half=half, int8=int8, _network=None, _tower=None)

    def at_its_quickest(self) -> Self:
        """In bf16 where the device is quick at that, and else in int8."""
        return self.in_half(True, has_int8(self.device) and not has_quick_bf16(self.device))

    @property
    def runs_in_int8(self) -> bool:
        return self.int8 and has_int8(self.device)

    @property
    def rounding(self) -> str:
        """The end of an identity."""
        return HALF * self.half + INT8 * self.runs_in_int8

    @property
    def precision(self) -> str:
        """On this device. An identity does not say whether `half` meant bf16 or fp32."""
        return "int8" if self.runs_in_int8 else "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def backbone(self) -> Backbone:
        return backbone_for(self.model_type) if self.is_listed else BACKBONES.get(self.model_type, UNLISTED)

    @property
    def gives_pixels(self) -> bool:
        return self.tuned_blocks == ALL_BLOCKS

    @property
    def identity(self) -> str:
        """Everything that the features depend on. A folder counts by its content, wherever it is."""
        name = f"a local {self.model_type} encoder" if self.is_local else self.name
        layout = f"{self.grid}x{self.grid} grid" if self.grid else "detections"
        cut = f", {self.tuned_blocks} blocks tuned" if self.tuned_blocks else ""
        return f"{name}@{self.revision[:16]} ({self.image_size} px, {layout}{cut}{self.rounding})"

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_network": None, "_tower": None}

    def find_in(self, model: str, subfolder: Path, hub_options: dict[str, Any]) -> None:
        """Point at the copy of this encoder inside a saved model, on disk or on the Hub."""
        if Path(model).is_dir():
            self.name = str(Path(model, subfolder).absolute())
        else:
            self._where = {"path_or_repo_id": model, "subfolder": subfolder.as_posix(), **hub_options}

    def _folder(self) -> Path:
        """A local encoder's files, checked against their digest."""
        folder = Path(self.name)
        if self._where:
            where = self._where | {"_raise_exceptions_for_missing_entries": False}
            files = model_files(lambda name: (file := cached_file(filename=name, **where)) and Path(file))
            folder = files[0].parent if files else folder
        if not folder.is_dir():
            raise OSError(f"The image encoder's folder {folder} is gone.")
        if (digest := folder_digest(folder)) not in (self.revision, self.copy_digest):
            raise InputError(f"The encoder in {folder} has changed: its digest was {self.revision} and is {digest}.")
        return folder

    def source(self) -> tuple[str, dict[str, Any]]:
        """The name and keywords for `from_pretrained`."""
        return (str(self._folder()), {}) if self.is_local else (self.name, {"revision": self.revision} | self._hub)

    def copy_to(self, target: Path) -> None:
        if (folder := self._folder()).resolve() != target.resolve():
            copy_model(folder, target)
            self.copy_digest = folder_digest(target)

    def grid_encoder(self) -> GridEncoder:
        """All of the pretrained network, loaded afresh."""
        name, hub = self.source()
        # Loading must not move a training run's random numbers, which would make results depend on the cache.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return GridEncoder(load_whole(self.backbone.network, name, **hub), self.backbone, self.grid or 1).eval()

    @property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.mean, self.std)

    @property
    def network(self) -> nn.Module:
        """The frozen part. Takes (batch, size, size, 3) bytes; returns features and boxes."""
        if self._network is None:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                network = PixelsToRegions(self.normalizer, self._frozen_part())
                self._network = with_packed_weights(network.eval().to(self._device), self.runs_in_int8)
        return self._network

    def _frozen_part(self) -> nn.Module:
        if self.backbone.detector:
            name, hub = self.source()
            return self.backbone.detector(name, **hub)
        whole = self.grid_encoder()
        whole.model.to(self.dtype)
        if not self.tuned_blocks:
            return whole
        return FrozenBlocks(whole.model, whole.backbone, whole.grid, int(self.tuned_blocks))

    @property
    def device(self) -> torch.device:
        return torch.device(self._device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.half and has_quick_bf16(self.device) and not self.runs_in_int8 else torch.float32

    def to(self, device: torch.device | str) -> Self:
        if torch.device(device) != self.device:  # the precision may differ there, so it is loaded again
            self._device, self._network, self._tower = device, None, None
        return self

    @property
    def has_text_tower(self) -> bool:
        if self.backbone.text_tower is None:
            return False
        return not self.is_local or Path(self._folder() if self._where else self.name, "tokenizer_config.json").exists()

    def text_vectors(self, prompts: list[str]) -> Iterator[Tensor]:
        if self._tower is None:
            name, hub = self.source()
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                model, tokenizer = load_text_model(name, **hub)
                self._tower = with_packed_weights(model.to(self.device, self.dtype), self.runs_in_int8), tokenizer
        model, tokenizer = self._tower
        for start in range(0, len(prompts), TEXT_BATCH_SIZE):
            yield from tower_vectors(model, tokenizer, prompts[start : start + TEXT_BATCH_SIZE])

    @property
    def least_side(self) -> int | None:
        """For `read_picture`."""
        return 2 * self.image_size if self.half else None

    @property
    def batch_size(self) -> int:
        return max(1, 224**2 * (8 if self.device.type == "cpu" else 64) // self.image_size**2)

    def resize(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))

    def encode(self, pixels: Iterable[np.ndarray]) -> Iterator[Any]:
        """For each of the `resize`d pictures, its `Regions`, or its `Pixels` if nothing is frozen."""
        if self.gives_pixels:
            yield from (Pixels(picture, self.identity) for picture in pixels)
            return
        grid = (self.grid, self.grid) if self.grid and not self.tuned_blocks else None
        pictures = iter(pixels)
        while batch := list(islice(pictures, self.batch_size)):
            with torch.inference_mode():
                outputs = self.network(torch.from_numpy(np.stack(batch)).to(self._device))
            for features, boxes in zip(*outputs, strict=True):
                yield Regions(features, None if self.tuned_blocks else boxes, grid, self.identity)


def _check_sizes(image_size: int, grid: int | None) -> None:
    if not (grid is None or 1 <= grid <= MAX_GRID) or not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise InputError(f"The grid must be 1 to {MAX_GRID}, and the image size 16 to {MAX_IMAGE_SIZE}.")


def differ(identity: str, other: str) -> bool:
    """By more than rounding."""
    return unrounded(identity) != unrounded(other)


def unrounded(identity: str) -> str:
    return identity.replace(HALF, "").replace(INT8, "")


def has_quick_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _native_settings(backbone: Backbone, config: dict, preprocessing: str | None) -> tuple[int, list, list]:
    """The image size, mean and standard deviation that a model was trained with."""
    saved = json.loads(Path(preprocessing).read_text(encoding="utf-8")) if preprocessing else {}
    settings = backbone.preprocessing(config) | {name: value for name, value in saved.items() if value is not None}
    size = backbone.size or settings.get("crop_size") or settings.get("size") or config.get("image_size", 224)
    size = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    return size, settings.get("image_mean", IMAGENET[0]), settings.get("image_std", IMAGENET[1])
