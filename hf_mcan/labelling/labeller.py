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
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig

from ..features.cache import file_digest
from ..features.encoding import report_problems, unreadable
from ..models.configuration_vqa import VQAConfig
from ..processing.pictures import read_picture
from ..processing.question_encoder import BLIP_VQA
from ..questions.asking import asked_of
from ..questions.cells import SPREADSHEET_ERRORS
from ..questions.examples import load_examples
from ..questions.overview import what_was_read
from ..questions.readers.decoding import encoded
from ..questions.rewriting import as_records
from ..questions.teacher_labels import MODEL, taught_cells
from ..saving.history import public_names
from ..support.devices import AUTO, Device, choose_device
from ..support.errors import InputError, reading
from ..support.files import PARTIAL, Paths, StrPath, whole_file
from ..support.outputs import check_spared, check_writable, paths_among
from ..support.runtime import logger, progress
from ..support.table_files import WRITERS, check_table_name, format_of
from .local_teachers import BlipTeacher, ChatTeacher, OwnTeacher
from .server_teacher import ServerTeacher
from .table import Table, held
from .teacher import Answers, Asked, Teacher

# Whether a config is of that kind, and its teacher. The first that fits is taken.
TEACHERS: list[tuple[Callable[[PreTrainedConfig], bool], Callable[[str, torch.device], Teacher]]] = [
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
    encoding: str | None = None,
    skip_missing: bool = False,
    device: Device = AUTO,
) -> dict[str, int]:
    """Write a table of model-labelled answers. Returns how many `rows` it has, and how many are still `unanswered`.

    Rows that `output` has already are kept, so the same call goes on after a failure, and another adds its own.
    It may be edited meanwhile. A run that has questions to ask and gets no answer fails.

    Args:
        pictures: Pictures or folders of them, with `questions`; or a table, whose answered rows are kept.
        questions: Each is asked of every picture. One may end in its own choices: "What colour is it? [red|blue]".
        choices: The choices of the other questions.
        teacher: BLIP-VQA (the default), an image-text-to-text model, a model of ours, or the name of the server's.
        server: The address of a server with the OpenAI chat protocol, to which the pictures are then sent.
        encoding: The code page of the table and of `output`, if they are not in UTF-8.
    """
    output = Path(output)
    device = choose_device(device)
    if server and not teacher:
        raise InputError("Name the server's model with --teacher.")
    check_table_name(output)
    check_writable(output)
    check_spared([output], [one for one in paths_among(pictures) if one.is_file()])
    examples = load_examples(asked_of(pictures, questions, choices), images=images, columns=columns, encoding=encoding)
    logger.info(what_was_read(examples))
    if "image" not in examples.column_names:
        raise InputError("The data has image ids and no paths. Say where they are, with --images.")
    name = str(teacher or BLIP_VQA)
    journal = Journal(output.with_name(f".{output.name}.answers{PARTIAL}"), name if server else public_names(name)[0])
    with held(output):
        table = _opened(output, encoding)
        old = table.rows if table else []
        known = {_key(row, output) for row in old}
        new = [_with_marks(row) for row in as_records(examples, output) if _key(row, output) not in known]
        pending: dict[str, list[Asked]] = {}
        for picture, asked in dict.fromkeys(_key(row, output) for row in old + new if not row["answer"]):
            pending.setdefault(picture, []).append(asked)
        problems = unreadable({picture: picture for picture in pending})
        report_problems(list(problems.values()), skip_missing, f"{len(problems):,} images")
        readable = {picture: asked for picture, asked in pending.items() if picture not in problems}
        chosen = (ServerTeacher(name, server) if server else _local_teacher(name, device)) if readable else Teacher()
        try:
            _teach(chosen, readable, journal)
        except InputError as error:
            raise InputError(
                f"{error}\nThe answers so far are in {output}. The same command goes on from them."
            ) from error
        finally:
            rows = _save(table or _opened(output, encoding), output, new, journal, encoding)
        journal.file.unlink(missing_ok=True)
    if pending and not any(journal.cells(picture, one) for picture in readable for one in readable[picture]):
        raise InputError(
            f"{name} answered none of the {sum(map(len, pending.values())):,} questions without an answer."
        )
    return {"rows": len(rows), "unanswered": sum(not row["answer"] for row in rows)}


def _local_teacher(name: str, device: torch.device) -> Teacher:
    with reading(f"the teacher {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    make = next((make for fits, make in TEACHERS if fits(config)), None)
    if not make:
        raise InputError(
            f"{name} is a {config.model_type} model. A teacher is BLIP-VQA, an image-text-to-text model or one of ours."
        )
    logger.info(f"Teacher: {name}. Device: {device}.")
    return make(name, device)


def _opened(output: Path, encoding: str | None) -> Table | None:
    table = Table(output, encoding=encoding) if output.exists() else None
    if table and "labelled_by" not in table.source.roles:
        raise InputError(f"{output} exists, and `label` did not write it. Choose another name.")
    return table


def _with_marks(row: dict) -> dict:
    return row | {name: row.get(name) for name in ("answer", "score", "labelled_by", "teacher_answers")}


def _key(row: dict, output: Path) -> tuple[str, Asked]:
    asked = Asked(row["question"], tuple(row.get("choices") or ()) or None)
    return os.path.realpath(output.parent / row["image"]), asked


class Journal:
    """Each answer, on disk as soon as it is given. It outlives a kill, and goes once the table is written."""

    def __init__(self, file: Path, teacher: str) -> None:
        self.file = file
        self.teacher = teacher
        self.lock = threading.Lock()
        self.answers: dict[str, Answers] = {}
        self.digests: dict[str, str] = {}  # of the pictures that this run has reached
        for line in file.read_text(encoding="ascii").splitlines() if file.exists() else []:
            with suppress(ValueError):  # a kill may have cut it short
                self.answers.update([json.loads(line)])

    def _key(self, picture: str, asked: Asked) -> str:
        return json.dumps([MODEL + self.teacher, self.digests.get(picture), asked])

    def add(self, picture: str, asked: Asked, answers: Answers) -> None:
        with self.lock, self.file.open("a", encoding="ascii") as stream:
            stream.write(f"\n{json.dumps([key := self._key(picture, asked), answers])}")
            self.answers[key] = answers

    def cells(self, picture: str, asked: Asked) -> dict[str, Any]:
        answers = self.answers.get(self._key(picture, asked))
        if not answers or (best := next(iter(answers))) in SPREADSHEET_ERRORS:
            return {}
        return taught_cells(answers, self.teacher) | {"score": None if answers[best] is None else str(answers[best])}


def _teach(teacher: Teacher, pending: dict[str, list[Asked]], journal: Journal) -> None:
    failed = threading.Event()  # the results are read in order, so an error may be seen many pictures late

    def answer(picture: str) -> None:
        if failed.is_set():
            return
        try:
            journal.digests[picture] = file_digest(picture)
            asked = [one for one in pending[picture] if not journal.cells(picture, one)]
            if asked:
                for one, answers in zip(asked, teacher.answer(read_picture(picture), asked), strict=True):
                    journal.add(picture, one, answers)
        except Exception:
            failed.set()
            raise

    pool = ThreadPoolExecutor(teacher.at_once)
    try:
        list(progress(pool.map(answer, pending), "Labelling", "images", total=len(pending)))
    finally:
        pool.shutdown(cancel_futures=True)


def _save(table: Table | None, output: Path, new: list[dict], journal: Journal, encoding: str | None) -> list[dict]:
    """Fill the gaps of the table as it is now, since a person may have edited it during the run. Returns its rows."""
    if table:
        table.refresh()
    old = table.rows if table else []
    known = {_key(row, output) for row in old}
    rows = old + [row for row in new if _key(row, output) not in known]
    cells = [{} if row["answer"] else journal.cells(*_key(row, output)) for row in rows]
    rows = [row | filled for row, filled in zip(rows, cells, strict=True)]
    if table:
        table.save(dict(enumerate(cells[: len(old)])), rows[len(old) :])
    else:
        with whole_file(
            output.resolve()
        ) as draft:  # and not `own_file`, since no other command may replace a teacher's work
            WRITERS[format_of(output)](draft, rows)
            if encoding and format_of(output) not in ("xlsx", "parquet"):  # so that the same command can read it
                draft.write_bytes(encoded(draft.read_bytes().decode(), encoding, output))
    return rows
