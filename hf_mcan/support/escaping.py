"""Keeps users' text as text in spreadsheets and Markdown."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from .files import StrPath, write_text


def write_csv(file: StrPath, records: Sequence[dict[str, Any]]) -> None:
    table = csv.writer(text := io.StringIO())
    table.writerows(map(_spreadsheet_cell, row) for row in (records[0], *(record.values() for record in records)))
    write_text(file, text.getvalue())


def _spreadsheet_cell(value: Any) -> Any:
    """An apostrophe stops a spreadsheet from running a formula. A plain signed number needs none."""
    is_formula = (
        isinstance(value, str) and re.match(r"\s*[=+\-@]", value) and not re.fullmatch(r"[+-]\d+(\.\d+)?", value)
    )
    return f"'{value}" if is_formula else value


def markdown(text: object) -> str:
    one_line = html.escape(" ".join(str(text).split()), quote=False)
    # An underscore between letters is no mark.
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"&#{ord(mark[0])};", one_line)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown, line))} |" for line in lines)
