"""Any source of questions to one `datasets.Dataset` of examples."""

import gc
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..support.errors import InputError, reading
from ..support.files import Paths, StrPath, as_paths
from .columns import Columns
from .image_files import URL, ImageFinder
from .readers.chats import turns
from .readers.decoding import check_encoding
from .readers.embedding import PictureFile
from .readers.json_records import read_annotations
from .readers.layouts import LAYOUTS, layout_of
from .readers.nested import unnested
from .readers.source import Embedded, Source
from .splits import rows_of_split, split_name, splits_of
from .tabulating import ROLES, tabulate

if TYPE_CHECKING:
    from datasets import Dataset

SOURCE_ROW = "source_row"

# A path or a Hub id, several of them, a `Dataset`, a DataFrame, a list of dicts or a dict of columns.
Data = StrPath | Iterable


def load_examples(
    data: Data,
    *,
    images: Paths = None,
    annotations: Paths = None,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    layout: str | None = None,
    choice_key: str | None = None,
    encoding: str | None = None,
    with_rows: bool = False,
) -> "Dataset":
    """Read one source of questions, or a list of them.

    Args:
        data: A CSV, TSV, Excel, JSON, JSONL or Parquet file; a benchmark's own questions file; a saved data set; an
            `imagefolder`; a Hub data set's id, with any configuration after a colon; a `Dataset`, an
            `IterableDataset`, a DataFrame or a list of dicts.
        images: Folders that hold the images. Paths are also tried relative to the table.
        annotations: VQA annotation files, matched to the questions by id.
        columns: Role to column name, where a name is unusual: `{"question": "prompt_en"}`. In a table with no header,
            role to position, from 1.
        split: Which split of a saved or Hub data set, or which value of a table's `split` column.
        layout: The row of `LAYOUTS` to read with. By default, the first that owns the source.
        choice_key: How an answer names one of its choices: `text`, `letter`, `from-0` or `from-1`. By default, the one
            that fits every row.
        encoding: The code page of text files that are not in UTF-8 or UTF-16, such as `cp1250`.
        with_rows: Add the column `source_row`, which names each example's file and row.

    Returns:
        The columns `question`, `answers` (a list; empty if unlabelled) and `answer` (the consensus), and those of
        `image`, `image_id`, `question_id`, `answer_scores`, `choices`, `answer_type`, `question_type`, `split` and
        `group` that the source has. Its other columns follow. All are text or lists of it, except the scores and an
        embedded `image`. `info.description` says how it was read.
    """
    from datasets import Image, concatenate_datasets

    sources: list = [data]
    if isinstance(data, list | tuple) and not (data and type(data[0]) is dict):
        sources = list(data)
    if not sources:
        raise InputError("No data was given.")
    check_encoding(encoding)
    with _collector_paused():
        labels = read_annotations(as_paths(annotations), encoding)
        each = (Source(one, Columns(columns), split, choice_key=choice_key, encoding=encoding) for one in sources)
        parts = [_load_one(source, layout, as_paths(images), labels, with_rows) for source in each]
        del labels
    if any(isinstance(part.features.get("image"), Image) for part in parts):
        parts = [part.cast_column("image", Image()) if "image" in part.column_names else part for part in parts]
    return parts[0] if len(parts) == 1 else concatenate_datasets(parts)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records hold no cycles, and the garbage collector would search all of them again and again as they pile up."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load_one(source: Source, layout: str | None, folders: list[Path], annotations: dict, with_rows: bool) -> "Dataset":
    import pyarrow as pa
    from datasets import Dataset, DatasetInfo, concatenate_datasets

    split = source.split
    with reading(source.name):
        layout = layout_of(source, layout)
        records = unnested(turns(LAYOUTS[layout].read(source), source.columns, source.name), source.columns)
        embedded = PictureFile()
        table = tabulate(records, source, annotations, embedded.add)
        vars(source).pop("json", None)  # it may be gigabytes
        finder = ImageFinder(folders, source.path if source.path.is_dir() else source.path.parent)
        pictures = _pictures(table, source, finder, embedded)
        table |= {SOURCE_ROW: [f"{Path(source.name).name}, row {row}" for row in source.rows]} if with_rows else {}
        optional = set(ROLES) - {"answer", "answers"}
        table = {name: cells for name, cells in table.items() if name not in optional or any(cells)}
        if "split" in table:  # so that a blank cell differs from another source's want of the column
            table["split"] = [cell or "" for cell in table["split"]]
        lists = dict.fromkeys(("answers", "choices"), pa.list_(pa.string())) | {"answer_scores": pa.list_(pa.float64())}
        schema = pa.schema({name: lists.get(name, pa.string()) for name in table})
        # `from_dict` would visit every answer in Python, and a fingerprint of its own would hash them all.
        examples = Dataset(pa.table(table, schema), DatasetInfo(), fingerprint=uuid.uuid4().hex)
    if pictures is not None:
        examples = concatenate_datasets([examples, pictures], axis=1)
    examples.info.builder_name = layout
    examples.info.description = _how_read(source, layout)
    # A data set's one `train` split often holds a whole table, with its `split` column.
    if split and (source.split or split_name(split) in splits_of(examples)):
        return rows_of_split(examples, split, source.name)
    return examples


def _how_read(source: Source, layout: str) -> str:
    roles = "; ".join(f"{role}: {name[:80]}" for role, name in source.roles.items())
    keys = f" Keys: {source.choice_key}." if source.choice_key and "choices" in source.roles else ""
    return f"{source.name} has the layout {layout}. Columns taken, by role: {roles}.{keys}"


def _pictures(table: dict[str, list], source: Source, finder: ImageFinder, embedded: PictureFile) -> "Dataset | None":
    """Turn image cells into paths or, if any picture is embedded, move them all to a data set of their own."""
    if source.pictures is not None:
        rows = [one.row for one in table.pop("image")]
        return source.pictures if rows == list(range(len(source.pictures))) else source.pictures.select(rows)
    # An id alone becomes a path only if there are image folders to look in.
    pairs = zip(table["image"], table["image_id"], strict=True)
    cells = [
        (image_id if finder.folders else None) if not image or (image_id and URL.match(str(image))) else image
        for image, image_id in pairs
    ]
    # VLMEvalKit writes a repeated picture once, and after that its row's index.
    indexed = zip(table.get("index", cells), cells, strict=True)
    inline = {index: cell for index, cell in indexed if isinstance(cell, Embedded)}
    paths = finder.find_all(cell for cell in cells if isinstance(cell, str) and cell not in inline)
    table["image"] = [cell if isinstance(cell, Embedded) else inline.get(cell) or paths.get(cell) for cell in cells]
    if not inline:
        return None
    rows = [(one if isinstance(one, Embedded) else embedded.add(one)).row for one in table.pop("image")]
    return embedded.close().select(rows)


def cells_of(examples: "Dataset", column: str) -> Iterator:
    """A column's cells, which are never all in memory as Python objects."""
    for batch in examples.select_columns([column]).with_format("arrow").iter(10_000):
        yield from batch[column].to_pylist()
