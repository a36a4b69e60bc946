"""JSON files of questions: plain records, and the benchmarks' own layouts."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...support.errors import InputError, json_problem, listing, reading
from ..answers import normalize_answer
from ..columns import Columns
from ..splits import USUAL_SPLITS
from .decoding import open_text, read_text
from .tables import Numbered


def _slim(record: dict) -> Any:
    """Keep only the text of each annotator's answer, which makes VQA v2's 6.5 million of them fit in memory."""
    if "answer_confidence" in record and "question" not in record and isinstance(record.get("answer"), str):
        return sys.intern(record["answer"])
    for bulky, benchmarks_mark in (("program", "question_family_index"), ("semantic", "semanticStr")):  # CLEVR, GQA
        if benchmarks_mark in record:
            record.pop(bulky, None)
    return record


def _number(text: str) -> str:
    """As it is spelt, except that 2.0 is 2: a column of whole numbers with a gap is written so."""
    return text.removesuffix(".0")


_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": _number, "object_hook": _slim}


def read_json_lines(file: Path, encoding: str | None) -> Iterator[Numbered]:
    decoder = json.JSONDecoder(**_AS_TEXT)
    with open_text(file, encoding) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield number, decoder.decode(line)
                except json.JSONDecodeError as error:
                    raise InputError(
                        f"{file}, row {number}: {json_problem(error)}. Each line holds one record."
                    ) from error


def read_any_json(file: Path, encoding: str | None) -> Any:
    try:
        return json.loads(read_text(file, encoding), **_AS_TEXT)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        # `Dataset.to_json` writes lines, whatever the name.
        return [record for _, record in read_json_lines(file, encoding)]


def is_visual_genome(content: list) -> bool:
    return bool(content) and isinstance(content[0], dict) and "qas" in content[0]


def visual_genome(content: list) -> Iterator[dict]:
    """Its answers are phrases: "Two."."""
    return (qa | {"answer": normalize_answer(qa["answer"])} for image in content for qa in image["qas"])


def is_vqa(content: dict) -> bool:
    questions = content.get("questions")
    return isinstance(questions, list) and all(isinstance(one, dict) for one in questions[:1])


def vqa(content: dict) -> Iterator[dict]:
    """Also OK-VQA and CLEVR. The papers train on `train2014` and `val2014` together, so only a test set is marked."""
    split = {"split": content["data_subtype"]} if "test" in str(content.get("data_subtype")) else {}
    return (record | split for record in content["questions"] if _is_active(record))


def _is_active(record: dict) -> bool:
    """RSVQA keeps a stub of each record that belongs to another split."""
    return record.get("active") is not False


def _by_id(group: list | dict) -> list[dict]:
    """COCO's lists of records, which others write as objects by id. A picture may be just its file's name."""
    if isinstance(group, list):
        return group
    return [{"id": key} | (one if isinstance(one, dict) else {"file_name": one}) for key, one in group.items()]


def is_coco(content: dict, columns: Columns) -> bool:
    if not all(isinstance(content.get(name), list | dict) for name in ("images", "annotations")):
        return False
    return any(isinstance(one, dict) and "question" in columns.match(one) for one in _by_id(content["annotations"])[:1])


def coco(content: dict, columns: Columns) -> Iterator[dict]:
    """Each annotation is a question, and names its picture by an id in `images`."""
    files = {one["id"]: one[columns.match(one).get("image", ["id"])[0]] for one in _by_id(content["images"])}
    for record in _by_id(content["annotations"]):
        if record.get("image_id") not in files:
            raise ValueError(f"the annotation {record.get('id')} has an image_id that is not among its images.")
        yield {"image": files[record["image_id"]]} | record


def _lists_of_records(content: dict) -> list[str]:
    return [key for key, one in content.items() if isinstance(one, list) and one and isinstance(one[0], dict)]


def is_wrapped(content: dict, columns: Columns) -> bool:
    """One list of records that name their pictures, beside keys such as `version` that only describe the file."""
    lists = _lists_of_records(content)
    if len(lists) != 1 or len(content) == 1 or "annotations" in content:
        return False
    others = {key: one for key, one in content.items() if key not in lists}
    described = [others, *(one for one in others.values() if isinstance(one, dict))]
    if any(columns.match(one).keys() & {"question", "image", "image_id"} for one in described):
        return False
    return bool(columns.match(content[lists[0]][0]).keys() & {"image", "image_id"})


def wrapped(content: dict, columns: Columns) -> list[dict]:
    return content[_lists_of_records(content)[0]]


def is_gqa(content: dict) -> bool:
    return bool(content) and all(
        isinstance(record, dict) and record.keys() >= {"question", "imageId"} for record in content.values()
    )


def gqa(content: dict) -> Iterator[dict]:
    for question_id, record in content.items():
        types = {"question_type": record["types"].get("structural")} if "types" in record else {}
        yield {"question_id": question_id} | types | record


def is_keyed(content: dict) -> bool:
    lists = (one if isinstance(one, list) else [one] for one in content.values())
    return (
        bool(content)
        and "annotations" not in content
        and all(isinstance(one, dict) for group in lists for one in group)
    )


def keyed(content: dict, columns: Columns) -> Iterator[dict]:
    """The key is the question's id, a split or, where a record names no picture, the picture."""
    for key, group in content.items():
        for record in group if isinstance(group, list) else [group]:
            roles = columns.match(record)
            if not roles.keys() & {"image", "image_id"}:
                yield {"image": key} | record
            elif isinstance(group, list) and key.casefold() in USUAL_SPLITS and "split" not in roles:
                yield {"split": key} | record
            else:
                yield record if "question_id" in roles or isinstance(group, list) else {"question_id": key} | record


def is_columns(content: dict, columns: Columns) -> bool:
    return columns.is_header(content) and {type(one) for one in content.values()} in ({list}, {dict})


def by_columns(content: dict) -> Iterator[dict]:
    """Each column is a list or, as pandas writes it, a dict by the rows' labels."""
    first = next(iter(content.values()))
    lengths = {len(cells) for cells in content.values()}
    if len(lengths) > 1:
        raise ValueError(f"its columns have different lengths: {listing(sorted(lengths))}.")
    labels = first if isinstance(first, dict) else range(len(first))
    return ({name: cells[label] for name, cells in content.items()} for label in labels)


def under_data(content: dict) -> Iterator[Any]:
    """Records, or pandas' rows beside their `columns`."""
    names = content.get("columns")
    return (dict(zip(names, row, strict=True)) if names and isinstance(row, list) else row for row in content["data"])


def is_one_record(content: dict) -> bool:
    return "annotations" not in content and any(isinstance(value, str) for value in content.values())


def read_annotations(files: list[Path], encoding: str | None) -> dict[tuple[str, str | None], dict]:
    """VQA annotations by question id and image id. Visual Genome's question ids also occur in VQA."""
    annotations: dict[tuple[str, str | None], dict] = {}
    for file in files:
        with reading(file):
            content = json.loads(read_text(file, encoding), **_AS_TEXT)
            if isinstance(content, dict):
                if not content.keys() & {"annotations", "answers"}:
                    raise InputError(f"{file} has no 'annotations' or 'answers'; its keys are {listing(content)}.")
                content = content.get("annotations", content.get("answers"))
            for record in filter(_is_active, content):
                key = record["question_id"], record.get("image_id")
                if annotations.setdefault(key, record) != record:
                    raise InputError(f"{file}: question {key[0]} is annotated twice, differently.")
    return annotations
