"""Where a model was loaded from, exactly enough to find what was saved with it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers.utils import cached_file

ACCESS_OPTIONS = ("token", "cache_dir", "local_files_only")
PROCESSOR_FILES = ("processor_config.json", "tokenizer.json", "tokenizer_config.json")
RECORD_FILES = ("training.json",)


@dataclass(frozen=True)
class Origin:
    """A folder as it was when the model was loaded, or one commit of a repository. It is kept in memory only.

    Args:
        name: The folder's absolute path, or the repository's id.
        options: The keywords with which `from_pretrained` reads that commit and subfolder. A folder has none.
        digests: Of a folder's `PROCESSOR_FILES` and `RECORD_FILES`, since a folder can be saved over.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    digests: dict[str, str | None] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, name: str, keywords: dict[str, Any]) -> Self | None:
        """For a model that `from_pretrained` has just loaded with these keywords."""
        subfolder = keywords.get("subfolder") or ""
        if Path(name).is_dir():
            folder = Path(name, subfolder).resolve()
            return cls(str(folder), digests={file: _digest(folder / file) for file in PROCESSOR_FILES + RECORD_FILES})
        options = {key: keywords[key] for key in ACCESS_OPTIONS if keywords.get(key) is not None}
        options["subfolder"] = subfolder
        try:
            in_cache = options | {"revision": keywords.get("revision"), "local_files_only": True}
            config = Path(cached_file(name, "config.json", **in_cache))
        except OSError:  # the weights came from a bare file or a state dict
            return None
        snapshot = config.parents[len(Path(subfolder).parts)]
        return cls(name, options | {"revision": snapshot.name})

    @property
    def is_local(self) -> bool:
        return not self.options

    def find(self, file: str) -> Path | None:
        """One of its files, downloaded if need be."""
        if self.is_local:
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        found = cached_file(
            self.name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.options,
        )
        return Path(found) if found else None

    def has_changed(self, files: tuple[str, ...]) -> bool:
        return self.is_local and any(_digest(Path(self.name, file)) != self.digests[file] for file in files)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model holds no token."""
        return vars(self) | {"options": {key: value for key, value in self.options.items() if key != "token"}}

    def __deepcopy__(self, memo: dict) -> Self:
        """A copy in memory keeps it."""
        return self


def _digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None
