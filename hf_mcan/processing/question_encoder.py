"""A frozen question encoder that reads the picture too, so that its word states already hold much of the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from .backbones import BACKBONES
from .encoder import ImageEncoder
from .errors import InputError
from .networks import grid_features
from .packing import with_packed_weights
from .pretrained import loading
from .regions import Regions, boxes_with_whole

BLIP_VQA = "Salesforce/blip-vqa-base"
IMAGE_SIZE = 224  # a third of the work of BLIP's own 384
BATCH_SIZE = 32


def reads_pictures(name: str | PathLike, **hub: Any) -> bool:
    """Whether this checkpoint is a `QuestionEncoder`, and not a model of text alone."""
    with loading(str(name)):
        model_type = PreTrainedConfig.get_config_dict(str(name), **hub)[0].get("model_type")
    return model_type in BACKBONES and BACKBONES[model_type].question_encoder is not None


@dataclass(eq=False)
class QuestionEncoder(ImageEncoder):
    """It is pinned, saved and found again as an image encoder is."""

    saved_as: ClassVar[str] = "question_encoder"  # its key in the processor's settings, and the folder of its copy

    _embedding: Tensor | None = field(default=None, repr=False)

    @classmethod
    def from_name(
        cls, name: str | PathLike, grid: int | None = None, image_size: int | None = None, **hub: Any
    ) -> Self:
        encoder = super().from_name(name, grid, image_size or IMAGE_SIZE, **hub)
        if encoder.backbone.question_encoder is None:
            raise InputError(f"{name} is a {encoder.model_type} model, which cannot answer questions.")
        return encoder

    @property
    def identity(self) -> str:
        name = f"a local {self.model_type} model" if self.is_local else self.name
        return f"{name}@{self.revision[:16]} ({self.image_size} px{self.rounding})"

    @property
    def network_class(self) -> Any:
        return self.backbone.question_encoder

    @property
    def network(self) -> Any:
        if self._network is None:
            name, hub = self.source()
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                network = self.network_class(name, self.dtype, **hub)
                self._network = with_packed_weights(network.eval().to(self._device), self.runs_in_int8)
        return self._network

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_embedding": None}

    @property
    def width(self) -> int:
        """Of a word's state."""
        name, hub = self.source()
        with loading(name):
            return AutoConfig.from_pretrained(name, trust_remote_code=False, **hub).get_text_config().hidden_size

    def load_tokenizer(self) -> Any:
        name, hub = self.source()
        return self.network_class.load_tokenizer(name, **hub)

    def has_tower_of(self, encoder: ImageEncoder | None) -> bool:
        """If so, one pass over a picture serves both."""
        if encoder is None or encoder.tuned_blocks:
            return False
        return all(getattr(self, name) == getattr(encoder, name) for name in ("revision", "image_size", "rounding"))

    @torch.inference_mode()
    def encode_images(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """The states of the patches, for `resize`d pictures."""
        batches = torch.from_numpy(np.stack(pixels)).split(self.batch_size)
        return torch.cat([self.network.encode_images(self.normalizer(one).to(self._device)) for one in batches])

    def regions(self, patches: Tensor, encoder: Any) -> list[Regions]:
        """What an encoder with this tower gives for the encoded images."""
        grid = encoder.grid
        features = grid_features(patches.float(), 1, None, grid)
        return [Regions(one, boxes_with_whole(grid), (grid, grid), encoder.identity) for one in features]

    @torch.inference_mode()
    def encode_questions(self, patches: Tensor, questions: Sequence[str]) -> list[np.ndarray]:
        """Each question's (words, width) states. The encoded images take equal parts of the questions in turn."""
        size = BATCH_SIZE if len(patches) == 1 else len(questions)
        found = []
        for start in range(0, len(questions), size):
            input_ids, mask = self.network.tokenize(questions[start : start + size])
            states = self.network.encode_questions(patches.to(self._device, self.dtype), input_ids, mask)
            lengths = mask.sum(1).tolist()
            found += [own[:length] for own, length in zip(states.float().cpu().numpy(), lengths, strict=True)]
        return found

    def model_inputs(
        self, states: Sequence[np.ndarray], words: int, answers: Sequence[str], offered: Tensor | None
    ) -> dict[str, np.ndarray]:
        """What `forward` takes of some questions' states, in a batch of so many words."""
        return {"text_feats": padded_states(states, words)}

    def answer_vectors(self, answer_tokens: Sequence[Sequence[int]]) -> Tensor:
        """(answers, width): the mean of each answer's tokens in the output embedding, centred and of unit length."""
        if self._embedding is None:
            name, hub = self.source()
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                embedding = self.network_class.load_output_embedding(name, **hub).detach()
                self._embedding = embedding - embedding.mean(0)
        means = [self._embedding[list(tokens)].mean(0) for tokens in answer_tokens]
        return nn.functional.normalize(torch.stack(means), dim=-1)


def padded_states(states: Sequence[np.ndarray], words: int) -> np.ndarray:
    """(questions, words, width). A question that was cut loses the states of its last words."""
    padded = np.zeros((len(states), words, states[0].shape[1]), states[0].dtype)
    for row, own in zip(padded, states, strict=True):
        row[: len(own)] = own[:words]
    return padded
