"""How a `peft` adapter's folder names its base model.

`peft` would write the base's local path. Here a local base is named by a digest of its weights, and the path stays in
this user's cache. A base on the Hub is named with its commit.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import ModelCard, snapshot_download
from transformers.utils import find_adapter_config_file

from ..checkpoints import NAMES, pretrained
from ..features.cache import cache_folder
from ..processing.pretrained import HUB_OPTIONS
from ..processing.processor import MCANProcessor
from ..support.errors import InputError, reading
from ..support.files import StrPath, read_json, sha256_of, write_json
from .origin import PROCESSOR_FILES, Origin

if TYPE_CHECKING:
    from peft import PeftConfig

ADAPTER = "adapter_config.json"
BASE = "base_model_name_or_path"
LOCAL_BASE = "local model "  # no Hub id has a space, so this name is never looked for there
WEIGHTS = "model*.safetensors"


def is_adapter(folder: Path) -> bool:
    """Whether it holds an adapter without the weights of its base."""
    return (folder / ADAPTER).is_file() and not any(folder.glob(WEIGHTS))


def adapter_folder(source: StrPath, hub: Mapping) -> Path | None:
    """The files of an adapter on disk or on the Hub, or None for a whole model."""
    subfolder = hub.get("subfolder") or ""
    options = {key: hub[key] for key in (*HUB_OPTIONS, "revision") if key in hub}
    folder = Path(source, subfolder)
    if not Path(source).exists():
        with suppress(OSError, ValueError):  # loading it as a whole model will say what is wrong
            if find_adapter_config_file(str(source), subfolder=subfolder, **options):
                patterns = [Path(subfolder, "*").as_posix()]
                unwanted = ["*.bin", "*.pt", "*.pth"]
                snapshot = snapshot_download(str(source), allow_patterns=patterns, ignore_patterns=unwanted, **options)
                folder = Path(snapshot, subfolder)
    return folder if is_adapter(folder) else None


def base_of(folder: Path) -> tuple[str, str | None]:
    """The folder or the Hub id of an adapter's base, and its revision."""
    with reading(folder / ADAPTER):
        settings = read_json(folder / ADAPTER)
        name = settings[BASE]
    if not name:
        raise InputError(f"The adapter {folder} names no base model. Load it with `peft.PeftModel.from_pretrained`.")
    if not name.startswith(LOCAL_BASE):
        return name, settings.get("revision")
    places = [*map(Path, map(pretrained, NAMES)), *sorted(folder.resolve().parent.iterdir())]
    with suppress(OSError):
        places.insert(0, Path(_path_file(name).read_text(encoding="utf-8")))
    for place in places:
        with suppress(OSError):  # another user's folder
            if _local_name(place) == name:
                return str(place), None
    raise InputError(
        f"The model that the adapter {folder} was trained on has moved or has been saved over. "
        "Put its folder beside the adapter's."
    )


def name_base_when_saved(adapters: "dict[str, PeftConfig]", origin: Origin) -> None:
    """`peft` tells a model nothing of a save. Its last step is to save each adapter's config, so that is extended."""
    name = _local_name(Path(origin.name)) if origin.is_local else origin.name
    for adapter_name, config in adapters.items():
        config.base_model_name_or_path = origin.name  # while it saves, `peft` reads the base's config
        config.revision = origin.options.get("revision")
        config.save_pretrained = _ConfigSaver(config, origin, name, adapter_name)  # type: ignore[method-assign]


@dataclass
class _ConfigSaver:
    config: "PeftConfig"
    origin: Origin
    base_name: str
    adapter_name: str

    def __call__(self, save_directory: str, **options: object) -> None:
        type(self.config).save_pretrained(self.config, save_directory, **options)
        if self.config.base_model_name_or_path != self.origin.name:  # the config has gone on to another model
            return
        folder = Path(save_directory)
        if self.origin.is_local:
            self._hide_path(folder)
        if is_adapter(folder):
            self._add_base_settings(folder)

    def _hide_path(self, folder: Path) -> None:
        write_json(folder / ADAPTER, read_json(folder / ADAPTER) | {BASE: self.base_name})
        card_file = (folder if self.adapter_name == "default" else folder.parent) / "README.md"
        if card_file.exists():
            card = ModelCard.load(card_file)
            card.data["base_model"] = None
            card.data["tags"] = [tag for tag in card.data.get("tags") or [] if not tag.startswith("base_model:")]
            card.save(card_file)
        with suppress(OSError):  # without it, the base is still found beside the adapter
            path_file = _path_file(self.base_name)
            path_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path_file.write_text(self.origin.name, encoding="utf-8")

    def _add_base_settings(self, folder: Path) -> None:
        """With a config and a processor here, `transformers` leaves it to the model's class to find the base."""
        config_file = self.origin.find("config.json")
        if config_file:
            config = read_json(config_file)
            if not self.origin.is_local:
                _point_to_code_of(self.origin.name, config)
            write_json(folder / "config.json", config)
        settings = PROCESSOR_FILES[0]
        if not (folder / settings).exists() and self.origin.find(settings):
            MCANProcessor.from_pretrained(self.origin.name, **self.origin.options).save_pretrained(folder)


def _point_to_code_of(repository: str, config: dict) -> None:
    """So that the adapter loads without this package, by the code that its base carries."""
    config["auto_map"] = {name: f"{repository}--{place}" for name, place in config.get("auto_map", {}).items()}
    for task in config.get("custom_pipelines", {}).values():
        task["impl"] = f"{repository}--{task['impl']}"


def _local_name(folder: Path) -> str:
    digests = "".join(sha256_of(file) for file in sorted(folder.glob(WEIGHTS)))
    return LOCAL_BASE + hashlib.sha256(digests.encode()).hexdigest()[:32]


def _path_file(name: str) -> Path:
    """The name comes from a file that anyone may have written, so it is not used as a path."""
    return cache_folder("the base models of adapters") / hashlib.sha256(name.encode()).hexdigest()[:32]
