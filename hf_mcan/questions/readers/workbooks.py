"""Excel workbooks, read as their cells are shown."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...support.errors import InputError, listing, need
from ..columns import Columns
from .tables import HEADER_SEARCH_ROWS, Numbered, Row, find_header, no_header, records

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="(\w+:\w+)"')


def read_workbook(file: Path, columns: Columns) -> Iterator[Numbered]:
    _, header, rows = open_workbook(file, columns)
    return records(file, rows, header, columns, every_cell=False)


def open_workbook(file: Path, columns: Columns) -> tuple[str, list[str], Iterator[Row]]:
    """Where in the archive the sheet of questions is, its header, and its every row."""
    with file.open("rb") as stream:
        workbook = need("openpyxl", "excel").load_workbook(stream, read_only=True, data_only=True)
        sheets = {sheet.title: _rows(sheet) for sheet in workbook.worksheets}
    headers = {
        name: found for name, rows in sheets.items() if (found := find_header(rows[:HEADER_SEARCH_ROWS], columns))
    }
    if not headers:
        raise no_header(file, ", ".join(next((row for rows in sheets.values() for row in rows if any(row)), [])))
    if len(headers) > 1:
        raise InputError(f"{file} has questions on several sheets ({listing(headers)}). Save each as its own file.")
    name, header = headers.popitem()
    return workbook[name]._worksheet_path, header, enumerate(sheets[name], 1)


def _rows(sheet: Any) -> list[list[str]]:
    """A cell that is merged over several rows is repeated in each that holds anything else."""
    sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
    rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
    with sheet._get_source() as source:  # a sheet that is streamed does not list its merges
        merged = _MERGED.findall(source.read())
    for span in merged:
        column, top, _, bottom = need("openpyxl.utils", "excel").range_boundaries(span.decode())
        first, *below = rows[top - 1 : bottom] or [[]]
        for row in filter(any, below if len(first) >= column else []):
            row += [""] * (column - len(row))
            row[column - 1] = first[column - 1]
    return rows


def _shown(cell: object) -> str:
    """Excel keeps 007 as 7 and 50% as 0.5, with a format that restores them."""
    value = getattr(cell, "value", None)
    style = getattr(cell, "number_format", None) or ""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        if style.endswith("%"):
            return f"{value * 100:.{style.partition('.')[2].count('0')}f}%"
        if style and not style.strip("0."):
            return f"{value:0{len(style)}.{len(style.partition('.')[2])}f}"
        return f"{value:.15g}"
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    if isinstance(value, datetime.timedelta):
        return _clock(round(value.total_seconds()), re.sub(r"\[\$.*?\]", "", style.lower()))
    return str(value).removesuffix(" 00:00:00")


def _clock(seconds: int, style: str) -> str:
    hours = seconds // 3600
    minutes = seconds // 60 % 60
    half = ""
    if "am/pm" in style:
        hours, half = (hours - 1) % 12 + 1, " PM" if hours >= 12 else " AM"
    parts = (
        [f"{hours:0{1 + ('hh' in style)}}", f"{minutes:02}"]
        if "h" in style
        else [f"{seconds // 60:0{1 + ('mm' in style)}}"]
    )
    return ":".join(parts + [f"{seconds % 60:02}"] * ("s" in style)) + half
