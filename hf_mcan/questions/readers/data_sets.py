"""Sources that the `datasets` library opens."""

import re
from collections.abc import Callable, Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Any

from ...support.errors import InputError, listing
from ..splits import split_name
from .source import Embedded, Records, Source
from .streams import is_stream, whole

if TYPE_CHECKING:
    from datasets import Dataset

# A zip file on this machine or on the Hub, or a file on the Hub. No other address in a data set is fetched.
_PACKED = re.compile(r"zip://[^:]+::(hf://|[A-Za-z]:[\\/](?!/))?[^:]+|hf://[^:]+")


def open_parquet(source: Source) -> "Dataset":
    from datasets import Dataset
    from pyarrow.dataset import ParquetFragmentScanOptions

    # Or it would hold the whole file in memory.
    return Dataset.from_parquet(source.name, fragment_scan_options=ParquetFragmentScanOptions(pre_buffer=False))


def open_from_disk(source: Source) -> "Dataset":
    from datasets import load_from_disk

    return load_from_disk(source.name)


def open_from_hub(source: Source) -> "Dataset":
    """A configuration follows a colon: OWNER/NAME:CONFIGURATION."""
    from datasets import get_dataset_config_names, load_dataset

    name, configuration = source.repository
    split = source.split
    source.split = None
    try:
        return load_dataset(name, configuration, split=split)
    except ValueError as error:
        names = get_dataset_config_names(name)
        if len(names) > 1 and configuration not in names:
            raise InputError(f"{name} has the configurations {listing(names)}. Name one as {name}:NAME.") from error
        source.split = split  # it may be spelt otherwise, or be a value of the `split` column
        return load_dataset(name, configuration)


def read_data_set(dataset: "Dataset", source: Source) -> Records:
    """A column of pictures stays on disk, in `source.pictures`. Those in lists come as bytes. Other media don't."""
    from datasets import Image

    dataset = _one_split(dataset, source)
    dataset = (whole(dataset) if is_stream(dataset) else dataset).with_format(None)
    types = {one.name: str(one.type) for one in dataset.features.arrow_schema if "binary" in str(one.type)}
    image = source.columns.match(dataset.column_names).get("image", [None])[0]
    is_embedded = image in types and not types[image].startswith(("list", "large_list"))
    if is_embedded:
        pictures = dataset.cast_column(image, Image()).select_columns([image])  # the other order can lose the rows
        source.pictures = _unpacked(pictures if image == "image" else pictures.rename_column(image, "image"))
    kept = [
        name for name in types if name == image and not is_embedded or re.search(r"\b(role|from|user): ", types[name])
    ]
    text = dataset.remove_columns([name for name in types if name not in kept])
    _leave_undecoded(text.info.features)  # `text.features` is a copy
    namers = {column: namer for column, kind in text.features.items() if (namer := _class_namer(kind))}

    def as_record(row: int, record: dict) -> tuple[int, dict]:
        record |= {column: namer(record[column]) for column, namer in namers.items()}
        return row + 1, record | {image: Embedded(row)} if is_embedded else record

    return starmap(as_record, enumerate(text))


def _unpacked(pictures: "Dataset") -> "Dataset":
    """With the bytes of each picture that `datasets` has left inside an archive or on the Hub."""
    import fsspec
    from datasets import Image

    paths = (path for chunk in pictures.data.column("image").chunks for path in chunk.field("path").to_pylist())
    if not any(path and _PACKED.fullmatch(path) for path in paths):
        return pictures

    def embedded(cell: dict | None) -> dict:
        if not cell or cell["bytes"] or not _PACKED.fullmatch(cell["path"] or ""):
            return {"image": cell}
        with fsspec.open(cell["path"]) as file:
            return {"image": {"bytes": file.read(), "path": cell["path"].partition("::")[0].rpartition("/")[2]}}

    undecoded = pictures.cast_column("image", Image(decode=False))
    return undecoded.map(embedded, input_columns="image", writer_batch_size=64).cast_column("image", Image())


def _leave_undecoded(kind: Any) -> None:
    if type(kind).__name__ == "Image":
        kind.decode = False
    for inner in kind.values() if isinstance(kind, dict) else filter(None, [getattr(kind, "feature", None)]):
        _leave_undecoded(inner)


def _class_namer(kind: Any) -> Callable[[Any], Any] | None:
    """What names the cells of a `ClassLabel`, or of lists of them."""
    if hasattr(kind, "int2str"):
        return lambda cell: None if cell in (None, -1) else kind.int2str(cell)
    if hasattr(kind, "feature") and (inner := _class_namer(kind.feature)):
        return lambda cell: cell and [inner(one) for one in cell]
    return None


def _one_split(dataset: "Dataset", source: Source) -> "Dataset":
    if not isinstance(dataset, Mapping):
        return dataset
    alike = [name for name in dataset if split_name(name) == split_name(source.split or "")]
    if alike:
        split = source.split if source.split in alike else alike[0]
        source.split = None
        return dataset[split]
    if len(dataset) > 1:
        raise InputError(f"{source.name} has the splits {listing(dataset)}. Choose one with --split or --eval-split.")
    return next(iter(dataset.values()))
