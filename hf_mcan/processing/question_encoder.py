"""Frozen question encoders. One that reads the picture too gives word states that already hold much of the answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from os import PathLike
from typing import ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .backbones import grid_features
from .encoder import FrozenEncoder, ImageEncoder, check_sizes, normalization, register_kind
from .errors import InputError
from .pretrained import aside_from_training, load_whole, loading
from .regions import Regions, boxes_with_whole

BLIP_VQA = "Salesforce/blip-vqa-base"
IMAGE_SIZE = 224  # a third of the work of BLIP's own 384
BATCH_SIZE = 32
# All but cuDNN's, which a GPU takes about 0.4 s to plan for each new shape.
SHAPE_FREE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Item = TypeVar("Item")


class QuestionNetwork(nn.Module):
    """How one architecture reads questions with their pictures. A subclass supplies `encode_questions`."""

    model_class: ClassVar[type[PreTrainedModel] | str] = "AutoModel"  # the class of `self.model`, or its name
    reads_pictures: ClassVar[bool] = True
    is_language_model: ClassVar[bool] = False  # whether its states score the next token by the token vectors
    can_be_exported: ClassVar[bool] = True
    preprocessing: ClassVar[dict] = {}  # a fixed `size`, `image_mean` or `image_std`, in place of the checkpoint's
    gives_patches: ClassVar[bool] = False  # whether `encode_images` gives a class token's state and then the patches'

    def __init__(self, name: str, dtype: torch.dtype, **hub: object) -> None:
        super().__init__()
        self.model = load_whole(self.model_class, name, dtype, **hub)
        self.tokenizer = self.load_tokenizer(name, **hub)

    @staticmethod
    def load_tokenizer(name: str, **hub: object) -> PreTrainedTokenizerBase:
        with loading(name):
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)

    @classmethod
    def load_token_vectors(cls, name: str, **hub: object) -> Tensor:
        """The (vocabulary, width) table from which an answer's text vector is made."""
        return load_whole(cls.model_class, name, torch.float32, **hub).get_input_embeddings().weight

    def tokenize(self, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        options = {"padding": True, "split_special_tokens": True, "verbose": False}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(self.model.device)
        longest = tokens.input_ids.shape[1]
        limit = self.model.config.get_text_config().max_position_embeddings
        if longest > limit:
            raise InputError(f"A question has {longest:,} tokens, and the question encoder reads {limit}. Shorten it.")
        return tokens.input_ids, tokens.attention_mask

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """Whatever can be computed once for all of a picture's questions."""
        return pixel_values

    def encode_questions(self, images: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """The (questions, words, width) states. Each encoded image in turn has an equal share of the questions."""
        raise NotImplementedError


class TextNetwork(QuestionNetwork):
    """A BERT-like model, which is given no pictures."""

    reads_pictures = False

    def encode_questions(self, images: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids, mask).last_hidden_state


QUESTION_NETWORKS: dict[str, type[QuestionNetwork]] = {"bert": TextNetwork}  # by `model_type`


def register_question_encoder(model_type: str, network: type[QuestionNetwork]) -> None:
    QUESTION_NETWORKS[model_type] = network


def reads_pictures(name: str | PathLike, **hub: object) -> bool:
    """Whether this checkpoint reads a question with its picture, and is not a model of text alone."""
    with loading(str(name)):
        model_type = PreTrainedConfig.get_config_dict(str(name), **hub)[0].get("model_type")
    return QUESTION_NETWORKS.get(model_type, TextNetwork).reads_pictures


@dataclass(eq=False, kw_only=True)
class QuestionEncoder(FrozenEncoder):
    """Turns a question, and perhaps its picture, into the words' states. Its `network` is a `QuestionNetwork`."""

    kind: ClassVar[str] = "question_encoder"

    @classmethod
    def from_name(cls, name: str | PathLike, image_size: int | None = None, **hub: object) -> Self:
        fields, _, preprocessing = cls._pin(name, hub)
        network = cls.networks().get(fields["model_type"])
        if network is None:
            raise InputError(f"{name} is a {fields['model_type']} model, which cannot answer questions.")
        scaling = normalization(preprocessing | network.preprocessing)
        return cls(**fields, **scaling, image_size=IMAGE_SIZE).resized(image_size)

    @staticmethod
    def networks() -> dict[str, type[QuestionNetwork]]:
        return QUESTION_NETWORKS

    def resized(self, image_size: int | None) -> Self:
        image_size = self.image_size if image_size is None else image_size
        check_sizes(image_size, None)
        return replace(self, image_size=self.network_class.preprocessing.get("size", image_size))

    @property
    def code(self) -> list:
        return [type(self), self.network_class]

    @property
    def identity(self) -> str:
        name = f"a local {self.model_type} model" if self.is_local else self.name
        reads = f"{self.image_size} px" if self.reads_pictures else "text alone"
        return f"{name}@{self.revision[:16]} ({reads}{self.rounding})"

    @property
    def reads_pictures(self) -> bool:
        return self.network_class.reads_pictures

    @property
    def network_class(self) -> type[QuestionNetwork]:
        if self.model_type not in self.networks():
            raise InputError(
                f"The architecture {self.model_type!r} is not a known question encoder. "
                "`hf_mcan.register_question_encoder` adds one."
            )
        return self.networks()[self.model_type]

    def _load_network(self) -> nn.Module:
        name, hub = self.source()
        return self.network_class(name, self.dtype, **hub)

    @property
    def text_config(self) -> PreTrainedConfig:
        name, hub = self.source()
        with loading(name):
            return AutoConfig.from_pretrained(name, trust_remote_code=False, **hub).get_text_config()

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        name, hub = self.source()
        return self.network_class.load_tokenizer(name, **hub)

    def has_tower_of(self, encoder: ImageEncoder | None) -> bool:
        """Whether one pass over a picture serves both."""
        if type(encoder) is not ImageEncoder or not self.network_class.gives_patches:
            return False
        return all(getattr(self, name) == getattr(encoder, name) for name in ("revision", "image_size", "rounding"))

    @torch.inference_mode()
    def encode_images(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """The states of the patches, for `resize`d pictures."""
        batches = torch.from_numpy(np.stack(pixels)).split(self.batch_size)
        with sdpa_kernel(SHAPE_FREE_KERNELS):
            return torch.cat([self.network.encode_images(self.normalizer(one).to(self._device)) for one in batches])

    def regions(self, patches: Tensor, encoder: ImageEncoder) -> list[Regions]:
        """What an encoder with this tower gives for the encoded images."""
        grid = encoder.grid
        assert grid is not None
        features = grid_features(patches.float(), 1, None, grid).cpu().numpy()
        return [Regions(one, boxes_with_whole(grid), (grid, grid), encoder.identity) for one in features]

    @torch.inference_mode()
    def encode_questions(self, patches: Tensor, questions: Sequence[str]) -> list[np.ndarray]:
        """Each question's (words, width) states. The encoded images take equal shares of the questions in turn."""
        size = BATCH_SIZE if len(patches) == 1 else len(questions)
        found = []
        for start in range(0, len(questions), size):
            input_ids, mask = self.network.tokenize(questions[start : start + size])
            with sdpa_kernel(SHAPE_FREE_KERNELS):
                states = self.network.encode_questions(patches.to(self._device, self.dtype), input_ids, mask)
            lengths = mask.sum(1).tolist()
            found += [own[:length] for own, length in zip(states.float().cpu().numpy(), lengths, strict=True)]
        return found

    def encode_texts(self, questions: Sequence[str]) -> list[np.ndarray]:
        """The same, for an encoder that reads no pictures."""
        return self.encode_questions(torch.empty(1, 0), questions)

    def question_inputs(
        self, states: list[np.ndarray], answers: Sequence[str], offered: Tensor | None
    ) -> list[np.ndarray]:
        """What the model takes of each question's states."""
        return states

    def batch(self, inputs: Sequence[np.ndarray], words: int, dtype: type | None) -> dict[str, np.ndarray]:
        """Those as inputs of the model. A question that was cut loses the states of its last words."""
        dtype = dtype or np.result_type(*{one.dtype for one in inputs}).type
        padded: np.ndarray = np.zeros((len(inputs), words, inputs[0].shape[1]), dtype)
        for row, own in zip(padded, inputs, strict=True):
            row[: len(own)] = own[:words]
        return {"text_feats": padded}

    def answer_vectors(self, answer_tokens: Sequence[Sequence[int]]) -> Tensor:
        """(answers, width): the mean of each answer's token vectors, centred and of unit length."""
        if "token_vectors" not in self._loaded:
            name, hub = self.source()
            with aside_from_training():
                table = self.network_class.load_token_vectors(name, **hub).detach()
                self._loaded["token_vectors"] = table - table.mean(0)
        means = [self._loaded["token_vectors"][list(tokens)].mean(0) for tokens in answer_tokens]
        return nn.functional.normalize(torch.stack(means), dim=-1)


def equal_batches(pictures: Sequence[Item], count: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Runs of pictures with the same `count` of questions, for one call of `encode_questions` each.

    One picture's few questions would spend most of their time fetching the weights.
    """
    for questions, alike in groupby(pictures, count):
        while batch := list(islice(alike, max(1, min(most, BATCH_SIZE // questions)))):
            yield batch


register_kind(QuestionEncoder)
