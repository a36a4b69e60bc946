"""A record of the answers that the review page has saved, from which they can be put back."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..support.files import whole_file


class SavedAnswers:
    """It is a file beside the table, since a spreadsheet may save its older copy after the review has stopped."""

    def __init__(self, table: Path) -> None:
        self.table = table
        real = table.resolve()
        self.file = real.with_name(f".{real.name}.reviewed")
        self.latest: dict[str, str] = {}  # by the row's id
        self.replaced: dict[str, list[str]] = {}  # what each row held before
        with suppress(FileNotFoundError, ValueError):  # the table is whole without it
            self.latest, self.replaced = json.loads(self.file.read_text(encoding="ascii"))

    def add(self, row_id: str, answer: str, before: str | None) -> None:
        self.latest[row_id] = answer
        if before is not None and before != answer:
            self.replaced.setdefault(row_id, []).append(before)
        self._write()

    def was_replaced(self, row_id: str, answer: str) -> bool:
        """Whether the page has saved another answer over this one."""
        return answer != self.latest[row_id] and answer in self.replaced.get(row_id, [])

    def forget(self, row_ids: Iterable[str]) -> None:
        for row_id in row_ids:
            del self.latest[row_id]
            self.replaced.pop(row_id, None)
        self._write()

    def _write(self) -> None:
        with whole_file(self.file, like=self.table) as draft:
            draft.write_text(json.dumps([self.latest, self.replaced]), encoding="ascii")
