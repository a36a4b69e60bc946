"""Replacing a model's folder whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..processing.processor import ENCODER_FOLDER, GROUNDER_FOLDER, MCANProcessor
from ..support.files import StrPath
from ..support.folders import matching, whole_folder
from ..support.outputs import check_spared
from .card import model_card
from .history import RECORD, History
from .seen import SEEN_FILE

REHEARSAL_FOLDER = "rehearsal"
# What loading or publishing would read if an earlier model left it. Any other file in the folder is the user's.
MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.*"),
    *("model*.safetensors", "pytorch_model*.bin", "*.index.json", "modeling_*.py", "configuration_*.py"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
    *("processor_config.json", "preprocessor_config.json", f"{ENCODER_FOLDER}/*", f"{GROUNDER_FOLDER}/*"),
    *("README.md", "curves.png", RECORD, SEEN_FILE, f"{REHEARSAL_FOLDER}/questions.json", f"{REHEARSAL_FOLDER}/re*/*"),
)


def model_files(folder: StrPath | None) -> list[Path]:
    return matching(Path(folder), MODEL_FILES) if folder else []


def check_replaceable(folder: StrPath, inputs: Iterable[Path]) -> None:
    check_spared(model_files(folder), inputs)


@contextmanager
def saving_model(model: Any, processor: MCANProcessor, history: History | None, folder: StrPath) -> Iterator[Path]:
    """Yield the draft, for any further files."""
    with whole_folder(folder, last="config.json", replaces=MODEL_FILES) as draft:
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        (draft / "README.md").write_text(model_card(model.config, processor, history), encoding="utf-8")
        yield draft
