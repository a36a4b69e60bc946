"""One source of questions, as a layout sees it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .columns import Columns
from .json_records import read_any_json

# Each record with the number of its line or row, for messages.
Records = Iterable[tuple[int, Any]]


@dataclass
class Source:
    """
    Args:
        given: A path, a Hub id or a data set in memory.
        columns: The user's choice of columns.
        split: The split that was asked for. A layout that picks it out sets this to None.
        pictures: Set by a layout whose pictures are embedded: a `Dataset` with an `image` for each record.
    """

    given: Any
    columns: Columns
    split: str | None = None
    pictures: Any = None

    @property
    def is_path(self) -> bool:
        return isinstance(self.given, str | os.PathLike)

    @property
    def name(self) -> str:
        return str(self.given) if self.is_path else "The data set"

    @property
    def path(self) -> Path:
        return Path(self.given) if self.is_path else Path()

    @property
    def suffix(self) -> str:
        return "" if self.path.is_dir() else self.path.suffix.lower()

    @cached_property
    def json(self) -> Any:
        """What a `.json` file holds, parsed once however many layouts look at it. None for any other source."""
        return read_any_json(self.path) if self.suffix == ".json" else None
