"""The ways of storing questions. The first row that owns a source reads it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..support.errors import InputError, listing
from . import json_records
from .data_sets import open_from_disk, open_from_hub, open_parquet, read_data_set
from .source import Records, Source
from .tables import read_csv, read_workbook

FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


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


def _json(kind: type, owns: Callable[[Any], bool], records: Callable[[Any], Iterable]) -> Layout:
    return Layout(
        lambda source: isinstance(source.json, kind) and owns(source.json),
        lambda source: enumerate(records(source.json), 1),
    )


def _data_set(owns: Callable[[Source], bool], open: Callable[[Source], Any]) -> Layout:
    return Layout(owns, lambda source: read_data_set(open(source), source))


def _is_saved_data_set(source: Source) -> bool:
    return any((source.path / name).exists() for name in ("state.json", "dataset_dict.json"))


def _may_be_on_the_hub(source: Source) -> bool:
    is_local = source.path.is_absolute() or source.name.startswith(".") or len(source.path.parts) > 2
    return source.path.is_dir() or not (is_local or source.path.exists())


LAYOUTS: dict[str, Layout] = {
    "in-memory": _data_set(lambda source: not source.is_path, lambda source: source.given),
    "csv": Layout(_ends_in(".csv", ".tsv", ".txt"), lambda source: read_csv(source.path, source.columns.is_header)),
    "excel": Layout(_ends_in(".xlsx"), lambda source: read_workbook(source.path, source.columns.is_header)),
    "json-lines": Layout(_ends_in(".jsonl", ".ndjson"), lambda source: json_records.read_json_lines(source.path)),
    "visual-genome": _json(list, json_records.is_visual_genome, json_records.visual_genome),
    "records": _json(list, lambda content: True, lambda content: content),
    "vqa": _json(dict, lambda content: isinstance(content.get("questions"), list), json_records.vqa),
    "gqa": _json(dict, json_records.is_gqa, json_records.gqa),
    "data": _json(dict, lambda content: isinstance(content.get("data"), list), lambda content: content["data"]),
    "one-record": _json(dict, json_records.is_one_record, lambda content: [content]),
    "parquet": _data_set(_ends_in(".parquet"), open_parquet),
    "saved-data-set": _data_set(_is_saved_data_set, open_from_disk),
    "hub": _data_set(_may_be_on_the_hub, open_from_hub),
}


def register_layout(name: str, layout: Layout) -> None:
    """It is asked before the others, so it may claim some files of a known kind."""
    rows = {name: layout} | LAYOUTS | {name: layout}
    LAYOUTS.clear()
    LAYOUTS.update(rows)


def layout_of(source: Source) -> str:
    if source.suffix in FILE_SUFFIXES and not source.path.exists():
        raise InputError(f"{source.name} does not exist.")
    for name, layout in LAYOUTS.items():
        if layout.owns(source):
            return name
    raise InputError(_why_unread(source))


def _why_unread(source: Source) -> str:
    if not source.path.exists():
        return f"{source.name} does not exist."
    if source.suffix != ".json":
        return f"Cannot tell what {source.name} is. A table's name ends in one of {', '.join(FILE_SUFFIXES)}."
    if not isinstance(source.json, dict) or not source.json:
        return f"{source.name} holds no records."
    if "annotations" in source.json:
        return f"{source.name} holds annotations. Give the questions file as DATA, and this one with --annotations."
    return f"{source.name} is not a list of records or a known layout; its keys are {listing(source.json)}."
