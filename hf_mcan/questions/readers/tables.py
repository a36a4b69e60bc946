"""Tables as people save them, with any usual separator and with or without a header. Every cell stays text."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from ...support.errors import InputError, listing
from ...support.escaping import without_guard
from ..columns import Columns, name_key
from .decoding import read_text

SEPARATORS = "\t|;,"  # the less likely one is inside a text, the earlier it comes
UNQUOTED = "\t|"  # many programs write these tables with no quoting at all
HEADER_SEARCH_ROWS = 50
LONGEST_CELL = 2**31 - 1

# A record, or a row's cells, with the number of its line or row for messages.
Numbered = tuple[int, dict]
Row = tuple[int, list[str]]


def read_csv(file: Path, columns: Columns, encoding: str | None) -> Iterator[Numbered]:
    _, header, rows = open_csv(file, columns, encoding)
    return records(file, rows, header, columns, every_cell=True)


def open_csv(file: Path, columns: Columns, encoding: str | None) -> tuple[str, list[str], Iterator[Row]]:
    """The separator, the header, and every row of the file."""
    csv.field_size_limit(LONGEST_CELL)  # a cell may hold a picture
    lines = list(io.StringIO(read_text(file, encoding), newline=None))
    for separator in SEPARATORS:
        start = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            for line in lines[:HEADER_SEARCH_ROWS]
        ]
        header = find_header(start, columns)
        if header:
            return separator, header, _csv_rows(file, lines, separator, len(header))
    raise no_header(file, next((line.strip() for line in lines if line.strip()), ""))


def find_header(start: Sequence[list[str]], columns: Columns) -> list[str] | None:
    """The header among a table's first rows or, where the columns were given by place, their numbers."""
    if not columns.positions:
        return next((names_in(cells) for cells in start if columns.is_header(cells)), None)
    filled = [cells for cells in start if "".join(cells).strip()]
    wide = [cells for cells in filled if len(cells) >= max(columns.positions)]
    if 2 * len(wide) < len(filled) or not wide:
        return None
    first = names_in(wide[0])
    if first and [one for one in first if one] == list(map(str, range(len(first) - (not first[0])))):
        return first  # pandas numbers its unnamed columns from 0, and those are their names
    [(width, _)] = Counter(map(len, wide)).most_common(1)
    return [str(place) for place in range(1, width + 1)]


def names_in(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _csv_rows(file: Path, lines: list[str], separator: str, width: int) -> Iterator[Row]:
    def is_whole(line: str) -> bool:
        return width - 1 in (line.count(separator), line.rstrip(f"{separator}\n").count(separator))

    place = 0
    while place < len(lines):
        line = lines[place]
        taken = 1
        cells = line.removesuffix("\n").split(separator)
        if '"' in line:
            # Strict, because a quote that is never closed would otherwise swallow the rows after it.
            rest = (lines[later] for later in range(place, len(lines)))
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                quoted = next(reader)
                spanned = lines[place : place + reader.line_num]
                if len(spanned) > 1 and all(is_whole(one) for one in spanned if one.strip()):
                    raise csv.Error("a quote runs on over whole rows")
                cells = quoted
                taken = len(spanned)
            except csv.Error as error:
                if not (separator in UNQUOTED and is_whole(line)):
                    raise InputError(
                        f"{file}, row {place + 1}: {error}. A cell that starts with a quote must end with one and "
                        "double any inside."
                    ) from error
        yield place + 1, list(map(without_guard, cells)) if "'" in line or taken > 1 else cells
        place += taken


def records(
    file: Path, rows: Iterable[Row], header: list[str], columns: Columns, every_cell: bool
) -> Iterator[Numbered]:
    repeated = {name for name in header if name and header.count(name) > 1}
    if repeated:
        raise InputError(f"{file} has several columns named {listing(repeated)}.")
    for line, cells in _below_header(iter(rows), columns):
        if not "".join(cells).strip() or (cells[0].strip() == header[0] and names_in(cells) == header):
            continue  # an empty row, or the header again where files were joined
        if "".join(cells[len(header) :]).strip() or (every_cell and len(cells) < len(header)):
            raise InputError(
                f"{file}, row {line}: {len(cells)} cells under a header of {len(header)}. Every row needs a cell for "
                "each column, and text that holds the separator needs quotes."
            )
        yield line, dict(zip(header, cells + [""] * len(header), strict=False))


def _below_header(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Where columns are given by place, a title is still left out, and so is a header with a usual name."""
    for row in islice(rows, HEADER_SEARCH_ROWS):
        if not columns.positions:
            if columns.is_header(row[1]):
                break
        elif sum(bool(cell.strip()) for cell in row[1]) > 1:
            return rows if "question" in map(name_key, row[1]) else chain([row], rows)
    return rows


def no_header(file: Path, first_row: str) -> InputError:
    return InputError(
        f"{file} has no header with a question column and an image column; it starts with {first_row[:200]!r}. "
        "Name them with --column question=NAME and --column image=NAME. With no header, give their positions from 1: "
        "--column image=1 --column question=2 --column answer=3."
    )
