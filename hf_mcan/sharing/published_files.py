"""Which of a repository's files an earlier `publish` put there. Each upload lists its own, for the next to remove."""

import re
import tempfile
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi

from ..formats.folders import OLD_CODE_FILES
from ..processing.pretrained import OTHER_FILES, WEIGHTS
from ..processing.processor import PART_FOLDERS
from ..saving.writing import CODE_FILES, CONFIG
from ..support.files import read_json, write_json

LIST = ".published.json"
SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "spiece.model")


def write_list(folder: Path) -> None:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    write_json(folder / LIST, sorted(names))


def published_files(hub: HfApi, repo_id: str, revision: str | None, subfolder: str | None) -> list[str]:
    """Their names within `subfolder`."""
    root = PurePosixPath(subfolder or "")
    paths = map(PurePosixPath, hub.list_repo_files(repo_id, revision=revision))
    present = [str(path.relative_to(root)) for path in paths if path.is_relative_to(root)]

    def content(name: str) -> list | dict:
        if name not in present:
            return []
        with tempfile.TemporaryDirectory() as cache:
            file = hub.hf_hub_download(repo_id, str(root / name), revision=revision, cache_dir=cache)
            try:
                return read_json(Path(file))
            except ValueError:  # someone else's file
                return []

    listed = content(LIST)
    if listed:
        return [name for name in present if name in listed]
    if "visual_feat_dim" in content(CONFIG):  # a model of ours from a release that kept no list
        return [name for name in present if _is_part_of_a_model(name)]
    return []


def _is_part_of_a_model(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    is_weights = file in WEIGHTS[:2] or bool(SHARD.fullmatch(file))
    if folder in PART_FOLDERS:
        return is_weights or file in OTHER_FILES
    return not folder and (
        is_weights or file in ("processor_config.json", *TOKENIZER_FILES, *CODE_FILES, *OLD_CODE_FILES)
    )
