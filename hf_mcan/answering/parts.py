"""A job of any size as parts of a few questions, each answered in memory and with nothing added to the cache."""

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from ..features.cache import digest_of
from ..features.encoding import READERS
from ..features.joining import NO_ENCODER, NO_PATHS, Questions
from ..features.matching import features_digest
from ..models.abstention import Ranked
from ..models.layers import fast_kernels
from ..processing.pictures import read_picture
from ..questions.examples import cells_of
from ..support.errors import InputError
from .predictor import Predictor

if TYPE_CHECKING:
    from datasets import Dataset

PART_ROWS = 128
DECODED_AT_ONCE = 16  # pictures, which may be large

Cell = str | dict | None  # a path, or an embedded picture


@dataclass
class Part:
    """
    Args:
        rows: The examples' places in the whole job.
        joined: The same examples with their ready-made regions, if the job has those.
    """

    rows: list[int]
    examples: "Dataset"
    joined: Questions | None = None

    @cached_property
    def records(self) -> list[dict]:
        return self.examples.with_format("arrow")[:].to_pylist()

    @cached_property
    def pictures(self) -> list[str]:
        """What each row's picture is known by. It changes when the picture does."""
        if self.joined is not None:
            return [features_digest(self.joined.regions[key]) for key in self.joined.columns["image_id"]]
        return [_stamp(record.get("image")) for record in self.records]

    def digest(self, settings: str) -> str:
        texts = [record | {"image": picture} for record, picture in zip(self.records, self.pictures, strict=True)]
        return digest_of(json.dumps([settings, self.rows, texts]).encode())

    def answers(self, predictor: Predictor, top_k: int) -> list[list[Ranked] | str]:
        """For each row, its best answers, or why its picture cannot be read."""
        if self.joined is not None:
            return list(predictor.answers(self.joined, top_k))
        regions = self._regions(predictor)
        columns = {name: [record.get(name) for record in self.records] for name in ("question", "choices")}
        questions = Questions(columns | {"image_id": self.pictures}, regions)
        readable = [place for place, key in enumerate(self.pictures) if not isinstance(regions[key], str)]
        ranked = dict(zip(readable, predictor.answers(questions.select(readable), top_k), strict=True))
        return [ranked.get(place) or regions[key] for place, key in enumerate(self.pictures)]

    def _regions(self, predictor: Predictor) -> dict:
        """Each picture's regions, or why it cannot be read."""
        processor = predictor.processor
        if processor.encoder is None:
            raise InputError(NO_ENCODER)
        if "image" not in self.examples.column_names:
            raise InputError(NO_PATHS)
        cells = {key: record["image"] for key, record in zip(self.pictures, self.records, strict=True)}
        found: dict = {}
        if not predictor.model.config.has_grounder:
            with suppress(InputError):  # a damaged cache, which only a command that writes to it mends
                found = self._cached(predictor, cells)
        pending = [key for key in cells if key not in found]
        least_side = processor.encoder.least_side
        with ThreadPoolExecutor(READERS) as pool:
            for start in range(0, len(pending), DECODED_AT_ONCE):
                keys = pending[start : start + DECODED_AT_ONCE]
                found |= zip(keys, pool.map(lambda key: _read(cells[key], least_side), keys), strict=True)
                readable = [key for key in keys if isinstance(found[key], Image)]
                with fast_kernels(predictor.model.device):
                    found |= zip(readable, processor.to_regions([found[key] for key in readable]), strict=True)
        return found

    def _cached(self, predictor: Predictor, cells: Mapping[str, Cell]) -> dict:
        """The pictures for whose questions an earlier run has left everything in the cache."""
        processor = predictor.processor
        stored = {}
        for key, cell in cells.items():
            with suppress(OSError):
                stored[key] = processor.cache.regions(processor, cell)
        regions = [stored.get(key) for key in self.pictures]
        is_enough = processor.can_answer_from(regions, [record["question"] for record in self.records], None)
        lacking = {key for key, enough in zip(self.pictures, is_enough, strict=True) if not enough}
        return {key: own for key, own in stored.items() if own is not None and key not in lacking}


def _stamp(cell: Cell) -> str:
    if isinstance(cell, dict) and cell["bytes"]:
        return digest_of(cell["bytes"])
    path = str(cell["path"] if isinstance(cell, dict) else cell)
    with suppress(OSError):
        found = os.stat(path)  # noqa: PTH116
        return f"{path} {found.st_size} {found.st_mtime_ns}"
    return path


def _read(cell: Cell, least_side: int | None) -> Image | str:
    path = cell["path"] if isinstance(cell, dict) else cell
    try:
        # Bytes, since text that names no file would be tried as a URL or as base64.
        content = cell["bytes"] if isinstance(cell, dict) and cell["bytes"] else Path(path or "").read_bytes()
        return read_picture(content, least_side=least_side)
    except OSError as error:
        return f"{str(path)[:300]}: {error.strerror}" if path else "the row has no picture"
    except ValueError as error:
        return f"{path or 'an embedded picture'}: {str(error).partition(': ')[2] or error}"


def parts_by_picture(examples: "Dataset") -> Iterator[Part]:
    """A picture's questions stand together, wherever they are in the table, so that it is encoded once."""
    order = np.arange(len(examples))
    if getattr(examples.features.get("image"), "dtype", None) == "string":
        hashes = np.fromiter(map(hash, cells_of(examples, "image")), np.int64, len(examples))
        _, first_rows, pictures = np.unique(hashes, return_index=True, return_inverse=True)
        order = first_rows[pictures].argsort(kind="stable")
    for start in range(0, len(order), PART_ROWS):
        rows = order[start : start + PART_ROWS].tolist()
        yield Part(rows, examples.select(rows, keep_in_memory=True, new_fingerprint="part"))


def parts_with_regions(examples: "Dataset", joined: Questions) -> Iterator[Part]:
    order = sorted(range(len(joined)), key=joined.columns["image_id"].__getitem__)
    for start in range(0, len(order), PART_ROWS):
        own = joined.select(order[start : start + PART_ROWS])
        rows = own.columns["row"]
        yield Part(rows, examples.select(rows, keep_in_memory=True, new_fingerprint="part"), own)
