"""How every family is initialised, loaded, saved and uploaded."""

import importlib
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from .configuration_vqa import FORMAT_VERSION
from .migration import OLD_PRIOR, migrate
from .origin import Origin

IN_PACKAGE = __package__ == "hf_mcan.models"  # and not a checkpoint's copy, which has only its siblings


class VQAPreTrainedModel(PreTrainedModel):
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keys_to_ignore_on_load_unexpected = [f"^{OLD_PRIOR}"]
    origin: Origin | None = None  # of a model that was loaded

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # `peft` gives no other sign that it has added an adapter, which it may do during the loading or after it.
        if name in ("peft_config", "origin") and IN_PACKAGE and self.origin and hasattr(self, "peft_config"):
            importlib.import_module("hf_mcan.saving.adapters").name_base_when_saved(self.peft_config, self.origin)

    @property
    def dtype(self) -> torch.dtype:
        """The inherited one reads `parameters()`, of which `DataParallel`'s replicas have none."""
        weights = (getattr(module, name, None) for module in self.modules() for name in ("weight", "direction"))
        return next(one.dtype for one in weights if isinstance(one, torch.Tensor) and one.is_floating_point())

    def _init_weights(self, module: nn.Module) -> None:
        # The papers' recipes rely on PyTorch's own initialisation.
        if reset := getattr(module, "reset_parameters", None):
            reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        source, kwargs = _base_if_adapter(pretrained_model_name_or_path, kwargs)
        kwargs.setdefault("use_kernels", False)  # no layer here has one, and they would be looked for on the Hub
        model, report = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        model.origin = None if source is None else Origin.of(str(model.name_or_path), kwargs)
        if model.config.format_version == 1:
            migrate(model, source, kwargs, has_new_head=bool(report["mismatched_keys"]))
        model.config.format_version = FORMAT_VERSION
        model.after_loading({key for key, *_ in report["mismatched_keys"]})
        return (model, report) if output_loading_info else model

    def after_loading(self, resized: set[str]) -> None:
        """`resized` names the weights that were started afresh, because the saved ones had another shape."""
        self.base_model.freeze_as_configured()  # loading makes every weight trainable again

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **kwargs: Any) -> None:
        """Also copy the model's code, for `trust_remote_code=True` where its package is not installed."""
        folder = Path(save_directory)
        classes = {"AutoConfig": type(self.config), "AutoModel": type(self.base_model)}
        classes |= {} if self.base_model is self else {"AutoModelForVisualQuestionAnswering": type(self)}
        sources = {name: _sources_of(one) for name, one in classes.items()}
        self.config.__dict__.pop("auto_map", None)
        if all(sources.values()):
            self.config.auto_map = {name: f"{sources[name][0].stem}.{one.__name__}" for name, one in classes.items()}
            for file in {file for files in sources.values() for file in files} if is_main_process else ():
                folder.mkdir(parents=True, exist_ok=True)
                with suppress(shutil.SameFileError):
                    shutil.copyfile(file, folder / file.name)
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if is_main_process and (folder / "config.json").exists():
            for weights in folder.glob("model*.safetensors"):  # safetensors makes them private, whatever the umask
                shutil.copymode(folder / "config.json", weights)

    def push_to_hub(self, repo_id: str, processor: Any = None, **kwargs: Any) -> Any:
        """Upload the model with a generated card, and with `processor` or the one saved beside it."""
        if IN_PACKAGE:
            return importlib.import_module("hf_mcan.sharing.publishing").upload(self, repo_id, processor, **kwargs)
        if processor is not None:
            processor.push_to_hub(repo_id, **kwargs)
        return super().push_to_hub(repo_id, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoModel") -> None:
        """Nothing to do: the code is always saved."""


def _base_if_adapter(source: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """For an adapter's folder, the arguments that load its base and then the adapter. Others stay as they are."""
    if source is None or not IN_PACKAGE:
        return source, keywords
    adapters = importlib.import_module("hf_mcan.saving.adapters")
    folder = Path(source, keywords.get("subfolder") or "")
    if not adapters.is_adapter(folder):
        return source, keywords
    base, revision = adapters.base_of(folder)
    adapter_keywords = (keywords.get("adapter_kwargs") or {}) | {"_adapter_model_path": str(folder)}
    return base, keywords | {"revision": revision, "subfolder": "", "adapter_kwargs": adapter_keywords}


def _sources_of(one: type) -> list[Path]:
    """A class's file and the siblings that it imports. None, if another process could not import it from a copy."""
    module = sys.modules.get(one.__module__)
    source = Path(getattr(module, "__file__", None) or "__main__")
    if one.__module__ == "__main__" or source.name.startswith("__") or getattr(module, one.__name__, None) is not one:
        return []
    try:
        return [source, *map(Path, get_relative_import_files(source))]
    except OSError:  # it imports from another folder of its package
        return []
