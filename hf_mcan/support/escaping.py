"""Keeps users' text as text in spreadsheets and Markdown."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

FORMULA = re.compile(r"'*(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@]")  # a plain signed number is none


def spreadsheet_cell(value: Any) -> Any:
    """An apostrophe stops a spreadsheet from running a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def without_guard(cell: str) -> str:
    """What `spreadsheet_cell` was given."""
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell


def markdown(text: object) -> str:
    one_line = html.escape(" ".join(str(text).split()), quote=False)
    # An underscore between letters is no mark.
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", lambda mark: f"&#{ord(mark[0])};", one_line)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown, line))} |" for line in lines)
