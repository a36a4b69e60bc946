"""JSON files of questions: plain records, and the benchmarks' own layouts."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..support.errors import InputError, json_problem, listing, reading
from ..support.files import read_json
from .answers import normalize_answer
from .tables import Numbered


def _slim(record: dict) -> Any:
    """Keep only the text of each annotator's answer, which makes VQA v2's 6.5 million of them fit in memory."""
    if "answer_confidence" in record and "question" not in record and isinstance(record.get("answer"), str):
        return sys.intern(record["answer"])
    record.pop("program", None)  # CLEVR
    record.pop("semantic", None)  # GQA
    return record


_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "object_hook": _slim}


def read_json_lines(file: Path) -> Iterator[Numbered]:
    decoder = json.JSONDecoder(**_AS_TEXT)
    with file.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield number, decoder.decode(line)
                except json.JSONDecodeError as error:
                    raise InputError(
                        f"{file}, row {number}: {json_problem(error)}. Each line holds one record."
                    ) from error


def read_json_records(file: Path) -> Iterator[Numbered]:
    try:
        content = read_json(file, **_AS_TEXT)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return read_json_lines(file)  # `Dataset.to_json` writes lines, whatever the file is called
    return enumerate(_records(content, file), 1)


def _records(content: Any, file: Path) -> Iterator[dict]:
    if isinstance(content, list):
        for record in content:
            if isinstance(record, dict) and "qas" in record:  # Visual Genome, whose answers are phrases: "Two."
                yield from (qa | {"answer": normalize_answer(qa["answer"])} for qa in record["qas"])
            else:
                yield record
    elif not isinstance(content, dict) or not content:
        raise InputError(f"{file} holds no records.")
    elif isinstance(content.get("questions"), list):  # VQA, OK-VQA, CLEVR
        split = {"split": content["data_subtype"]} if "data_subtype" in content else {}
        yield from (record | split for record in content["questions"])
    elif "annotations" in content:
        raise InputError(f"{file} holds annotations. Give the questions file as DATA, and this one with --annotations.")
    elif all(isinstance(record, dict) and "question" in record for record in content.values()):  # GQA
        for question_id, record in content.items():
            types = {"question_type": record["types"].get("structural")} if "types" in record else {}
            yield {"question_id": question_id} | types | record
    elif isinstance(content.get("data"), list):
        yield from content["data"]
    elif any(isinstance(value, str) for value in content.values()):
        yield content
    else:
        raise InputError(
            f"{file} is not a list of records or a known benchmark's layout; its keys are {listing(content)}."
        )


def read_annotations(files: list[Path]) -> dict[tuple[str, str | None], dict]:
    """VQA annotations by question id and image id. Visual Genome's question ids also occur in VQA."""
    annotations: dict[tuple[str, str | None], dict] = {}
    for file in files:
        with reading(file):
            content = read_json(file, **_AS_TEXT)
            if isinstance(content, dict) and "annotations" not in content:
                raise InputError(f"{file} has no 'annotations'; its keys are {listing(content)}.")
            for record in content["annotations"] if isinstance(content, dict) else content:
                key = record["question_id"], record.get("image_id")
                if annotations.setdefault(key, record) != record:
                    raise InputError(f"{file}: question {key[0]} is annotated twice, differently.")
    return annotations
