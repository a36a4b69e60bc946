"""Loading part of a pretrained model, quietly and wholly."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

# The tokenizer is SigLIP's, which fine-tuning needs for new answers.
MODEL_FILES = (
    *("model.safetensors", "preprocessor_config.json", "config.json"),
    *("tokenizer_config.json", "tokenizer.json", "spiece.model"),
)


@contextmanager
def loading(name: str | None) -> Iterator[None]:
    """Hide the report on the weights that we leave out, and name the model if it cannot be had."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot load the encoder {name}: it is not a model folder, not in the local cache, and could not be "
            f"downloaded. Check its name and the network, or give its folder. ({str(error).splitlines()[0]})"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def load_whole(model_class: Any, name: str | None, **kwargs: Any) -> Any:
    """Load in fp32, and refuse to fill gaps with random weights."""
    with loading(name):
        model, report = model_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **kwargs
        )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"The encoder {name} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def model_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.name in MODEL_FILES)


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in model_files(folder):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:40]
