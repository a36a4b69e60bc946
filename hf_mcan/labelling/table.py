"""A table that is changed in place, with its own columns and spellings."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..questions.columns import Columns
from ..questions.examples import load_examples
from ..questions.layouts import LAYOUTS
from ..questions.source import Source
from ..support.errors import InputError, reading
from ..support.files import Paths
from ..support.outputs import LOCK, locked
from ..support.table_files import check_table_name, write_table

ONE_RECORD_EACH = ("csv", "excel", "json-lines", "records", "parquet")


class Table:
    """`records` are the file's own rows, and `examples` what each of them means."""

    def __init__(self, file: Path, images: Paths = None, columns: Mapping[str, str] | None = None) -> None:
        check_table_name(file)
        self.file, self.stamp = file, _stamp(file)
        self.examples = load_examples(file, images=images, columns=columns)
        with reading(file):
            layout, source = self.examples.info.builder_name, Source(file, Columns(columns))
            self.records: list[dict[str, Any]] = [record for _, record in LAYOUTS[layout].read(source)]
        is_plain = getattr(self.examples.features.get("image"), "dtype", None) == "string"
        if layout not in ONE_RECORD_EACH or len(self.records) != len(self.examples) or not is_plain:
            raise InputError(
                f"{file} needs one question and a picture's path in each row. `hf-mcan predict` writes such a table."
            )
        if source.columns.positions and "0" not in self.records[0]:  # pandas' names are numbers from 0
            raise InputError(f"{file} gains columns, so its own need names. Give it a header, and no positions.")
        self.names = {role: found[0] for role, found in source.columns.match(self.records[0]).items()}

    def change(self, row: int, **cells: Any) -> None:
        self.records[row] |= {self.names.get(role, role): cell for role, cell in cells.items()}

    def save(self) -> None:
        if _stamp(self.file) != self.stamp:
            raise InputError(f"Another program has changed {self.file}. Start again, so as not to undo that.")
        write_table(self.file, self.records)
        self.stamp = _stamp(self.file)


def _stamp(file: Path) -> tuple[int, int]:
    return (found := file.stat()).st_mtime_ns, found.st_size


def held(file: Path) -> AbstractContextManager:
    """Keep a table for this run alone."""
    file.parent.mkdir(parents=True, exist_ok=True)
    refusal = f"Another run is labelling or reviewing {file}. Wait for it, or stop it."
    return locked(file.with_name(f".{file.name}{LOCK}"), refusal)
