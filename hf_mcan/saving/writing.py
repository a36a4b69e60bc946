"""Replacing a model's folder whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from ..formats.folders import OLD_DATA_FILES, hide_old_card, rehearsal_files
from ..models.answer_head import VQAForAnswering
from ..models.configuration_vqa import WITH_PARTS
from ..processing.pretrained import files_of
from ..processing.processor import PART_FOLDERS, PROCESSOR_WITH_PARTS, MCANProcessor
from ..support.files import StrPath, read_json
from ..support.folders import FolderFormat
from ..support.outputs import check_spared
from .card import model_card
from .history import RECORD, History
from .private import discard_private, private_folder, recorded_weights

CONFIG = "config.json"
CARD = "README.md"
DATA_FILES = (
    *(CONFIG, "model.safetensors", "processor_config.json", "tokenizer.json", "tokenizer_config.json", "spiece.model"),
    *("curves.png", RECORD, *OLD_DATA_FILES),
)
CODE_FILES = [
    file.name for one in ("models", "processing") for file in Path(__file__).parents[1].glob(f"{one}/[!_]*.py")
]
CODE_FILES += [f"{WITH_PARTS}.py", f"{PROCESSOR_WITH_PARTS}.py"]


def _unlisted_files(folder: Path) -> Iterator[Path]:
    """Of a model of ours that has no list. Its card is not among them, since it may have been edited."""
    with suppress(OSError, ValueError, TypeError):
        config = read_json(folder / CONFIG)
        if "visual_feat_dim" not in config:
            return
        yield from (folder / name for name in DATA_FILES)
        yield from (file for name in PART_FOLDERS for file in files_of(folder / name))
        yield from rehearsal_files(folder)
        for module in {
            "processor",
            PROCESSOR_WITH_PARTS,
            *(name.partition(".")[0] for name in config.get("auto_map", {}).values()),
        }:
            file = folder / f"{module}.py"
            if module.isidentifier() and file.exists():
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
def saving_model(
    model: VQAForAnswering, processor: MCANProcessor, history: History | None, folder: StrPath
) -> Iterator[Path]:
    """Yield the draft, for any further files."""
    folder = Path(folder)
    replaced = recorded_weights(folder)
    with MODEL.saving(folder) as draft:
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        (draft / CARD).write_text(model_card(model.config, processor, history), encoding="utf-8")
        yield draft
        hide_old_card(folder / CARD, private_folder(folder) / f"README-{replaced}.md")
    discard_private(folder, replaced)
