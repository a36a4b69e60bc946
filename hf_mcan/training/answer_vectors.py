"""Each answer's text in the space of SigLIP's image vectors."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..data.encoding import agreed, cache_for, my_share
from ..processing.encoder import ImageEncoder
from ..processing.regions import Regions
from ..runtime import processes, progress
from .text_encoders import load_text_model

PROMPT = "a photo of {}"
BATCH_SIZE = 32


def has_text_tower(encoder: ImageEncoder | None) -> bool:
    if encoder is None or encoder.model_type != "siglip":
        return False
    return not encoder.is_local or Path(encoder.name, "tokenizer_config.json").exists()


def answer_vectors(encoder: ImageEncoder, answers: Sequence[str]) -> Tensor:
    """(answers, width) unit vectors, from the cache or computed into it."""
    store = cache_for(f"answers through {encoder.revision}")
    prompts = [PROMPT.format(answer.lower()) for answer in answers]
    pending = my_share(agreed([prompt for prompt in dict.fromkeys(prompts) if prompt not in store]))

    def encoded() -> Iterator[tuple[str, Regions, None]]:
        name, hub = encoder.source()
        model, tokenizer = load_text_model(name, **hub)
        model.to(processes().device)
        # SigLIP reads its vector at the last of exactly this many positions.
        padding = {"padding": "max_length", "max_length": model.config.max_position_embeddings, "truncation": True}
        for start in range(0, len(pending), BATCH_SIZE):
            batch = pending[start : start + BATCH_SIZE]
            with torch.no_grad():
                vectors = model(
                    tokenizer(batch, return_tensors="pt", **padding).input_ids.to(model.device)
                ).pooler_output
            yield from ((prompt, Regions(vector[None]), None) for prompt, vector in zip(batch, vectors, strict=True))

    if pending:
        store.add(progress(encoded(), "Encoding", "answers", total=len(pending)))
    processes().wait_for_everyone()
    store.refresh()
    vectors = torch.from_numpy(np.concatenate([store[prompt].features for prompt in prompts])).float()
    return torch.nn.functional.normalize(vectors, dim=-1)
