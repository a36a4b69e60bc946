"""Opening a saved model for the commands, which accept nothing less than all of it."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForVisualQuestionAnswering, PreTrainedConfig
from transformers.utils import cached_file

from ..models.configuration_vqa import VQAConfig
from ..models.modeling_vqa import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..support.errors import InputError, listing, need, reading
from ..support.files import StrPath
from .history import is_hub_id

ADAPTER, PROCESSOR = "adapter_config.json", "processor_config.json"


def load_model(model: StrPath, **hub: Any) -> tuple[VQAForAnswering, MCANProcessor]:
    name, path = str(model), Path(model)
    if (path / ADAPTER).is_file() and not (path / "config.json").exists():
        return _load_adapted(path, **hub)
    if path.exists() and not (path / "config.json").is_file():
        unfinished = " Its training has not finished; go on with --resume." if (path / "checkpoints").is_dir() else ""
        raise InputError(f"{name} is not a saved model: it has no config.json.{unfinished}")
    if not path.exists() and (path.is_absolute() or len(path.parts) != 2 or name.startswith(".")):
        raise InputError(f"There is no model folder {name}. A model on the Hub is named OWNER/NAME.")
    with reading(f"the model {name}"):
        kind = PreTrainedConfig.get_config_dict(name, **hub)[0].get("model_type")
        if kind and kind not in CONFIG_MAPPING:
            raise InputError(
                f"{name} is of the family {kind!r}, which is not installed. Install its plug-in, or in Python import "
                "the module that registers it."
            )
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        if not isinstance(config, VQAConfig):
            raise InputError(f"{name} is a {config.model_type} model, not one of hf_mcan's.")
        try:
            network, report = AutoModelForVisualQuestionAnswering.from_pretrained(
                name, config=config, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True, **hub
            )
        except SafetensorError as error:
            raise InputError(f"The weights of {name} are truncated or damaged: {error}") from error
        processor = MCANProcessor.from_pretrained(name, trust_remote_code=False, **hub)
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
    if not network.config.has_grounder:  # as with a new head
        processor.grounder = None
    return network, processor


def _load_adapted(folder: Path, **hub: Any) -> tuple[VQAForAnswering, MCANProcessor]:
    """A `peft` adapter, merged into the model that it names."""
    peft = need("peft", "lora")
    with reading(f"the adapter {folder}"):
        network, processor = load_model(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path, **hub)
        if (folder / PROCESSOR).exists():
            network.grow_for(processor := MCANProcessor.from_pretrained(folder, trust_remote_code=False, **hub))
        network = peft.PeftModel.from_pretrained(network, folder).merge_and_unload()
    return network.eval(), processor


def saved_processor(model: Any, **hub: Any) -> MCANProcessor | None:
    """The processor in the folder or the repository that a model was loaded from."""
    name = str(model.name_or_path)
    if not (Path(name).is_dir() or is_hub_id(name)):
        return None
    is_there = cached_file(name, PROCESSOR, _raise_exceptions_for_missing_entries=False, **hub)
    return MCANProcessor.from_pretrained(name, **hub) if is_there else None


def with_its_processor(given: Any) -> tuple[VQAForAnswering, MCANProcessor]:
    """From a pipeline, a model with its processor, or a model that was loaded from where its processor is."""
    pair = (given.model, given.processor) if hasattr(given, "processor") else given
    model, processor = pair if isinstance(pair, tuple) else (given, None)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # an adapter's layers are inside it
    if not hasattr(model, "top_answers"):
        raise InputError(f"A model is a folder, a Hub id, a pipeline or a loaded model, not {type(model).__name__}.")
    processor = processor or model.adapters_processor
    if processor is None and not model.name_or_path:
        raise InputError("This model was not loaded with a processor. Give the pair (model, processor).")
    with reading(f"the processor of {model.name_or_path}"):
        return model, processor or MCANProcessor.from_pretrained(model.name_or_path)
