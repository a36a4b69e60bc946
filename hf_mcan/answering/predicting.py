"""`predict`: answers to many questions, as a table or as a benchmark's submission."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ..features.joining import DataOptions
from ..models.answers import above
from ..questions.asking import asked_of
from ..questions.examples import Data, load_examples
from ..questions.rewriting import as_records
from ..questions.teacher_labels import taught_cells
from ..saving.history import public_names
from ..saving.loading import GivenModel
from ..support.devices import AUTO, Device
from ..support.errors import InputError, check_choice, listing
from ..support.files import StrPath
from ..support.outputs import paths_among
from ..support.runtime import is_main_process
from ..support.table_files import WRITERS, check_table_name, format_of, write_table
from .predictor import Predictor

if TYPE_CHECKING:
    from datasets import Dataset

# For each server, what it calls the id and the answer.
SERVERS = {"vqa": ("question_id", "answer"), "vizwiz": ("image", "answer"), "gqa": ("questionId", "prediction")}
UNWRITTEN = ("xls", "ods")  # any other unknown ending gets JSON


def predict(
    model: GivenModel,
    data: Data,
    output: StrPath | None = None,
    *,
    format: str | None = None,
    scores: bool = False,
    top_k: int | None = None,
    expect: Data | None = None,
    device: Device = AUTO,
    questions: Sequence[str] | None = None,
    choices: Sequence[str] | None = None,
    threshold: float | None = None,
    **data_options: Unpack[DataOptions],
) -> list[dict[str, Any]]:
    """Answer every question, in order. Returns each one's id and answer; questions without ids are numbered from 0.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        output: The file to write, if any. JSON holds what is returned. A table also holds the input's columns, and
            marks each answer as the model's. It replaces only an earlier output that nobody has changed.
        format: By default as `output` ends: `json`, `csv`, `tsv`, `xlsx`, `jsonl` or `parquet`. Or the server to submit
            to: `vqa`, `vizwiz` or `gqa`.
        scores: Add each answer's `score`.
        top_k: Add the `top_k` best answers with their scores.
        expect: A questions file whose ids the predictions must match exactly.
        questions, choices: Ask these of every picture in `data`, which is then a folder; see `label`.
        threshold: An answer that scores less is None: the model does not know. Choices are judged by their
            scores against all the model's answers.
    """
    if format is None and output is not None and format_of(output) in (*WRITERS, *UNWRITTEN):
        check_table_name(output)
        format = format_of(output)
    format = format or "json"
    check_choice(format, [*WRITERS, *SERVERS], "format")
    if format in SERVERS and (scores or top_k or threshold or data_options.get("skip_missing")):
        raise InputError(f"The {format} server takes one bare answer to every question: no scores, top k or skipping.")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")

    predictor = Predictor.load(model, device)
    predictor.check_output(output, paths_among(expect))
    checked = partial(_check_ids, format=format, expect=expect, encoding=data_options.get("encoding"))
    asked, examples = predictor.read(asked_of(data, questions, choices), data_options, checked, output)
    ids = _ids(examples, format)
    rows = asked.columns["row"]
    id_name, answer_name = SERVERS.get(format, SERVERS["vqa"])
    records = []
    for row, ranked in zip(rows, predictor.answers(asked, top_k or 1), strict=True):
        best = ranked[0]
        record = {id_name: ids[row], answer_name: best.answer if above([best], threshold) else None}
        record |= {"score": best.score} if scores else {}
        record |= {"top_k": [one.as_dict() for one in ranked]} if top_k else {}
        records.append(record)
    if output is not None and is_main_process():
        if format == "json" or format in SERVERS:
            write_table(output, records, "json")
        else:
            given = as_records(examples, Path(output))
            name = public_names(predictor.folder or "unsaved")[0]
            table = [_table_row(record, given[row], name) for record, row in zip(records, rows, strict=True)]
            write_table(output, table, format)
    return records


def _ids(examples: "Dataset", format: str) -> Sequence[int | str]:
    column = "question_id" if format != "vizwiz" else "image"
    if column not in examples.column_names:
        if format in SERVERS:
            raise InputError(f"The {format} server needs a {column} for every question, and the data has none.")
        return list(range(len(examples)))
    ids = examples[column][:]
    missing = [row for row, value in enumerate(ids, 1) if not isinstance(value, str)]
    if missing:
        raise InputError(f"{len(missing):,} questions have no {column}: numbers {listing(missing)}.")
    if format == "vizwiz":
        return [Path(path).name for path in ids]
    words = [value for value in ids if not re.fullmatch(r"0|[1-9][0-9]{0,14}", value)]
    if format == "vqa" and words:
        raise InputError(f"The vqa server needs whole numbers as question ids, not {listing(words, 3)}.")
    # Ids are text, as in `load_examples`, except for VQA's own evaluator.
    for_vqa = format == "vqa" or (format == "json" and examples.info.builder_name == "vqa")
    return [int(value) for value in ids] if for_vqa and not words else ids


def _check_ids(examples: "Dataset", format: str, expect: Data | None, encoding: str | None) -> "Dataset":
    ids = Counter(map(str, _ids(examples, format)))
    repeated = [value for value, count in ids.items() if count > 1]
    if repeated:
        raise InputError(f"{len(repeated):,} ids are repeated: {listing(repeated)}.")
    if format == "vqa" and "split" in examples.column_names and set(examples["split"][:]) == {"test-dev2015"}:
        raise InputError("The vqa server wants all of test2015, even for the test-dev phase. Give that questions file.")
    if expect is not None:
        expected = set(map(str, _ids(load_examples(expect, encoding=encoding), format)))
        for kind, wrong in (("missing", expected - ids.keys()), ("not expected", ids.keys() - expected)):
            if wrong:
                raise InputError(f"Against {expect}, {len(wrong):,} ids are {kind}: {listing(sorted(wrong))}.")
    return examples


def _table_row(record: dict[str, Any], given: dict[str, Any], model: str) -> dict[str, Any]:
    """The input's own answers and marks take another name, so that training on the table reads the new ones."""
    best = record.get("top_k", [record]) if record["answer"] else []
    ranked = enumerate(record.get("top_k", []), 1)
    ranks = {f"{name}_{rank}": one[name] for rank, one in ranked for name in ("answer", "score")}
    row = {name: value for name, value in record.items() if name != "top_k"} | ranks
    row |= taught_cells(dict.fromkeys(one["answer"] for one in best), model)
    replaced = {*row, "answers", "answer_scores", "review", "score"}
    return row | {
        f"given_{name}" if re.sub("^(given_)*", "", name) in replaced else name: cell
        for name, cell in given.items()
        if name != "question_id"
    }
