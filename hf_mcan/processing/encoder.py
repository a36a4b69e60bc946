"""Frozen encoders: their settings, which are saved, and their networks, which load on first use."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from .backbones import BACKBONES, DETECTIONS, IMAGENET, Backbone, GridEncoder, Normalizer, PixelsToRegions, backbone_for
from .errors import InputError
from .packing import has_int8, with_packed_weights
from .pretrained import aside_from_training, copy_model, folder_digest, load_whole, loading, model_files
from .regions import Pixels, Regions, as_regions, pad_regions

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_GRID = 3
MAX_GRID = 48
MAX_IMAGE_SIZE = 2048
HALF = ", half"  # these two suffixes name the precision in an identity
INT8 = ", int8"
TEXT_BATCH_SIZE = 32
PROMPT = "a photo of {}"


@dataclass(eq=False, kw_only=True)
class FrozenEncoder:
    """A pretrained model that reads pictures, pinned to one revision.

    Args:
        name: A Hub id or a folder.
        revision: The Hub's commit, or a digest of the folder's files.
        image_size: Pictures are resized to this square, uncropped, so that the regions cover all of them.
        mean, std: The encoder's normalisation of pixels in 0..1.
        half: Trade rounding for speed: compute in 16 bits on a device that is quicker at that, and decode a large JPEG
            at no less than twice `image_size`.
        int8: With `half`, run the linear layers in int8 on an x86 processor that is slow at bf16.
        copy_digest: The digest of a folder's copy in a saved model. The copy has no pickle or path.
    """

    kind: ClassVar[str]  # its row of `KINDS`

    name: str
    revision: str
    is_local: bool
    model_type: str
    image_size: int
    mean: list[float]
    std: list[float]
    half: bool = False
    int8: bool = False
    copy_digest: str | None = None
    _where: dict = field(default_factory=dict, repr=False)
    _hub: dict = field(default_factory=dict, repr=False)  # `token` and the like
    _device: torch.device | str = field(default="cpu", repr=False)
    _loaded: dict = field(default_factory=dict, init=False, repr=False)  # networks and weights, by their names

    @staticmethod
    def _pin(name: str | PathLike, hub: dict) -> tuple[dict, dict, dict]:
        """The fields that name a checkpoint as it is now, its config, and its preprocessor's settings."""
        is_local = Path(name).is_dir()
        name = str(Path(name).absolute() if is_local else name)
        with loading(name):
            folder = Path(cached_file(name, "config.json", **hub)).parent
            config = PreTrainedConfig.get_config_dict(str(folder))[0]
            file = cached_file(name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False, **hub)
        saved = json.loads(Path(file).read_text(encoding="utf-8")) if file else {}
        fields = {
            "name": name,
            "revision": folder_digest(folder) if is_local else folder.name,
            "is_local": is_local,
            "model_type": config.get("model_type", ""),
            "_hub": hub,
        }
        return fields, config, {key: value for key, value in saved.items() if value is not None}

    @property
    def identity(self) -> str:
        """Everything that its outputs depend on. A folder counts by its content, wherever it is."""
        raise NotImplementedError

    def comes_from(self, name: str | PathLike) -> bool:
        """Whether this Hub id or folder is its checkpoint."""
        return folder_digest(Path(name)) == self.revision if Path(name).is_dir() else str(name) == self.name

    @property
    def code(self) -> list:
        """The classes that it runs, whose files a checkpoint must carry."""
        return [type(self)]

    def to_dict(self) -> dict:
        return {"kind": self.kind} | {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __getstate__(self) -> dict:
        return vars(self) | {"_loaded": {}}

    def in_half(self, half: bool, int8: bool = False) -> Self:
        int8 = half and int8
        return self if (half, int8) == (self.half, self.int8) else replace(self, half=half, int8=int8)

    def at_its_quickest(self) -> Self:
        return self.in_half(True, True)

    @property
    def runs_in_int8(self) -> bool:
        return self.int8 and has_int8(self.device) and not has_quick_bf16(self.device)

    @property
    def rounding(self) -> str:
        """The suffix that names the precision in an identity, such as `, int8`."""
        return HALF * self.half + INT8 * self.runs_in_int8

    @property
    def precision(self) -> str:
        """The precision on this device. An identity does not say which of them `half` meant."""
        return "int8" if self.runs_in_int8 else precision_name(self.dtype)

    @property
    def device(self) -> torch.device:
        return torch.device(self._device)

    @property
    def dtype(self) -> torch.dtype:
        return quickest_dtype(self.device) if self.half else torch.float32

    def to(self, device: torch.device | str) -> Self:
        if torch.device(device) != self.device:  # the precision may differ there, so it is loaded again
            self._device = device
            self._loaded = {}
        return self

    def find_in(self, model: str, subfolder: Path, hub_options: dict) -> None:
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
        digest = folder_digest(folder)
        if digest not in (self.revision, self.copy_digest):
            raise InputError(f"The encoder in {folder} has changed: its digest was {self.revision} and is {digest}.")
        return folder

    def source(self) -> tuple[str, dict]:
        """The name and keywords for `from_pretrained`."""
        return (str(self._folder()), {}) if self.is_local else (self.name, {"revision": self.revision} | self._hub)

    def as_local(self) -> Self:
        """The same encoder as a folder, which is copied into any model that is saved with it."""
        if self.is_local:
            return self
        where = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False} | self._hub
        with loading(self.name):
            files = model_files(lambda name: (file := cached_file(self.name, name, **where)) and Path(file))
        folder = files[0].parent
        return replace(self, name=str(folder), revision=folder_digest(folder), is_local=True)

    def copy_to(self, target: Path) -> None:
        folder = self._folder()
        if folder.resolve() != target.resolve():
            copy_model(folder, target)
            self.copy_digest = folder_digest(target)

    @property
    def network(self) -> Any:
        if "network" not in self._loaded:
            with aside_from_training():
                network = self._load_network().eval().to(self._device)
                self._loaded["network"] = with_packed_weights(network, self.runs_in_int8)
        return self._loaded["network"]

    def _load_network(self) -> nn.Module:
        raise NotImplementedError

    @property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.mean, self.std)

    @property
    def least_side(self) -> int | None:
        """The size down to which `read_picture` may reduce a JPEG."""
        return 2 * self.image_size if self.half else None

    @property
    def batch_size(self) -> int:
        return max(1, 224**2 * (8 if self.device.type == "cpu" else 64) // self.image_size**2)

    def resize(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(picture.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC))


@dataclass(eq=False, kw_only=True)
class ImageEncoder(FrozenEncoder):
    """Turns pictures into regions. Its `network` takes (batch, size, size, 3) bytes, and gives features and boxes.

    Args:
        grid: Cells on each side, or None for a detector.
    """

    kind: ClassVar[str] = "image_encoder"

    grid: int | None

    @classmethod
    def from_name(
        cls, name: str | PathLike, grid: int | None = None, image_size: int | None = None, **hub: object
    ) -> Self:
        """Pin an encoder as it is now. Its architecture must have a row in `BACKBONES`."""
        fields, config, preprocessing = cls._pin(name, hub)
        backbone = backbone_for(fields["model_type"])
        config = config.get("vision_config", config)
        preprocessing = backbone.preprocessing(config) | preprocessing
        if backbone.detector and grid is not None:
            raise InputError(f"{fields['name']} detects objects, and has no grid to set.")
        encoder = cls(
            **fields,
            **normalization(preprocessing),
            image_size=backbone.size or _native_size(config, preprocessing),
            grid=None if backbone.detector else DEFAULT_GRID,
        )
        return encoder.resized(image_size, grid)

    def resized(self, image_size: int | None, grid: int | None) -> Self:
        image_size = self.image_size if image_size is None else image_size
        grid = self.grid if grid is None else grid
        check_sizes(image_size, grid)
        return replace(self, image_size=image_size, grid=grid)

    @property
    def backbone(self) -> Backbone:
        return backbone_for(self.model_type)

    @property
    def code(self) -> list:
        return [type(self), *filter(None, [self.backbone.detector])]

    @property
    def identity(self) -> str:
        name = f"a local {self.model_type} encoder" if self.is_local else self.name
        return f"{name}@{self.revision[:16]} ({self.image_size} px, {self.layout}{self.rounding})"

    @property
    def layout(self) -> str:
        return f"{self.grid}x{self.grid} grid" if self.grid else "detections"

    @property
    def region_count(self) -> int | None:
        """How many rows it gives for a picture, if that is known."""
        return self.grid**2 + 1 if self.grid else DETECTIONS

    @property
    def is_worth_caching(self) -> bool:
        return True

    def grid_encoder(self) -> GridEncoder:
        """All of the pretrained network, loaded afresh."""
        name, hub = self.source()
        with aside_from_training():
            return GridEncoder(load_whole(self.backbone.network, name, **hub), self.backbone, self.grid or 1).eval()

    def _load_network(self) -> nn.Module:
        if self.backbone.detector:
            name, hub = self.source()
            return PixelsToRegions(self.normalizer, self.backbone.detector(name, **hub))
        whole = self.grid_encoder()
        whole.model.to(self.dtype)
        return PixelsToRegions(self.normalizer, whole)

    def encode(self, pixels: Iterable[np.ndarray]) -> Iterator[Regions | Pixels]:
        """The regions of each `resize`d picture."""
        grid = (self.grid, self.grid) if self.grid else None
        pictures = iter(pixels)
        while batch := list(islice(pictures, self.batch_size)):
            with torch.inference_mode():
                outputs = self.network(torch.from_numpy(np.stack(batch)).to(self._device))
            for features, boxes in zip(*outputs, strict=True):
                yield Regions(features, boxes, grid, self.identity)

    def batch(self, images: Sequence[Regions | Pixels], most: int | None, dtype: type | None) -> dict[str, np.ndarray]:
        """What `encode` gave, as inputs of the model."""
        return pad_regions(list(map(as_regions, images)), most, dtype)

    @property
    def has_text_tower(self) -> bool:
        if self.backbone.text_tower is None:
            return False
        return not self.is_local or Path(self._folder() if self._where else self.name, "tokenizer_config.json").exists()

    def text_vectors(self, prompts: list[str]) -> Iterator[Tensor]:
        if "text_tower" not in self._loaded:
            name, hub = self.source()
            with aside_from_training():
                model, tokenizer = load_text_model(name, **hub)
                model = with_packed_weights(model.to(self.device, self.dtype), self.runs_in_int8)
            self._loaded["text_tower"] = model, tokenizer
        model, tokenizer = self._loaded["text_tower"]
        for start in range(0, len(prompts), TEXT_BATCH_SIZE):
            yield from tower_vectors(model, tokenizer, prompts[start : start + TEXT_BATCH_SIZE])


KINDS: dict[str, type[FrozenEncoder]] = {ImageEncoder.kind: ImageEncoder}


def register_kind(kind: type[FrozenEncoder]) -> None:
    KINDS[kind.kind] = kind


def encoder_from(settings: dict, **hub: object) -> Any:
    """The encoder whose `to_dict` gave these settings."""
    fields = dict(settings)
    return KINDS[fields.pop("kind", ImageEncoder.kind)](**fields, _hub=hub)


def normalization(preprocessing: dict) -> dict:
    return {"mean": preprocessing.get("image_mean", IMAGENET[0]), "std": preprocessing.get("image_std", IMAGENET[1])}


def _native_size(config: dict, preprocessing: dict) -> int:
    """The side of the pictures that a model was trained with."""
    size = preprocessing.get("crop_size") or preprocessing.get("size") or config.get("image_size", 224)
    return size if isinstance(size, int) else size.get("height") or size["shortest_edge"]


def precision_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")


def quickest_dtype(device: torch.device) -> torch.dtype:
    if has_quick_bf16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def load_text_model(name: str, **hub: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A text encoder and its tokenizer. From an image-text model, its text tower."""
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        tower = _text_tower(config)
        if not tower and (config.is_encoder_decoder or not hasattr(config, "vocab_size")):
            raise InputError(f"{name} is a {config.model_type} model. A text encoder is BERT-like, or SigLIP.")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
    if tokenizer.pad_token_id is None:
        raise InputError(f"{name} has no padding token. A text encoder is BERT-like, or SigLIP.")
    return load_whole(tower or "AutoModel", name, **hub), tokenizer


def _text_tower(config: PreTrainedConfig) -> str | None:
    """Its class, for an image-text model or for a tower that was saved alone."""
    for model_type, backbone in BACKBONES.items():
        tower = backbone.text_tower
        if tower and config.model_type in (model_type, getattr(transformers, tower).config_class.model_type):
            return tower
    return None


def answer_prompt(answer: str) -> str:
    return PROMPT.format(answer.lower())


@torch.no_grad()
def tower_vectors(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[str]) -> Tensor:
    # The towers read their vector at the last of exactly this many positions.
    padding = {"padding": "max_length", "max_length": model.config.max_position_embeddings, "truncation": True}
    input_ids = tokenizer(prompts, return_tensors="pt", **padding).input_ids
    return model(input_ids.to(model.device)).pooler_output.float().cpu()


def check_sizes(image_size: int, grid: int | None) -> None:
    if not (grid is None or 1 <= grid <= MAX_GRID) or not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise InputError(f"The grid must be 1 to {MAX_GRID}, and the image size 16 to {MAX_IMAGE_SIZE}.")


def differ(identity: str, other: str) -> bool:
    """Whether two identities differ in more than their precision."""
    return unrounded(identity) != unrounded(other)


def unrounded(identity: str) -> str:
    return identity.replace(HALF, "").replace(INT8, "")


def has_quick_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
