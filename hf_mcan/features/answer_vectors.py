"""Each answer's text in the space of an encoder's image vectors, computed once and cached."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..processing.encoder import ImageEncoder, answer_prompt
from ..processing.processor import MCANProcessor
from .cache import cache_for, fill
from .store import ArrayStore


def answer_vectors(encoder: ImageEncoder, answers: Sequence[str]) -> Tensor:
    """(answers, width)."""
    store = cache_for(f"answers through {encoder.revision}{encoder.rounding}", ArrayStore, encoder)
    prompts = [answer_prompt(answer) for answer in answers]

    def encode(pending: list[str]) -> Iterator[np.ndarray]:
        # A copy loads the text tower, so that it does not stay in memory through a training run.
        return (vector[None].numpy() for vector in copy.copy(encoder).text_vectors(pending))

    fill(store, (prompt for prompt in dict.fromkeys(prompts) if prompt not in store), encode, "answers", encoder.device)
    vectors = torch.from_numpy(np.concatenate([store[prompt] for prompt in prompts])).float()
    return torch.nn.functional.normalize(vectors, dim=-1)


def patch_projection(encoder: ImageEncoder, width: int) -> Tensor:
    """(width, width): from a patch's state into the same space."""
    to_text = encoder.backbone.to_text
    if to_text is None:
        return torch.eye(width)
    store = cache_for(f"the patches' projection of {encoder.revision}", ArrayStore)

    def read(_: list[str]) -> Iterator[np.ndarray]:
        yield to_text(encoder.grid_encoder().model).detach().numpy()

    fill(store, {"weight"} - store.keys(), read, "projections", encoder.device)
    return torch.tensor(store["weight"]).float()


def cached_vectors(processor: MCANProcessor) -> Callable[[Sequence[str]], Tensor | None]:
    """What `processor.answer_vectors` gives, through the cache."""
    encoder = processor.encoder
    return partial(answer_vectors, encoder) if encoder and encoder.has_text_tower else processor.answer_vectors
