"""Replacing a model's folder whole."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from ..processing.pretrained import files_of
from ..processing.processor import PART_FOLDERS, MCANProcessor
from ..support.files import StrPath, read_json
from ..support.folders import FolderFormat
from ..support.outputs import check_spared
from .card import model_card
from .history import RECORD, History
from .private import FINGERPRINTS, OLD_NAMES, REPLAY, discard_private, private_folder, recorded_weights

CONFIG, CARD = "config.json", "README.md"
DATA_FILES = (
    *(CONFIG, "model.safetensors", "processor_config.json", "tokenizer.json", "tokenizer_config.json", "spiece.model"),
    *("curves.png", RECORD, OLD_NAMES[FINGERPRINTS], f"{OLD_NAMES[REPLAY]}/questions.json"),
)
CODE_FILES = [
    file.name for one in ("models", "processing") for file in Path(__file__).parents[1].glob(f"{one}/[!_]*.py")
]


def _unlisted_files(folder: Path) -> Iterator[Path]:
    """Of a model of ours that has no list. Its card is not among them, since it may have been edited."""
    with suppress(OSError, ValueError, TypeError):
        if "visual_feat_dim" not in (config := read_json(folder / CONFIG)):
            return
        yield from (folder / name for name in DATA_FILES)
        yield from (file for name in PART_FOLDERS for file in files_of(folder / name))
        for store in (folder / OLD_NAMES[REPLAY] / name for name in ("regions", "readings")):
            yield from (store / "store.json", *store.glob(f"{'[0-9]' * 20}-????????.safetensors"))
        for module in {"processor", *(name.partition(".")[0] for name in config.get("auto_map", {}).values())}:
            if module.isidentifier() and (file := folder / f"{module}.py").exists():
                yield from (file, *(folder / Path(one).name for one in get_relative_import_files(file)))


MODEL = FolderFormat(
    CONFIG,
    (*DATA_FILES, CARD, *CODE_FILES),
    _unlisted_files,
    misread=("adapter_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def model_files(folder: StrPath | None) -> list[Path]:
    return [*MODEL.files(folder), *Path(folder).glob("*.safetensors")] if folder else []


def check_replaceable(folder: StrPath, inputs: Iterable[Path]) -> None:
    check_spared(MODEL.files(folder), inputs)
    MODEL.check_replaceable(folder)


@contextmanager
def saving_model(model: Any, processor: MCANProcessor, history: History | None, folder: StrPath) -> Iterator[Path]:
    """Yield the draft, for any further files."""
    folder = Path(folder)
    replaced = recorded_weights(folder)
    with MODEL.saving(folder) as draft:
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        (draft / CARD).write_text(model_card(model.config, processor, history), encoding="utf-8")
        yield draft
        with suppress(OSError):  # an old card quotes a training question, so it is not kept in the folder
            if (folder / OLD_NAMES[FINGERPRINTS]).exists():
                private_folder(folder).mkdir(mode=0o700, exist_ok=True)
                shutil.move(folder / CARD, private_folder(folder) / f"README-{replaced}.md")
    discard_private(folder, replaced)
