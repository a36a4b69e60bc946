"""Opening a saved model for the commands, which accept nothing less than all of it."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForVisualQuestionAnswering

from ..models.configuration_vqa import VQAConfig
from ..models.modeling_vqa import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..support.errors import InputError, listing, reading
from ..support.files import StrPath

# Hashes of the training questions. They stay on the user's disk: `publish` does not upload them.
SEEN_FILE = "trained_on.hashes"


def load_model(model: StrPath) -> tuple[VQAForAnswering, MCANProcessor]:
    name, path = str(model), Path(model)
    if path.exists() and not (path / "config.json").is_file():
        unfinished = " Its training has not finished; go on with --resume." if (path / "checkpoints").is_dir() else ""
        raise InputError(f"{name} is not a saved model: it has no config.json.{unfinished}")
    if not path.exists() and (path.is_absolute() or len(path.parts) != 2 or name.startswith(".")):
        raise InputError(f"There is no model folder {name}. A model on the Hub is named OWNER/NAME.")
    with reading(f"the model {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not isinstance(config, VQAConfig):
            raise InputError(f"{name} is a {config.model_type} model, not one of hf_mcan's.")
        try:
            network, report = AutoModelForVisualQuestionAnswering.from_pretrained(
                name, config=config, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except SafetensorError as error:
            raise InputError(f"The weights of {name} are truncated or damaged: {error}") from error
        processor = MCANProcessor.from_pretrained(name, trust_remote_code=False)
    problems = [f"{key} is missing" for key in report["missing_keys"]] + [
        f"{key} is {tuple(saved)}, not {tuple(expected)}" for key, saved, expected in report["mismatched_keys"]
    ]
    problems += [f"{key} is left over" for key in report["unexpected_keys"]]
    if problems:
        raise InputError(f"The weights of {name} do not fit its config: {listing(problems, 3)}.")
    if config.text_encoder_config is None and len(processor.tokenizer) != config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(processor.tokenizer):,} words, and its weights {config.vocab_size:,}."
        )
    return network, processor


def load_seen(model: StrPath | None) -> np.ndarray:
    file = Path(model or "", SEEN_FILE)
    with reading(file):
        return load_file(file)["hashes"] if model and file.exists() else np.empty(0, np.uint64)


def save_seen(folder: Path, hashes: np.ndarray) -> None:
    save_file({"hashes": np.unique(hashes)}, folder / SEEN_FILE)
