"""Data that is in memory: a `Dataset`, a DataFrame, a list of dicts or a dict of columns."""

import io
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from PIL.Image import Image
from torch import Tensor

from ...processing.pictures import Picture, read_picture
from ...support.errors import InputError
from .data_sets import read_data_set
from .json_records import by_columns
from .source import Records, Source


def read_in_memory(source: Source) -> Records:
    from datasets import Dataset, IterableDataset
    from pandas import DataFrame

    given = source.given
    splits = given.values() if isinstance(given, Mapping) else [given]
    if all(isinstance(one, Dataset | IterableDataset) for one in splits):
        return read_data_set(given, source)
    if isinstance(given, DataFrame):
        given = given.astype(object).where(given.notna(), None).rename(columns=str).to_dict("records")
    elif isinstance(given, Mapping) and all(isinstance(one, list) for one in given.values()):
        given = by_columns(dict(given))
    elif not isinstance(given, list | tuple):
        raise InputError(f"Data is a path, a Dataset, a DataFrame or a list of dicts, not {type(given).__name__}.")
    files: dict[int, bytes] = {}
    return enumerate((_plain(record, files) for record in given), 1)


def _plain(cell: Any, files: dict[int, bytes]) -> Any:
    """As a file's reader would give it. `files` holds each picture's bytes, which its questions share."""
    if isinstance(cell, Mapping):
        return {name: _plain(one, files) for name, one in cell.items()}
    if isinstance(cell, Image | io.IOBase) or (isinstance(cell, np.ndarray | Tensor) and cell.ndim > 1):
        if id(cell) not in files:
            read_picture(cast(Picture, cell)).save(file := io.BytesIO(), "PNG", compress_level=1)
            files[id(cell)] = file.getvalue()
        return files[id(cell)]
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic | Tensor) else cell
    if isinstance(cell, list | tuple):
        return [_plain(one, files) for one in cell]
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
