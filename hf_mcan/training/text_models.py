"""Pretrained text models: the question encoder, and its outputs when it is frozen."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from ..answering.collator import token_key
from ..features.cache import cache_for, fill
from ..features.store import ArrayStore
from ..models.modeling_vqa import VQAForAnswering
from ..processing.backbones import BACKBONES
from ..processing.pretrained import load_whole, loading
from ..processing.processor import MCANProcessor
from ..support.errors import InputError

BATCH_SIZE = 128


def load_text_model(name: str, **hub: Any) -> tuple[Any, Any]:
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


def _text_tower(config: Any) -> str | None:
    """Its class, for an image-text model or for a tower that was saved alone."""
    for model_type, backbone in BACKBONES.items():
        tower = backbone.text_tower
        if tower and config.model_type in (model_type, getattr(transformers, tower).config_class.model_type):
            return tower
    return None


def frozen_text_states(model: VQAForAnswering, processor: MCANProcessor, questions: Iterable[str]) -> ArrayStore | None:
    """A frozen encoder's outputs for these questions, from the cache or computed into it."""
    if model.config.text_encoder_config is None or not model.config.freeze_words:
        return None
    encoder, device = model.model.words, model.device
    weights = hashlib.sha256(repr(sorted(model.config.text_encoder_config.items())).encode())
    for tensor in encoder.state_dict().values():
        weights.update(tensor.cpu().float().contiguous().numpy().data)
    store = cache_for(f"the text encoder {weights.hexdigest()}", ArrayStore)

    padding = processor.tokenizer.pad_token_id
    ids = {token_key(one or [padding]): one or [padding] for one in processor.token_ids(list(dict.fromkeys(questions)))}

    def encode(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            rows = [torch.tensor(ids[key], device=device) for key in pending[start : start + BATCH_SIZE]]
            input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
            mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            with torch.no_grad():
                states = encoder(input_ids, mask).cpu().numpy()
            yield from (one[: len(row)] for row, one in zip(rows, states, strict=True))

    fill(
        store,
        sorted((key for key in ids if key not in store), key=lambda key: len(ids[key])),
        encode,
        "questions",
        device,
    )
    return store
