"""One source of questions, as a layout sees it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...support.files import uncompressed
from ..columns import Columns
from .json_records import read_any_json

# Each record with the number of its line or row, for messages.
Records = Iterable[tuple[int, Any]]


class Embedded(NamedTuple):
    """Stands in a record for a picture that stays on disk, in that row of `Source.pictures`."""

    row: int


@dataclass
class Source:
    """
    Args:
        given: A path, a Hub id or a data set in memory.
        columns: The user's choice of columns.
        split: The split that was asked for. A layout that picks it out sets this to None.
        pictures: Set by a layout whose pictures are embedded: a `Dataset` with the column `image`.
        choice_key: How the keys of multiple choice are read: as the user said, or as was found.
        encoding: Of a text file that is not in UTF-8 or UTF-16.
        roles, rows: Once it has been read, the column of each role and the number of each example's row.
    """

    given: Any
    columns: Columns
    split: str | None = None
    pictures: Any = None
    choice_key: str | None = None
    encoding: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)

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
    def repository(self) -> tuple[str, str | None]:
        """As a Hub data set: its name, and any configuration."""
        name, colon, configuration = self.name.rpartition(":")
        is_split = colon and len(name) > 1 and "/" not in configuration and not self.path.exists()
        return (name, configuration) if is_split else (self.name, None)

    @property
    def suffix(self) -> str:
        """Under any compression's own."""
        return "" if self.path.is_dir() else uncompressed(self.path).suffix.lower()

    @cached_property
    def json(self) -> Any:
        """What a `.json` file holds, parsed once however many layouts look at it. None for any other source."""
        return read_any_json(self.path, self.encoding) if self.suffix == ".json" else None
