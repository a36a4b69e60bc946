"""Pretrained text models: a question encoder, or the text tower of an image encoder."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from .backbones import BACKBONES
from .errors import InputError
from .pretrained import load_whole, loading

PROMPT = "a photo of {}"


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


def answer_prompt(answer: str) -> str:
    return PROMPT.format(answer.lower())


@torch.no_grad()
def tower_vectors(model: Any, tokenizer: Any, prompts: list[str]) -> Tensor:
    # The towers read their vector at the last of exactly this many positions.
    padding = {"padding": "max_length", "max_length": model.config.max_position_embeddings, "truncation": True}
    input_ids = tokenizer(prompts, return_tensors="pt", **padding).input_ids
    return model(input_ids.to(model.device)).pooler_output.float().cpu()
