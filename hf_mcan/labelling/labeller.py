"""`label`: a teacher answers the questions that have no answer."""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from ..features.cache import file_digest
from ..features.encoding import report_problems, unreadable
from ..models.configuration_vqa import VQAConfig
from ..processing.grounder import DEFAULT_GROUNDER
from ..processing.pictures import read_picture
from ..questions.asking import asked_of
from ..questions.examples import load_examples
from ..questions.overview import what_was_read
from ..questions.rewriting import as_records
from ..questions.taught import MODEL
from ..saving.history import public_names
from ..support.devices import AUTO, Device, choose_device
from ..support.errors import InputError, reading
from ..support.files import PARTIAL, Paths, StrPath
from ..support.outputs import check_spared, check_writable, paths_among
from ..support.runtime import logger, progress
from ..support.table_files import check_table_name, write_table
from .local_teachers import BlipTeacher, ChatTeacher, OwnTeacher
from .server_teacher import ServerTeacher
from .table import Table, held
from .teacher import Answers, Asked, Teacher

# Whether a config is of that kind, and its teacher. The first that fits is taken.
TEACHERS: list[tuple[Callable[[Any], bool], Callable[[str, torch.device], Teacher]]] = [
    (lambda config: isinstance(config, VQAConfig), OwnTeacher),
    (lambda config: config.model_type == "blip", BlipTeacher),
    (lambda config: type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, ChatTeacher),
]


def label(
    pictures: Any,
    output: StrPath,
    *,
    questions: Sequence[str] | None = None,
    choices: Sequence[str] | None = None,
    teacher: StrPath | None = None,
    server: str | None = None,
    images: Paths = None,
    columns: Mapping[str, str] | None = None,
    skip_missing: bool = False,
    device: Device = AUTO,
) -> dict[str, int]:
    """Write a table of model-labelled answers. Returns how many `rows` it has, and how many are still `unanswered`.

    Rows that `output` has already are kept, so the same call goes on after a failure, and another adds its own.

    Args:
        pictures: Pictures or folders of them, with `questions`; or a table, whose answered rows are kept.
        questions: Each is asked of every picture. One may end in its own choices: "What colour is it? [red|blue]".
        choices: The choices of the other questions.
        teacher: BLIP-VQA (the default), an image-text-to-text model, a model of ours, or the name of the server's.
        server: The address of a server with the OpenAI chat protocol, to which the pictures are then sent.
    """
    output, device = Path(output), choose_device(device)
    if server and not teacher:
        raise InputError("Name the server's model with --teacher.")
    check_table_name(output)
    check_writable(output)
    check_spared([output], [one for one in paths_among(pictures) if one.is_file()])
    examples = load_examples(asked_of(pictures, questions, choices), images=images, columns=columns)
    logger.info(what_was_read(examples))
    if "image" not in examples.column_names:
        raise InputError("The data has image ids and no paths. Say where they are, with --images.")
    name = str(teacher or DEFAULT_GROUNDER)
    mark = MODEL + (name if server else public_names(name)[0])
    with held(output):
        old = _rows_of(output) if output.exists() else []
        records = _merged(old, as_records(examples, output), output)
        pending: dict[str, list[tuple[dict, Asked]]] = {}
        for record, picture, asked in records:
            if record.get("answer") in (None, ""):
                pending.setdefault(picture, []).append((record, asked))
        problems = unreadable({picture: picture for picture in pending})
        report_problems(list(problems.values()), skip_missing, f"{len(problems):,} images")
        pending = {picture: rows for picture, rows in pending.items() if picture not in problems}
        journal = Journal(output.with_name(f".{output.name}.answers{PARTIAL}"), mark)
        if pending:
            chosen = ServerTeacher(name, server) if server else _local_teacher(name, device)
            _teach(chosen, pending, journal, output, records)
        elif len(records) > len(old):
            write_table(output, [record for record, *_ in records])
    return {"rows": len(records), "unanswered": sum(record.get("answer") in (None, "") for record, *_ in records)}


def _local_teacher(name: str, device: torch.device) -> Teacher:
    with reading(f"the teacher {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not (make := next((make for fits, make in TEACHERS if fits(config)), None)):
        raise InputError(
            f"{name} is a {config.model_type} model. A teacher is BLIP-VQA, an image-text-to-text model or one of ours."
        )
    logger.info(f"Teacher: {name}. Device: {device}.")
    return make(name, device)


def _rows_of(output: Path) -> list[tuple[dict, str, Asked]]:
    """Each with its picture and what is asked."""
    if "labelled_by" not in (table := Table(output)).names:
        raise InputError(f"{output} exists, and `label` did not write it. Choose another name.")
    return [
        (record, os.path.realpath(one["image"]), _asked(one))
        for record, one in zip(table.records, table.examples, strict=True)
    ]


def _merged(old: list[tuple[dict, str, Asked]], new: list[dict], output: Path) -> list[tuple[dict, str, Asked]]:
    """The table's rows and then the new ones."""
    rows, known = list(old), {row[1:] for row in old}
    for record in new:
        row = record, os.path.realpath(output.parent / record["image"]), _asked(record)
        record |= {name: record.get(name) for name in ("answer", "score", "labelled_by", "teacher_answers")}
        rows += [row] * (row[1:] not in known)
    return rows


def _asked(example: dict) -> Asked:
    return Asked(example["question"], tuple(example.get("choices") or ()) or None)


class Journal:
    """Each answer, on disk as soon as it is given. It outlives a kill, and goes once the table is written."""

    def __init__(self, file: Path, mark: str) -> None:
        self.file, self.mark, self.lock = file, mark, threading.Lock()
        self.answers: dict[str, Answers] = {}
        for line in file.read_text(encoding="ascii").splitlines() if file.exists() else []:
            with suppress(ValueError):  # a kill may have cut it short
                self.answers.update([json.loads(line)])

    def key(self, digest: str, asked: Asked) -> str:
        return json.dumps([self.mark, digest, asked])

    def add(self, key: str, answers: Answers) -> None:
        with self.lock, self.file.open("a", encoding="ascii") as stream:
            stream.write(f"\n{json.dumps([key, answers])}")
            self.answers[key] = answers


def _teach(teacher: Teacher, pending: dict, journal: Journal, output: Path, records: list) -> None:
    keys: dict[str, str] = {}
    stop = threading.Event()

    def answer(picture: str) -> None:
        digest = keys[picture] = file_digest(picture)
        asked = list(
            dict.fromkeys(one for _, one in pending[picture] if not journal.answers.get(journal.key(digest, one)))
        )
        if asked and not stop.is_set():
            for one, answers in zip(asked, teacher.answer(read_picture(picture), asked), strict=True):
                journal.add(journal.key(digest, one), answers)

    with ThreadPoolExecutor(teacher.at_once) as pool:
        try:
            for _ in progress(pool.map(answer, pending), "Labelling", "images", total=len(pending)):
                pass
        except InputError as error:
            raise InputError(
                f"{error}\nThe answers so far are in {output}. The same command goes on from them."
            ) from error
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            for picture, rows in pending.items():
                for record, asked in rows:
                    record |= _cells(journal.answers.get(journal.key(keys.get(picture, ""), asked), {}), journal.mark)
            write_table(output, [record for record, *_ in records])
            if len(keys) == len(pending):
                journal.file.unlink(missing_ok=True)


def _cells(answers: Answers, mark: str) -> dict[str, Any]:
    if not answers:
        return {}
    best, score = next(iter(answers.items()))
    listed = json.dumps(
        list(answers) if score is None else [{"answer": one, "score": own} for one, own in answers.items()],
        ensure_ascii=False,
    )
    return {
        "answer": best,
        "score": None if score is None else str(score),
        "labelled_by": mark,
        "teacher_answers": listed,
    }
