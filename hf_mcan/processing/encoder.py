"""The frozen image encoder: its settings, which are saved, and its network, which loads on first use."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from .networks import PixelsToRegions, native_settings
from .pretrained import MODEL_FILES, folder_digest, loading, model_files
from .regions import Regions

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_GRID = 3
MAX_GRID, MAX_IMAGE_SIZE = 48, 2048


@dataclass(eq=False)
class ImageEncoder:
    """
    Args:
        name: A Hub id or a folder.
        revision: The Hub's commit, or a digest of the folder's files.
        image_size: Pictures are resized to this square, uncropped, so that the regions cover all of them.
        grid: Cells on each side, or None for a detector.
        mean, std: The encoder's normalisation of pixels in 0..1.
    """

    name: str
    revision: str
    is_local: bool
    model_type: str
    image_size: int
    grid: int | None
    mean: list[float]
    std: list[float]
    _where: dict[str, Any] = field(default_factory=dict, repr=False)
    _device: torch.device | str = field(default="cpu", repr=False)
    _network: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def from_name(cls, name: str | Path, grid: int | None = None, image_size: int | None = None) -> Self:
        """Pin an encoder as it is now: SigLIP, DINOv2, ResNet, ViT, ConvNeXt and their like, or DETR."""
        is_local = Path(name).is_dir()
        name = str(Path(name).absolute() if is_local else name)
        with loading(name):
            folder = Path(cached_file(name, "config.json")).parent
            model_type = PreTrainedConfig.get_config_dict(str(folder))[0].get("model_type", "")
            preprocessing = cached_file(name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False)
        native_size, mean, std = native_settings(model_type, folder, preprocessing)
        if model_type == "detr" and grid is not None:
            raise ValueError(f"{name} detects objects, and has no grid to set.")
        grid = None if model_type == "detr" else DEFAULT_GRID if grid is None else grid
        image_size = native_size if image_size is None else image_size
        if not (grid is None or 1 <= grid <= MAX_GRID) or not 16 <= image_size <= MAX_IMAGE_SIZE:
            raise ValueError(f"The grid must be 1 to {MAX_GRID}, and the image size 16 to {MAX_IMAGE_SIZE}.")
        revision = folder_digest(folder) if is_local else folder.name
        return cls(name, revision, is_local, model_type, image_size, grid, mean, std)

    @property
    def identity(self) -> str:
        """Everything that the features depend on. A folder counts by its content, wherever it is."""
        name = f"a local {self.model_type} encoder" if self.is_local else self.name
        layout = f"{self.grid}x{self.grid} grid" if self.grid else "detections"
        return f"{name}@{self.revision[:16]} ({self.image_size} px, {layout})"

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_network": None}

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
            for name in MODEL_FILES:
                if file := cached_file(filename=name, **self._where, _raise_exceptions_for_missing_entries=False):
                    folder = Path(file).parent
        if not folder.is_dir():
            raise OSError(f"The image encoder's folder {folder} is gone.")
        if (digest := folder_digest(folder)) != self.revision:
            raise ValueError(f"The encoder in {folder} has changed: its digest was {self.revision} and is {digest}.")
        return folder

    def source(self) -> tuple[str, dict[str, Any]]:
        """The name and keywords for `from_pretrained`."""
        return (str(self._folder()), {}) if self.is_local else (self.name, {"revision": self.revision})

    def copy_to(self, target: Path) -> None:
        if (folder := self._folder()).resolve() != target.resolve():
            target.mkdir(parents=True, exist_ok=True)
            for file in model_files(folder):
                shutil.copyfile(file, target / file.name)

    @property
    def network(self) -> nn.Module:
        """Takes (batch, size, size, 3) bytes; returns features and boxes."""
        if self._network is None:
            name, hub = self.source()
            # Loading must not move a training run's random numbers, which would make results depend on the cache.
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                self._network = PixelsToRegions(name, self.model_type, self.grid, self.mean, self.std, hub).eval()
        return self._network.to(self._device)

    def to(self, device: torch.device | str) -> Self:
        self._device = device
        return self

    def resize(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))

    def encode(self, pixels: Iterable[np.ndarray]) -> Iterator[Regions]:
        """Regions for each of the `resize`d pictures."""
        batch_pixels = 224**2 * (8 if torch.device(self._device).type == "cpu" else 64)
        pictures = iter(pixels)
        while batch := list(islice(pictures, max(1, batch_pixels // self.image_size**2))):
            with torch.inference_mode():
                outputs = self.network(torch.from_numpy(np.stack(batch)).to(self._device))
            for features, boxes in zip(*outputs, strict=True):
                yield Regions(features, boxes, (self.grid, self.grid) if self.grid else None, self.identity)
