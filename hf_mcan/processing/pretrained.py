"""Loading part of a pretrained model, quietly and wholly."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.utils import logging

from .errors import InputError

HUB_OPTIONS = ("token", "cache_dir", "local_files_only")
# In the order in which `transformers` looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# The tokenizer is a text tower's, which fine-tuning needs for new answers.
OTHER_FILES = ("preprocessor_config.json", "config.json", "tokenizer_config.json", "tokenizer.json", "spiece.model")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
CHAT_FILES = (*CHAT_TEMPLATES, "processor_config.json", "video_preprocessor_config.json")


@contextmanager
def loading(name: str | None) -> Iterator[None]:
    """Hide the report on the weights that we leave out, and name the model if it cannot be had."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise OSError(
            f"Cannot load the encoder {name}: it is not a model folder, not in the local cache, and could not be "
            f"downloaded. Check its name and the network. For a machine with no network, `hf-mcan download` saves a "
            f"model with its encoders. ({str(error).splitlines()[0]})"
        ) from error
    except (ImportError, ValueError, SafetensorError) as error:  # a library that it needs, or its files' content
        raise InputError(f"Cannot load the encoder {name}: {' '.join(str(error).split())}") from error
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def aside_from_training() -> Iterator[None]:
    """Loading must not move a training run's random numbers, which would make its results depend on the cache."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        yield


def load_whole(
    model_class: type[PreTrainedModel] | str, name: str | None, dtype: torch.dtype = torch.float32, **kwargs: Any
) -> PreTrainedModel:
    """Load, and refuse to fill gaps with random weights. The class may be given by its name."""
    loader = getattr(transformers, model_class) if isinstance(model_class, str) else model_class
    with loading(name):
        model, report = loader.from_pretrained(
            name, dtype=dtype, output_loading_info=True, trust_remote_code=False, use_kernels=False, **kwargs
        )
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise InputError(f"The encoder {name} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def model_files(find: Callable[[str], Path | None]) -> list[Path]:
    """The files that loading reads. `find` gives the one of a name, if there is one."""
    weights = next(filter(None, map(find, WEIGHTS)), None)
    shards = set()
    if weights is not None and weights.suffix == ".json":
        shards = {Path(name).name for name in json.loads(weights.read_text(encoding="utf-8"))["weight_map"].values()}
    for_chat = CHAT_FILES if any(map(find, CHAT_TEMPLATES)) else ()
    return sorted(filter(None, (weights, *map(find, (*shards, *OTHER_FILES, *for_chat)))))


def files_of(folder: Path) -> list[Path]:
    return model_files(lambda name: folder / name if (folder / name).is_file() else None)


def copy_model(folder: Path, target: Path) -> None:
    """Without the paths that its settings remember, and with pickled weights as safetensors."""
    target.mkdir(parents=True, exist_ok=True)
    pickled: dict[str, torch.Tensor] = {}
    for file in files_of(folder):
        if file.suffix == ".bin":
            pickled |= torch.load(file, map_location="cpu", weights_only=True)
        elif file.name.endswith("config.json"):
            text = file.read_text(encoding="utf-8")
            kept = json.loads(text, object_hook=without_paths)
            if kept == json.loads(text):
                shutil.copyfile(file, target / file.name)  # so that its digest stays
            else:
                (target / file.name).write_text(json.dumps(kept, indent=2), encoding="utf-8")
        elif file.name != WEIGHTS[-1]:
            shutil.copyfile(file, target / file.name)
    if pickled:
        tensors = {name: value.contiguous().clone() for name, value in pickled.items()}  # tied ones share memory
        save_file(tensors, target / WEIGHTS[0], {"format": "pt"})


def without_paths(settings: dict) -> dict:
    return {key: value for key, value in settings.items() if not key.endswith(("_file", "_path"))}


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in files_of(folder):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:40]
