"""The ways of storing questions. The first row that owns a source reads it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ...support.errors import InputError, check_choice, listing
from ..columns import Columns
from . import json_records, label_studio
from .chats import is_chat
from .data_sets import open_from_disk, open_from_hub, open_parquet, read_data_set
from .image_folders import metadata_files, read_image_folder
from .in_memory import read_in_memory
from .source import Records, Source
from .tables import read_csv
from .workbooks import read_workbook

JSON_LINES = (".jsonl", ".ndjson")
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", *JSON_LINES, ".parquet")


@dataclass(frozen=True)
class Layout:
    """
    Args:
        owns: Whether a source is in this layout.
        read: Its records, each a dict from column name to cell, with the number of its line or row.
    """

    owns: Callable[[Source], bool]
    read: Callable[[Source], Records]


def _ends_in(*suffixes: str) -> Callable[[Source], bool]:
    return lambda source: source.suffix in suffixes


def _json(kind: type, owns: Callable[[Any, Columns], bool], records: Callable[[Any, Columns], Iterable]) -> Layout:
    def read(source: Source) -> Records:
        content = json_records.read_any_json(source.path, source.encoding) if source.json is None else source.json
        if not isinstance(content, kind):
            raise InputError(
                f"{source.name} is not in that layout, which is one JSON {'list' if kind is list else 'object'}."
            )
        return enumerate(records(content, source.columns), 1)

    return Layout(lambda source: isinstance(source.json, kind) and owns(source.json, source.columns), read)


def _benchmark(kind: type, owns: Callable[[Any], bool], records: Callable[[Any], Iterable]) -> Layout:
    """One whose names are fixed."""
    return _json(kind, lambda content, _: owns(content), lambda content, _: records(content))


def _data_set(owns: Callable[[Source], bool], open: Callable[[Source], Any]) -> Layout:
    return Layout(owns, lambda source: read_data_set(open(source), source))


def _is_saved_data_set(source: Source) -> bool:
    return any((source.path / name).exists() for name in ("state.json", "dataset_dict.json"))


def _may_be_on_the_hub(source: Source) -> bool:
    path = Path(source.repository[0])
    is_local = path.is_absolute() or source.name.startswith(".") or len(path.parts) > 2
    return path.is_dir() or not (is_local or path.exists())


def _plain_records(source: Source) -> Records:
    """What a layout that is built on others starts from."""
    owners = (one for name, one in LAYOUTS.items() if name != "conversations" and one.owns(source))
    return next(owners, LAYOUTS["records"]).read(source)


def _json_lines(source: Source) -> Records:
    return json_records.read_json_lines(source.path, source.encoding)


def _holds_conversations(source: Source) -> bool:
    if source.suffix in JSON_LINES:
        return any(is_chat(record) for _, record in islice(_json_lines(source), 1))
    return any(map(is_chat, source.json[:1] if isinstance(source.json, list) else [source.json]))


LAYOUTS: dict[str, Layout] = {
    "in-memory": Layout(lambda source: not source.is_path, read_in_memory),
    "csv": Layout(
        _ends_in(".csv", ".tsv", ".txt"), lambda source: read_csv(source.path, source.columns, source.encoding)
    ),
    "excel": Layout(_ends_in(".xlsx"), lambda source: read_workbook(source.path, source.columns)),
    "conversations": Layout(_holds_conversations, _plain_records),
    "json-lines": Layout(_ends_in(*JSON_LINES), _json_lines),
    "visual-genome": _benchmark(list, json_records.is_visual_genome, json_records.visual_genome),
    "label-studio": _json(list, label_studio.is_export, label_studio.tasks),
    "records": _benchmark(list, lambda content: True, lambda content: content),
    "columns": _json(dict, json_records.is_columns, lambda content, _: json_records.by_columns(content)),
    "vqa": _benchmark(dict, json_records.is_vqa, json_records.vqa),
    "gqa": _benchmark(dict, json_records.is_gqa, json_records.gqa),
    "data": _benchmark(dict, lambda content: isinstance(content.get("data"), list), json_records.under_data),
    "coco": _json(dict, json_records.is_coco, json_records.coco),
    "wrapped": _json(dict, json_records.is_wrapped, json_records.wrapped),
    "keyed": _json(dict, lambda content, _: json_records.is_keyed(content), json_records.keyed),
    "one-record": _benchmark(dict, json_records.is_one_record, lambda content: [content]),
    "parquet": _data_set(_ends_in(".parquet"), open_parquet),
    "saved-data-set": _data_set(_is_saved_data_set, open_from_disk),
    "imagefolder": Layout(
        lambda source: bool(metadata_files(source)), lambda source: read_image_folder(source, _plain_records)
    ),
    "hub": _data_set(_may_be_on_the_hub, open_from_hub),
}


def register_layout(name: str, layout: Layout) -> None:
    """It is asked before the others, so it may claim some files of a known kind."""
    rows = {name: layout} | LAYOUTS | {name: layout}
    LAYOUTS.clear()
    LAYOUTS.update(rows)


def layout_of(source: Source, named: str | None = None) -> str:
    if source.suffix in FILE_SUFFIXES and not source.path.exists():
        raise InputError(f"{source.name} does not exist.")
    if named is not None:
        check_choice(named, LAYOUTS, "layout")
        return named
    for name, layout in LAYOUTS.items():
        if layout.owns(source):
            return name
    raise InputError(_why_unread(source))


def _why_unread(source: Source) -> str:
    if not source.path.exists():
        return f"{source.name} does not exist."
    if source.suffix != ".json":
        return f"Cannot tell what {source.name} is. Pass --layout, or end its name in {', '.join(FILE_SUFFIXES)}."
    if not isinstance(source.json, dict) or not source.json:
        return f"{source.name} holds no records."
    if "annotations" in source.json:
        return f"{source.name} holds annotations. Give the questions file as DATA, and this one with --annotations."
    return f"{source.name} is not a list of records or a known layout; its keys are {listing(source.json)}."
