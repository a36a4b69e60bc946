"""Each answer's text in the space of an encoder's image vectors."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..features.cache import cache_for, fill
from ..features.store import ArrayStore
from ..processing.encoder import ImageEncoder
from .text_models import load_text_model

NEED_TEXT_TOWER = ("answer_vectors", "answer_prior", "answer_mentions")  # fields of the config
PROMPT = "a photo of {}"
BATCH_SIZE = 32


def has_text_tower(encoder: ImageEncoder | None) -> bool:
    if encoder is None or encoder.backbone.text_tower is None:
        return False
    return not encoder.is_local or Path(encoder.name, "tokenizer_config.json").exists()


def answer_vectors(encoder: ImageEncoder, answers: Sequence[str]) -> Tensor:
    """(answers, width) unit vectors, from the cache or computed into it."""
    store = cache_for(f"answers through {encoder.revision}", ArrayStore)
    prompts = [PROMPT.format(answer.lower()) for answer in answers]

    def encode(pending: list[str]) -> Iterator[np.ndarray]:
        name, hub = encoder.source()
        model, tokenizer = load_text_model(name, **hub)
        model.to(encoder.device)
        # The towers read their vector at the last of exactly this many positions.
        padding = {"padding": "max_length", "max_length": model.config.max_position_embeddings, "truncation": True}
        for start in range(0, len(pending), BATCH_SIZE):
            input_ids = tokenizer(pending[start : start + BATCH_SIZE], return_tensors="pt", **padding).input_ids
            with torch.no_grad():
                vectors = model(input_ids.to(model.device)).pooler_output
            yield from vectors[:, None].cpu().numpy()

    fill(store, (prompt for prompt in dict.fromkeys(prompts) if prompt not in store), encode, "answers", encoder.device)
    vectors = torch.from_numpy(np.concatenate([store[prompt] for prompt in prompts])).float()
    return torch.nn.functional.normalize(vectors, dim=-1)
