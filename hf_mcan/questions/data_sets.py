"""Sources that the `datasets` library opens."""

from collections.abc import Mapping
from typing import Any

from ..support.errors import InputError, listing
from .source import Records, Source


def open_parquet(source: Source) -> Any:
    from datasets import Dataset

    return Dataset.from_parquet(source.name)


def open_from_disk(source: Source) -> Any:
    from datasets import load_from_disk

    return load_from_disk(source.name)


def open_from_hub(source: Source) -> Any:
    from datasets import load_dataset

    split, source.split = source.split, None
    return load_dataset(source.name, split=split)


def read_data_set(dataset: Any, source: Source) -> Records:
    """Embedded pictures stay on disk, in `source.pictures`. Any other column of media is left out."""
    from datasets import ClassLabel, Image

    dataset = _one_split(dataset, source).with_format(None)
    image, stand_in = source.columns.assign(dataset.column_names, source.name).get("image"), {}
    if image and isinstance(dataset.features[image], Image | dict):
        pictures = dataset.select_columns([image]).cast_column(image, Image())
        source.pictures = pictures if image == "image" else pictures.rename_column(image, "image")
        stand_in = {image: "embedded"}
    schema = dataset.features.arrow_schema
    text = dataset.remove_columns([one.name for one in schema if one.name in stand_in or "binary" in str(one.type)])
    classes = {column: kind for column, kind in text.features.items() if isinstance(kind, ClassLabel)}

    def as_record(record: dict) -> dict:
        for column, kind in classes.items():
            record[column] = None if record[column] in (None, -1) else kind.int2str(record[column])
        return record | stand_in

    return enumerate(map(as_record, text), 1)


def _one_split(dataset: Any, source: Source) -> Any:
    if not isinstance(dataset, Mapping):
        return dataset
    split = next(iter(dataset)) if source.split is None and len(dataset) == 1 else source.split
    if split not in dataset:
        raise InputError(f"{source.name} has the splits {listing(dataset)}. Choose one with --split or --eval-split.")
    source.split = None
    return dataset[split]
