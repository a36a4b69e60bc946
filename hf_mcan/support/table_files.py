"""Writes records in the format that a file's name says."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from .errors import InputError, need
from .escaping import spreadsheet_cell
from .files import StrPath
from .outputs import own_file

Records = Iterable[dict[str, Any]]  # which may be read twice, and need not fit in memory
PARQUET_ROWS = 10_000
EXCEL_ROWS = 2**20 - 1
EXCEL_CHARACTERS = 2**15 - 1


def flat(cell: Any) -> Any:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell


def _rows(records: Records) -> Iterator[list]:
    names = list(dict.fromkeys(name for record in records for name in record))
    yield names
    for record in records:
        yield [flat(record.get(name)) for name in names]


def _write_text(file: Path, records: Records, separator: str) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows(map(spreadsheet_cell, row) for row in _rows(records))


def _write_lines(file: Path, records: Records) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(record) + "\n" for record in records)


def _write_json(file: Path, records: Records) -> None:
    with file.open("w", encoding="utf-8") as stream:
        stream.write("[")
        for number, record in enumerate(records):
            stream.write((", " if number else "") + json.dumps(record, ensure_ascii=False))
        stream.write("]\n")


def _write_parquet(file: Path, records: Records) -> None:
    import pyarrow.parquet

    def batches() -> Iterator[list]:
        remaining = iter(records)
        while batch := list(islice(remaining, PARQUET_ROWS)):
            yield batch

    schemas = [pyarrow.schema(pyarrow.array(batch).type) for batch in batches()]
    schema = pyarrow.unify_schemas(schemas or [pyarrow.schema([])], promote_options="permissive")
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in batches():
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))


def _write_workbook(file: Path, records: Records) -> None:
    cells = need("openpyxl.cell.cell", "excel")
    rows = list(islice(_rows(records), EXCEL_ROWS + 2))
    texts = (cell for row in rows for cell in row if isinstance(cell, str))
    if len(rows) - 1 > EXCEL_ROWS or any(len(text) > EXCEL_CHARACTERS for text in texts):
        raise InputError(f"Excel holds {EXCEL_ROWS:,} rows and {EXCEL_CHARACTERS:,} characters a cell. Write a .csv.")
    workbook = need("openpyxl", "excel").Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def as_text(value: str) -> Any:
        cell = cells.WriteOnlyCell(sheet, cells.ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        cell.data_type = "s"  # never a formula
        return cell

    for row in rows:
        sheet.append([as_text(value) if isinstance(value, str) else value for value in row])
    workbook.save(file)


WRITERS: dict[str, Callable[[Path, Records], None]] = {
    "csv": partial(_write_text, separator=","),
    "tsv": partial(_write_text, separator="\t"),
    "xlsx": _write_workbook,
    "parquet": _write_parquet,
    "jsonl": _write_lines,
    "ndjson": _write_lines,
    "json": _write_json,
}


def format_of(file: StrPath) -> str:
    return Path(file).suffix.lower().removeprefix(".")


def check_table_name(file: StrPath | None) -> None:
    if file is not None and format_of(file) not in WRITERS:
        raise InputError(f"Cannot tell how to write {file}. End its name in one of .{', .'.join(WRITERS)}.")
    if file is not None and format_of(file) == "xlsx":
        need("openpyxl", "excel")


def write_table(file: StrPath, records: Records, format: str | None = None) -> None:
    with own_file(file) as draft:
        WRITERS[format or format_of(file)](draft, records)
