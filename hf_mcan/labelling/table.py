"""A table that is changed in place, and that its owner may change at any time."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ..models.answers import label_key
from ..questions.cells import as_answers
from ..questions.choices import KEYS
from ..questions.columns import Columns
from ..questions.examples import load_examples
from ..questions.readers.layouts import LAYOUTS
from ..questions.readers.source import Source
from ..questions.tabulating import tabulate
from ..support.errors import InputError, reading
from ..support.files import Paths, uncompressed, whole_file
from ..support.outputs import LOCK, locked
from .editing import EDITORS


class Table:
    """`rows` are its examples, as of the last `refresh` or `save`."""

    def __init__(
        self, file: Path, images: Paths = None, columns: Mapping[str, str] | None = None, encoding: str | None = None
    ) -> None:
        self.file = file
        self.images = images
        self.columns = Columns(columns)
        self.encoding = encoding
        self.content: bytes | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Read the file again if it has changed, and say whether it had."""
        content = self._bytes()
        if content == self.content:
            return False
        self.content = None
        examples = load_examples(self.file, images=self.images, columns=self.columns.chosen, encoding=self.encoding)
        self.layout = examples.info.builder_name
        kind = getattr(examples.features.get("image"), "dtype", None)
        if self.file != uncompressed(self.file):
            raise InputError(f"{self.file} is changed in place, so unpack it first.")
        if self.layout not in EDITORS or kind != "string" or self._read(self.file) != examples["answer"][:]:
            raise InputError(
                f"{self.file} needs a question, a picture's path and an answer in plain cells of each row. "
                "`hf-mcan predict` writes such a table."
            )
        if self.columns.positions and "0" not in self.header:  # pandas' names are numbers from 0
            raise InputError(f"{self.file} gains columns, so its own need names. Give it a header, and no positions.")
        self.rows: list[dict[str, Any]] = examples.to_list()
        self.content = content
        return True

    def _bytes(self) -> bytes:
        try:
            return self.file.read_bytes()
        except FileNotFoundError as error:
            raise InputError(
                f"{self.file} has been moved, renamed or deleted. Put it back, or run the command on its new name."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {self.file}: {error.strerror}. Is it open in another program?") from error

    def _read(self, file: Path) -> list[str | None]:
        """The answers. Notes where each row is."""
        self.source = Source(file, self.columns, encoding=self.encoding)
        with reading(self.file):
            if self.layout == "parquet":  # `datasets` would keep a copy of every draft
                import pyarrow.parquet

                records = list(enumerate(pyarrow.parquet.read_table(file).to_pylist(), 1))
            else:
                records = list(LAYOUTS[self.layout].read(self.source))
            self.header = list(dict.fromkeys(name for _, record in records for name in record))
            return tabulate(records, self.source, {})["answer"]

    def save(self, changes: dict[int, dict[str, Any]], added: Sequence[dict[str, Any]] = ()) -> None:
        """Write cells, by row and role, and append rows. The file is replaced only if it then reads as intended."""
        changes = {row: cells for row, cells in changes.items() if cells}
        if not changes and not added:
            return
        names = {role: found[0] for role, found in self.columns.match([*self.header, "labelled_by"]).items()}

        def named(cells: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
            if cells.get("answer") and row.get("choices"):
                cells = self._keyed(cells, row["choices"])
            return {names.get(role, self.columns.chosen.get(role) or role): cell for role, cell in cells.items()}

        edits = {self.source.rows[row]: named(cells, self.rows[row]) for row, cells in changes.items()}
        meant = [_meant(changes.get(number, {}), row["answer"]) for number, row in enumerate(self.rows)]
        before = self.content
        self.content = None  # so that `refresh` recovers from a failure
        with whole_file(self.file, like=self.file) as draft:
            with reading(self.file):
                source = Source(self.file, self.columns, encoding=self.encoding)
                EDITORS[self.layout](source, draft, edits, [named(row, row) for row in added])
            answers = self._read(draft)
            if [label_key(one or "") for one in answers] != meant + [_meant(row, None) for row in added]:
                raise InputError(f"{self.file} would not read back as meant, and is left as it is. Are cells merged?")
            if self._bytes() != before:
                raise InputError(f"Another program has just changed {self.file}. Try again.")
            content = draft.read_bytes()
        for row, cells in changes.items():
            self.rows[row] |= cells | {"answer": answers[row]}
        self.content = None if added else content

    def _keyed(self, cells: dict[str, Any], choices: list) -> dict[str, Any]:
        """Name the choice as the table does. Beside a column for a teacher's answers, that is always by its text."""
        kind = self.source.choice_key or "text"
        if kind == "text":
            return cells if "teacher_answers" in self.source.roles else {"teacher_answers": None} | cells
        keys = {KEYS[kind](key, choices): key for key in (*ascii_uppercase, *map(str, range(len(choices) + 1)))}
        return cells | {"answer": keys.get(KEYS["text"](_meant(cells, None), choices))}


def _meant(cells: dict[str, Any], old: str | None) -> str:
    return label_key("".join(as_answers(cells["answer"], False)[0]) if "answer" in cells else old or "")


def held(file: Path) -> AbstractContextManager:
    """Keep a table from our other runs."""
    real = file.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    refusal = f"Another run is labelling or reviewing {file}. Wait for it, or stop it."
    return locked(real.with_name(f".{real.name}{LOCK}"), refusal)
