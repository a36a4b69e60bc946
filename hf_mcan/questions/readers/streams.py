"""An `IterableDataset`, such as WebDataset shards or a stream from the Hub, as `Dataset`s."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from ...support.errors import InputError
from ..columns import Columns
from .embedding import temporary_writer

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def is_stream(data: object) -> bool:
    from datasets import IterableDataset

    return isinstance(data, IterableDataset)


def whole(stream: "IterableDataset") -> "Dataset":
    """In a temporary file, so that its pictures need not fit in memory."""
    from datasets import Dataset

    writer, path = temporary_writer(stream.features)
    is_empty = True
    for row in undecoded(stream):
        writer.write(row)
        is_empty = False
    if is_empty:
        raise InputError("The stream has no rows.")
    writer.finalize()
    return _with_usual_columns(Dataset.from_file(path))


def in_parts(stream: "IterableDataset", size: int) -> Iterator["Dataset"]:
    from datasets import Dataset

    rows = undecoded(stream)
    while part := list(islice(rows, size)):
        yield _with_usual_columns(Dataset.from_list(part, features=stream.features))


def undecoded(stream: "IterableDataset") -> Iterator[dict]:
    """A broken picture would otherwise end the stream."""
    return iter((stream.decode(False) if stream.features else stream).with_format(None))


def _with_usual_columns(dataset: "Dataset") -> "Dataset":
    """WebDataset names each column after its files' ending, such as `jpg` and `json`."""
    from datasets import Image

    if "__key__" not in dataset.column_names:
        return dataset
    if isinstance(dataset.features.get("json"), dict):
        nested = [name for name in dataset.features["json"] if name not in dataset.column_names]
        cells = dataset["json"][:] if len(nested) else []
        for name in nested:
            dataset = dataset.add_column(name, [cell and cell[name] for cell in cells])
        dataset = dataset.remove_columns("json")
    pictures = [name for name, kind in dataset.features.items() if isinstance(kind, Image)]
    if len(pictures) == 1 and "image" not in Columns(None).match(dataset.column_names):
        dataset = dataset.rename_column(pictures[0], "image")
    return dataset.remove_columns([name for name in ["__url__"] if name in dataset.column_names])
