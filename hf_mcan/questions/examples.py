"""Any source of questions to one `datasets.Dataset` of examples."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..processing.processor import MAX_QUESTION_CHARACTERS
from ..support.errors import InputError, listing, reading
from ..support.files import Paths, StrPath, as_paths
from ..support.runtime import logger
from .answers import consensus
from .columns import Columns, as_answers, as_text
from .image_files import ImageFinder
from .layouts import read_annotations, read_json_lines, read_json_records
from .tables import Numbered, read_csv, read_workbook

if TYPE_CHECKING:
    from datasets import Dataset

TEXT_COLUMNS = (
    "question_id",
    "question",
    "image",
    "image_id",
    "answer",
    "answer_type",
    "question_type",
    "split",
    "group",
)
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")


def load_examples(
    data: Any,
    *,
    images: Paths = None,
    annotations: Paths = None,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
) -> "Dataset":
    """Read one source of questions, or a list of them.

    Args:
        data: A CSV, TSV, Excel, JSON, JSONL or Parquet file; a benchmark's own questions file; a saved data set; a Hub
            data set's id; or a `Dataset`.
        images: Folders that hold the images. Paths are also tried relative to the table.
        annotations: VQA annotation files, matched to the questions by id.
        columns: Role to column name, where a name is unusual: `{"question": "prompt_en"}`.
        split: Which split of a saved or Hub data set, or which value of a table's `split` column.

    Returns:
        The columns `question`, `answers` (a list; empty if unlabelled) and `answer` (the consensus), and those of
        `image`, `image_id`, `question_id`, `answer_type`, `question_type`, `split` and `group` that the source has.
        All are text, except an embedded `image`.
    """
    from datasets import Image, concatenate_datasets

    sources = list(data) if isinstance(data, list | tuple) else [data]
    if not sources:
        raise InputError("No data was given.")
    with _collector_paused():
        labels = read_annotations(as_paths(annotations))
        parts = [_load_one(source, as_paths(images), labels, Columns(columns), split) for source in sources]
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


def _load_one(source: Any, folders: list[Path], annotations: dict, columns: Columns, split: str | None) -> "Dataset":
    import pyarrow as pa
    from datasets import Dataset, concatenate_datasets

    is_path = isinstance(source, str) or hasattr(source, "__fspath__")
    name, path = (source, Path(source)) if is_path else ("The data set", Path())
    embedded = None
    with reading(name):
        if (records := _read_text_file(path, columns) if is_path else None) is None:
            records, embedded = _read_dataset(_open_dataset(source, split) if is_path else source, columns, name, split)
        table = _tabulate(records, columns, annotations, name)
        if embedded is None:
            _find_images(table, ImageFinder(folders, path if path.is_dir() else path.parent))
        else:
            del table["image"]
        table = {role: cells for role, cells in table.items() if role in ("answer", "answers") or any(cells)}
        schema = pa.schema({role: pa.list_(pa.string()) if role == "answers" else pa.string() for role in table})
        examples = Dataset(pa.table(table, schema))  # `from_dict` would visit every answer in Python
    if embedded is not None:
        examples = concatenate_datasets([examples, embedded], axis=1)
    is_one_table = path.is_file() or (path / "state.json").exists() if is_path else not isinstance(source, Mapping)
    return _rows_of_split(examples, split, name) if split and is_one_table else examples


def _rows_of_split(examples: "Dataset", split: str, name: object) -> "Dataset":
    splits = [(one or "").casefold() for one in examples["split"][:]] if "split" in examples.column_names else []
    if split.casefold() not in splits:
        known = f"Its splits are {listing(dict.fromkeys(splits))}." if splits else "It has no split column."
        raise InputError(f"{name} has no split {split!r}. {known}")
    return examples.select([row for row, one in enumerate(splits) if one == split.casefold()])


def _read_text_file(file: Path, columns: Columns) -> Iterator[Numbered] | None:
    suffix = "" if file.is_dir() else file.suffix.lower()
    if suffix in FILE_SUFFIXES and not file.exists():
        raise InputError(f"{file} does not exist.")
    if suffix in (".csv", ".tsv", ".txt"):
        return read_csv(file, columns.is_header)
    if suffix == ".xlsx":
        return read_workbook(file, columns.is_header)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(file)
    if suffix == ".json":
        return read_json_records(file)
    if file.is_file() and suffix != ".parquet":
        raise InputError(f"Cannot tell what {file} is. A table's name ends in one of {', '.join(FILE_SUFFIXES)}.")
    return None


def _open_dataset(source: StrPath, split: str | None) -> Any:
    import datasets

    path = Path(source)
    if path.is_file():
        return datasets.Dataset.from_parquet(str(path))
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return datasets.load_from_disk(str(path))
    if not path.exists() and (path.is_absolute() or str(source).startswith(".") or len(path.parts) > 2):
        raise InputError(f"{source} does not exist.")
    return datasets.load_dataset(str(source), split=split)


def _read_dataset(dataset: Any, columns: Columns, name: object, split: str | None) -> tuple[Iterator[Numbered], Any]:
    """The records, and apart from them any embedded images, which stay on disk."""
    from datasets import ClassLabel, Image

    if isinstance(dataset, Mapping):
        if split is None and len(dataset) == 1:
            split = next(iter(dataset))
        if split not in dataset:
            raise InputError(f"{name} has the splits {listing(dataset)}. Choose one with --split or --eval-split.")
        dataset = dataset[split]
    roles = columns.assign(dataset.column_names, name)
    dataset, embedded, stand_in = dataset.with_format(None), None, {}
    if "image" in roles and isinstance(dataset.features[roles["image"]], Image | dict):
        image = roles.pop("image")
        embedded = dataset.select_columns([image]).cast_column(image, Image())
        embedded = embedded if image == "image" else embedded.rename_column(image, "image")
        stand_in = {image: "embedded"}
    text = dataset.select_columns(list(dict.fromkeys(roles.values())))
    classes = {column: kind for column, kind in text.features.items() if isinstance(kind, ClassLabel)}

    def as_record(record: dict) -> dict:
        for column, kind in classes.items():
            record[column] = None if record[column] in (None, -1) else kind.int2str(record[column])
        return record | stand_in

    return enumerate(map(as_record, text), 1), embedded


def _tabulate(records: Iterable[Numbered], columns: Columns, annotations: dict, name: object) -> dict[str, list]:
    table: dict[str, list] = {role: [] for role in (*TEXT_COLUMNS, "answers")}
    roles_by_names: dict[tuple, dict[str, str]] = {}
    for row, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{name}, row {row}: expected a record with a question, not {str(record)[:80]}.")
        if (names := tuple(record)) not in roles_by_names:
            roles_by_names[names] = columns.assign(list(names), f"{name}, row {row}," if roles_by_names else name)
        try:
            example = _example({role: record[column] for role, column in roles_by_names[names].items()}, annotations)
        except ValueError as error:
            raise InputError(f"{name}, row {row}: {error}.") from error
        for role, cells in table.items():
            cells.append(example.get(role))
    if not table["question"]:
        raise InputError(f"{name} has no questions.")
    return table


def _example(cells: dict[str, Any], annotations: dict) -> dict[str, Any]:
    answer, answers = cells.pop("answer", None), cells.pop("answers", None)
    example: dict[str, Any] = {role: as_text(cell) for role, cell in cells.items()}
    question_id = example.get("question_id")
    if found := annotations.get((question_id, example.get("image_id"))) or annotations.get((question_id, None)):
        answer, answers = found.get("multiple_choice_answer", found.get("answer")), found.get("answers", answers)
        example |= {role: as_text(found[role]) for role in ("answer_type", "question_type") if role in found}
    single = as_answers(answer, may_be_list=False)
    answers = as_answers(answers, may_be_list=True) or single
    if example["question"] is None:
        raise ValueError("the question is empty")
    if not (example.get("image") or example.get("image_id")):
        raise ValueError("the image is empty")
    if len(example["question"]) > MAX_QUESTION_CHARACTERS:
        raise ValueError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
    example["answers"] = answers
    example["answer"] = single[0] if len(single) == 1 else consensus(answers) if answers else None
    return example


def _find_images(table: dict[str, list], finder: ImageFinder) -> None:
    """Turn image cells into paths. An id alone becomes a path only if there are image folders to look in."""
    cells = [
        image or (image_id if finder.folders else None)
        for image, image_id in zip(table["image"], table["image_id"], strict=True)
    ]
    paths = {cell: finder.find(cell) for cell in dict.fromkeys(cells) if cell}
    table["image"] = [paths.get(cell) for cell in cells]


def labelled(examples: "Dataset") -> "Dataset":
    """The examples that have answers."""
    has_answer = examples.select_columns(["answer"]).with_format("arrow")[:]["answer"].is_valid().to_numpy()
    if not has_answer.any():
        raise InputError(
            "The data has no answers. Name their column with --column answer=NAME, or give VQA's with --annotations."
        )
    if has_answer.all():
        return examples
    rows = (~has_answer).nonzero()[0] + 1
    logger.warning(f"Leaving out {len(rows):,} questions that have no answer: numbers {listing(rows)}.")
    return examples.select(has_answer.nonzero()[0])
