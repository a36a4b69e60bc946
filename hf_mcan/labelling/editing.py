"""Copies of a table with some cells changed, in which everything else stays as its owner saved it."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.dom import minidom
from zipfile import ZipFile

from ..questions.cells import as_text
from ..questions.readers.decoding import codec_of, encoded, read_text
from ..questions.readers.source import Source
from ..questions.readers.tables import Row, names_in, open_csv
from ..questions.readers.workbooks import open_workbook
from ..support.errors import InputError, need
from ..support.escaping import spreadsheet_cell
from ..support.table_files import flat

Edits = dict[int, dict[str, Any]]  # cells by column name, under the number that the layout gives their row


def _placed(header: list[str], rows: list[Row], edits: Edits, added: list[dict]) -> tuple[dict[int, dict], int]:
    """Each text by its row's number and its column's place, and the table's width. New names join the header."""
    last = max(line for line, cells in rows if names_in(cells))
    edits = edits | dict(enumerate(added, last + 1))
    new = {name: name for cells in edits.values() for name in cells if name not in header}
    edits |= {line: new for line, cells in rows if new and names_in(cells) == header}
    names = [*header, *new]
    place = names.index
    return {line: {place(name): flat(row[name]) or "" for name in row} for line, row in edits.items()}, len(names)


def _write_like(source: Source, draft: Path, text: str) -> None:
    draft.write_bytes(encoded(text, codec_of(source.path, source.encoding), source.path))


def _edit_csv(source: Source, draft: Path, edits: Edits, added: list[dict]) -> None:
    separator, header, found = open_csv(source.path, source.columns, source.encoding)
    rows = list(found)
    placed, width = _placed(header, rows, edits, added)
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", read_text(source.path, source.encoding))
    starts = [line - 1 for line, _ in rows]
    texts = {start + 1: "".join(lines[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True)}
    top = next(line for line, cells in rows if names_in(cells) == header)
    ending = lines[0][len(lines[0].rstrip("\r\n")) :]
    cell = re.compile(rf'( *"(?:[^"]|"")*"|[^{separator}]*)[{separator}]')

    def quoted(text: str) -> str:
        return '"{}"'.format(text.replace('"', '""')) if re.search(f'["\r\n{separator}]', text) else text

    for line in placed.keys() | {line for line, cells in rows if line > top and names_in(cells)}:
        cells = cell.findall(texts.get(line, "").rstrip("\r\n") + separator)
        cells += [""] * (width - len(cells))
        for place, text in placed.get(line, {}).items():
            cells[place] = quoted(spreadsheet_cell(text))
        texts[line] = separator.join(cells) + ending
    _write_like(source, draft, "".join(texts[line] for line in sorted(texts)))


def _edit_workbook(source: Source, draft: Path, edits: Edits, added: list[dict]) -> None:
    """In the sheet's XML, since openpyxl would drop charts, pictures and the values of formulas."""
    file = source.path
    part, header, found = open_workbook(file, source.columns)
    letters = need("openpyxl.utils", "excel")
    illegal = need("openpyxl.cell.cell", "excel").ILLEGAL_CHARACTERS_RE
    with ZipFile(file) as old, ZipFile(draft, "w") as new:
        sheet: Any = minidom.parseString(old.read(part))
        [data] = sheet.getElementsByTagNameNS("*", "sheetData")

        def append(parent: Any, tag: str) -> Any:
            return parent.appendChild(sheet.createElement(data.tagName.replace("sheetData", tag)))

        def children(parent: Any, tag: str, references: list[str]) -> list[Any]:
            """Those that are missing are made. Excel needs them in order: 9 before 10, and Z before AA."""
            named = {one.attributes["r"].value: one for one in parent.childNodes if one.localName == tag}
            for reference in set(references) - named.keys():
                named[reference] = append(parent, tag)
                named[reference].setAttribute("r", reference)
            parent.childNodes[:] = [named[one] for one in sorted(named, key=lambda one: (len(one), one))]
            return [named[one] for one in references]

        placed, _ = _placed(header, list(found), edits, added)
        for row, (line, texts) in zip(children(data, "row", list(map(str, placed))), placed.items(), strict=True):
            references = [f"{letters.get_column_letter(place + 1)}{line}" for place in texts]
            for cell, text in zip(children(row, "c", references), texts.values(), strict=True):
                if cell.getElementsByTagNameNS("*", "f"):
                    raise InputError(f"{file}: cell {cell.getAttribute('r')} holds a formula. Make it a plain value.")
                cell.childNodes.clear()
                cell.setAttribute("t", "inlineStr")
                append(append(cell, "is"), "t").appendChild(sheet.createTextNode(illegal.sub("\ufffd", text)))
        for size in sheet.getElementsByTagNameNS("*", "dimension"):  # optional, and now too small
            size.parentNode.removeChild(size)
        for entry in old.infolist():
            content = sheet.toxml("utf-8") if entry.filename == part else old.read(entry)
            if entry.filename == "xl/workbook.xml":  # a formula may depend on a changed cell
                content = re.sub(rb"<calcPr(?![^>]*fullCalcOnLoad)", b'<calcPr fullCalcOnLoad="1"', content)
            new.writestr(entry, content)


def _edit_json(source: Source, draft: Path, edits: Edits, added: list[dict]) -> None:
    text = re.sub(r"\r\n?", "\n", read_text(source.path, source.encoding))
    if text.lstrip().startswith("["):
        records = [record | edits.get(number, {}) for number, record in enumerate(json.loads(text), 1)]
        indent = re.match(r"\s*\[\n([ \t]+)", text)
        lines = [json.dumps(records + added, ensure_ascii=False, indent=indent[1] if indent else None)]
    else:
        lines = text.rstrip().split("\n")
        for number, cells in edits.items():
            lines[number - 1] = json.dumps(json.loads(lines[number - 1]) | cells, ensure_ascii=False)
        lines += [json.dumps(record, ensure_ascii=False) for record in added]
    _write_like(source, draft, "\n".join(lines) + "\n")


def _edit_parquet(source: Source, draft: Path, edits: Edits, added: list[dict]) -> None:
    import pyarrow.parquet

    old = pyarrow.parquet.read_table(source.path)
    records = [record | edits.get(number, {}) for number, record in enumerate(old.to_pylist(), 1)] + added
    written = {name: cell for cells in [*edits.values(), *added] for name, cell in cells.items()}
    arrays = {}
    for name in dict.fromkeys([*old.column_names, *written]):
        cells = [record.get(name) for record in records]
        is_text = isinstance(written.get(name), str)
        kind = None if name in written else old.schema.field(name).type
        arrays[name] = pyarrow.array(
            [one if isinstance(one, str) or not is_text else as_text(one) for one in cells], kind
        )
    pyarrow.parquet.write_table(pyarrow.table(arrays, metadata=old.schema.metadata), draft)


EDITORS: dict[str, Callable[[Source, Path, Edits, list[dict]], None]] = {
    "csv": _edit_csv,
    "excel": _edit_workbook,
    "json-lines": _edit_json,
    "records": _edit_json,
    "parquet": _edit_parquet,
}
