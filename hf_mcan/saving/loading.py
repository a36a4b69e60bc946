"""Opening a saved model for the commands, which accept nothing less than all of it."""

from pathlib import Path
from typing import Any, TypeAlias

from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForVisualQuestionAnswering, Pipeline, PreTrainedConfig

from ..checkpoints import NAMES, located
from ..models.answer_head import VQAForAnswering
from ..models.configuration_vqa import VQAConfig
from ..processing.pretrained import HUB_OPTIONS
from ..processing.processor import MCANProcessor
from ..support.errors import InputError, listing, need, reading
from ..support.files import StrPath, read_json
from .adapters import adapter_folder, base_of
from .history import RECORD
from .origin import PROCESSOR_FILES, RECORD_FILES

PROCESSOR = "processor_config.json"
JSON_FILES = ("config.json", PROCESSOR, "tokenizer.json", "tokenizer_config.json")
GIVE_THE_PAIR = "Give the pair (model, processor), or to `push_to_hub`, `processor=`."

# A folder or a Hub id, a pipeline, a loaded model, or a model and its processor.
GivenModel: TypeAlias = StrPath | Pipeline | VQAForAnswering | tuple[VQAForAnswering, MCANProcessor]


def load_model(model: StrPath, **hub: object) -> tuple[VQAForAnswering, MCANProcessor]:
    name = located(model)
    path = Path(name)
    adapter = adapter_folder(name, hub)
    if adapter:
        return _load_adapted(adapter, **{key: value for key, value in hub.items() if key in HUB_OPTIONS})
    if path.exists() and not (path / "config.json").is_file():
        unfinished = " Its training has not finished; go on with --resume." if (path / "checkpoints").is_dir() else ""
        raise InputError(f"{name} is not a saved model: it has no config.json.{unfinished}")
    if not path.exists() and (path.is_absolute() or len(path.parts) != 2 or name.startswith(".")):
        ours = " and ".join(NAMES)
        raise InputError(f"There is no model folder {name}. A model on the Hub is OWNER/NAME, and ours are {ours}.")
    for file in (path / one for one in JSON_FILES if (path / one).is_file()):
        with reading(file):  # `transformers` would not say which one is damaged
            read_json(file)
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
        same_commit = hub | network.origin.options
        processor = MCANProcessor.from_pretrained(name, trust_remote_code=False, **same_commit)
    problems = [f"{key} is missing" for key in report["missing_keys"]] + [
        f"{key} is {tuple(saved)}, not {tuple(expected)}" for key, saved, expected in report["mismatched_keys"]
    ]
    problems += [f"{key} is left over" for key in report["unexpected_keys"]]
    if problems:
        raise InputError(f"The weights of {name} do not fit its config: {listing(problems, 3)}.")
    if config.learns_words and len(processor.tokenizer) != config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(processor.tokenizer):,} words, and its weights {config.vocab_size:,}."
        )
    if network.config.vocab_size is not None and not network.config.has_grounder:  # an ensemble with a new head
        processor.question_encoder = None
    return network, processor


def _load_adapted(folder: Path, **hub: object) -> tuple[VQAForAnswering, MCANProcessor]:
    """A `peft` adapter, merged into the model that it names."""
    peft = need("peft", "lora")
    with reading(f"the adapter {folder}"):
        base, revision = base_of(folder)
        network, processor = load_model(base, **hub | {"revision": revision})
        if (folder / PROCESSOR).exists():
            processor = MCANProcessor.from_pretrained(folder, trust_remote_code=False, **hub)
            network.grow_for(processor)
        network = peft.PeftModel.from_pretrained(network, folder).merge_and_unload()
    return network.eval(), processor


def saved_processor(model: VQAForAnswering, **hub: object) -> MCANProcessor | None:
    """The processor that was saved with a loaded model, if one was. `hub` is for what its loading did not say."""
    adapters_own = getattr(model, "adapters_processor", None)
    if adapters_own:
        return adapters_own
    origin = model.origin
    if origin is None:
        return None
    if origin.has_changed(PROCESSOR_FILES):
        raise InputError(
            f"{origin.name} has been saved over or removed since this model was loaded from it, so the model's "
            f"processor is no longer there. {GIVE_THE_PAIR}"
        )
    with reading(f"the processor of {origin.name}"):
        if not origin.find(PROCESSOR):
            return None
        processor = MCANProcessor.from_pretrained(origin.name, trust_remote_code=False, **hub | origin.options)
    if model.config.learns_words and len(processor.tokenizer) != model.config.vocab_size:
        raise InputError(f"The model's words have changed since its processor was saved. {GIVE_THE_PAIR}")
    return processor


def record_folder(model: VQAForAnswering) -> Path | None:
    """The folder of the `training.json` that was saved with a loaded model, unless it has been saved over since."""
    origin = model.origin
    if origin is None or origin.has_changed(RECORD_FILES):
        return None
    record = origin.find(RECORD)
    return record.parent if record else None


def with_its_processor(given: GivenModel) -> tuple[VQAForAnswering, MCANProcessor]:
    """From a pipeline, a model with its processor, or a model that was loaded from where its processor is."""
    pair: Any = given
    if hasattr(pair, "processor"):
        pair = pair.model, pair.processor
    model, processor = pair if isinstance(pair, tuple) else (pair, None)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # an adapter's layers are inside it
    if not hasattr(model, "top_answers"):
        raise InputError(f"A model is a folder, a Hub id, a pipeline or a loaded model, not {type(model).__name__}.")
    processor = processor or saved_processor(model)
    if processor is None:
        raise InputError("This model was not loaded with a processor. Give the pair (model, processor).")
    return model, processor
