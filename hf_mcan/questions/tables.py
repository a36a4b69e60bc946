"""Tables as people save them: CSV with any usual separator, and Excel workbooks. Every cell stays text."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ..support.errors import InputError, listing, need

SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 50

# A record, with the number of its line or row for messages.
Numbered = tuple[int, dict]
HeaderTest = Callable[[Sequence[str]], bool]


def read_csv(file: Path, is_header: HeaderTest) -> Iterator[Numbered]:
    text = file.read_text(encoding="utf-8-sig")
    for separator in SEPARATORS:
        start = islice(io.StringIO(text), HEADER_SEARCH_ROWS)
        if any(is_header(cells) for cells in csv.reader(start, delimiter=separator, skipinitialspace=True)):
            return _records(file, _csv_rows(file, text, separator), is_header, every_cell=True)
    raise _no_header(file, text.strip().partition("\n")[0])


def _csv_rows(file: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in rows:
            yield line, cells
            line = rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, row {line}: {error}. A cell that starts with a quote must end with one and double any inside."
        ) from error


def read_workbook(file: Path, is_header: HeaderTest) -> Iterator[Numbered]:
    with file.open("rb") as stream:
        workbook = need("openpyxl", "excel").load_workbook(stream, read_only=True, data_only=True)
        sheets = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
            sheets[sheet.title] = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
    tables = {name: rows for name, rows in sheets.items() if any(map(is_header, rows[:HEADER_SEARCH_ROWS]))}
    if not tables:
        raise _no_header(file, ", ".join(next((row for rows in sheets.values() for row in rows if any(row)), [])))
    if len(tables) > 1:
        raise InputError(f"{file} has questions on several sheets ({listing(tables)}). Save each as its own file.")
    return _records(file, enumerate(tables.popitem()[1], 1), is_header, every_cell=False)


def _shown(cell: object) -> str:
    """A cell's text. Excel keeps 007 as 7 and 50% as 0.5, with a format that restores them."""
    value, style = getattr(cell, "value", None), getattr(cell, "number_format", None) or ""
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
    return str(value).removesuffix(" 00:00:00")


def _records(
    file: Path, rows: Iterator[tuple[int, list[str]]], is_header: HeaderTest, every_cell: bool
) -> Iterator[Numbered]:
    header = [name.strip() for name in next(cells for _, cells in rows if is_header(cells))]
    while not header[-1]:
        header.pop()
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{file} has several columns named {listing(repeated)}.")
    for line, cells in rows:
        if not "".join(cells).strip() or [cell.strip() for cell in cells[: len(header)]] == header:
            continue  # an empty row, or the header again where files were joined
        if "".join(cells[len(header) :]).strip() or (every_cell and len(cells) < len(header)):
            raise InputError(
                f"{file}, row {line}: {len(cells)} cells under a header of {len(header)}. Every row needs a cell for "
                "each column, and text that holds the separator needs quotes."
            )
        yield line, dict(zip(header, cells + [""] * len(header), strict=False))


def _no_header(file: Path, first_row: str) -> InputError:
    return InputError(
        f"{file} has no header with a question column and an image column; it starts with {first_row[:200]!r}. "
        "Name them with --column question=NAME and --column image=NAME."
    )
