"""`predict`: answers to many questions, as a plain file or as a benchmark's submission."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from ..features.joining import DataOptions
from ..questions.examples import load_examples
from ..support.devices import AUTO, Device
from ..support.errors import InputError, check_choice, listing
from ..support.escaping import write_csv
from ..support.files import StrPath, write_json
from ..support.outputs import paths_among
from ..support.runtime import is_main_process
from .answerer import Answerer

# For each format, what it calls the id and the answer.
FORMATS = {
    "json": ("question_id", "answer"),
    "csv": ("question_id", "answer"),
    "vqa": ("question_id", "answer"),
    "vizwiz": ("image", "answer"),
    "gqa": ("questionId", "prediction"),
}
SERVERS = ("vqa", "vizwiz", "gqa")


def predict(
    model: Any,
    data: Any,
    output: StrPath | None = None,
    *,
    format: str | None = None,
    scores: bool = False,
    top_k: int | None = None,
    expect: Any = None,
    device: Device = AUTO,
    **data_options: Unpack[DataOptions],
) -> list[dict[str, Any]]:
    """Answer every question, in order. Questions without ids are numbered from 0.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        output: The file to write, if any.
        format: `json` or `csv`, by default as `output` ends; or the server to submit to: `vqa`, `vizwiz` or `gqa`.
        scores: Add each answer's `score`.
        top_k: Add the `top_k` best answers with their scores.
        expect: A questions file whose ids the predictions must match exactly.
    """
    format = format or ("csv" if str(output).lower().endswith(".csv") else "json")
    check_choice(format, FORMATS, "format")
    if format in SERVERS and (scores or top_k or data_options.get("skip_missing")):
        raise InputError(f"The {format} server takes one bare answer to every question: no scores, top k or skipping.")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")

    answerer = Answerer.load(model, device)
    answerer.check_output(output, paths_among(expect))
    questions, examples = answerer.read(data, data_options, partial(_check_ids, format=format, expect=expect), output)
    ids = _ids(examples, format)
    id_name, answer_name = FORMATS[format]
    records = []
    for row, best in zip(questions.columns["row"], answerer.answers(questions, top_k or 1), strict=True):
        record = {id_name: ids[row], answer_name: best[0]["answer"]}
        records.append(record | ({"score": best[0]["score"]} if scores else {}) | ({"top_k": best} if top_k else {}))
    if output is not None and is_main_process():
        if format == "csv":
            write_csv(output, [_flattened(record) for record in records])
        else:
            write_json(output, records, indent=None)
    return records


def _ids(examples: Any, format: str) -> list[Any]:
    column = "question_id" if format != "vizwiz" else "image"
    if column not in examples.column_names:
        if format in SERVERS:
            raise InputError(f"The {format} server needs a {column} for every question, and the data has none.")
        return list(range(len(examples)))
    ids = examples[column][:]
    if missing := [row for row, value in enumerate(ids, 1) if not isinstance(value, str)]:
        raise InputError(f"{len(missing):,} questions have no {column}: numbers {listing(missing)}.")
    if format == "vizwiz":
        return [Path(path).name for path in ids]
    # 007 is text. Only ids that are written as numbers become numbers.
    words = [value for value in ids if not re.fullmatch(r"0|[1-9][0-9]{0,14}", value)]
    if format == "vqa" and words:
        raise InputError(f"The vqa server needs whole numbers as question ids, not {listing(words, 3)}.")
    return ids if words or format == "gqa" else [int(value) for value in ids]


def _check_ids(examples: Any, format: str, expect: Any) -> Any:
    ids = Counter(_ids(examples, format))
    if repeated := [value for value, count in ids.items() if count > 1]:
        raise InputError(f"{len(repeated):,} ids are repeated: {listing(repeated)}.")
    if format == "vqa" and "split" in examples.column_names and set(examples["split"][:]) == {"test-dev2015"}:
        raise InputError("The vqa server wants all of test2015, even for the test-dev phase. Give that questions file.")
    if expect is not None:
        expected = set(_ids(load_examples(expect), format))
        for kind, wrong in (("missing", expected - ids.keys()), ("not expected", ids.keys() - expected)):
            if wrong:
                raise InputError(f"Against {expect}, {len(wrong):,} ids are {kind}: {listing(sorted(wrong))}.")
    return examples


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    ranked = enumerate(record.get("top_k", []), 1)
    ranks = {f"{name}_{rank}": one[name] for rank, one in ranked for name in ("answer", "score")}
    return {name: value for name, value in record.items() if name != "top_k"} | ranks
