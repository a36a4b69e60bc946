"""`predict`: answers to many questions, as a table or as a benchmark's submission."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from ..features.encoding import report_problems
from ..features.joining import DataOptions, QuestionReader
from ..models.abstention import Ranked, Thresholds
from ..questions.asking import asked_of
from ..questions.examples import Data, cells_of, load_examples
from ..questions.readers.streams import in_parts, is_stream
from ..questions.rewriting import as_records
from ..questions.teacher_labels import WITHHELD, taught_cells
from ..saving.history import public_names, weights_digest
from ..saving.loading import GivenModel
from ..support.devices import AUTO, Device
from ..support.errors import InputError, check_choice, listing
from ..support.files import StrPath
from ..support.outputs import check_ours, paths_among
from ..support.runtime import alone, is_main_process, logger, process_count, process_index, progress
from ..support.table_files import WRITERS, check_table_name, format_of, write_table
from .journal import Journal, journal_for
from .parts import PART_ROWS, Part, parts_by_picture, parts_with_regions
from .predictor import Predictor, check_lengths

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

# For each server, what it calls the id and the answer.
SERVERS = {"vqa": ("question_id", "answer"), "vizwiz": ("image", "answer"), "gqa": ("questionId", "prediction")}
UNWRITTEN = ("xls", "ods")  # any other unknown ending gets JSON
UNREADABLE = "unreadable picture"
MOST_NAMED = 1000  # unreadable pictures, in a message


class PredictOptions(DataOptions, total=False):
    """The keywords of `predict`, beside those that say how DATA is read.

    Args:
        format: By default as `output` ends: `json`, `csv`, `tsv`, `xlsx`, `jsonl` or `parquet`. Or the server to submit
            to: `vqa`, `vizwiz` or `gqa`.
        scores: Add each answer's `score`.
        top_k: Add the `top_k` best answers with their scores.
        expect: A questions file whose ids the predictions must match exactly.
        questions, choices: Ask these of every picture in `data`, which is then a folder or a data set; see `label`.
        threshold, precision: As the pipeline's. An answer that does not pass is None, and `withheld` says why.
    """

    format: str | None
    scores: bool
    top_k: int | None
    expect: Data | None
    device: Device
    questions: Sequence[str] | None
    choices: Sequence[str] | None
    threshold: float | None
    precision: float | None


def predict(
    model: GivenModel, data: Data, output: StrPath | None = None, **options: Unpack[PredictOptions]
) -> list[dict[str, Any]]:
    """Answer every question, in order. Returns each one's id and answer; questions without ids are numbered from 0.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        output: The file to write, if any. JSON holds what is returned. A table also holds the input's columns, and
            marks each answer as the model's. It replaces only an earlier output that nobody has changed. A job with
            an output that was stopped goes on when it is started again.
        options: See `PredictOptions`.
    """
    with _finished_job(model, data, output, options) as (records, _):
        return list(records)


def predict_to_file(model: GivenModel, data: Data, output: StrPath, **options: Unpack[PredictOptions]) -> Counter:
    """As `predict`, without holding the answers in memory. Counts the rows by why they were withheld, or None."""
    with _finished_job(model, data, output, options) as (_, counts):
        return counts


@dataclass(frozen=True)
class Form:
    """What is given of each answer, and written where."""

    output: StrPath | None
    format: str
    scores: bool
    top_k: int | None
    thresholds: Thresholds
    model_name: str

    @property
    def is_table(self) -> bool:
        return self.output is not None and self.format not in ("json", *SERVERS)

    def entries(self, part: Part, results: list[list[Ranked] | str]) -> list[dict]:
        """What the journal keeps of each row: its `record`, and any `table` row and `problem`."""
        has_ids = self.format in SERVERS or "question_id" in part.examples.column_names
        ids = _ids(part.examples, self.format) if has_ids else part.rows
        given = as_records(part.examples, Path(self.output or "")) if self.is_table else None
        entries = []
        for place, result in enumerate(results):
            record = self._record(ids[place], part.records[place]["question"], result)
            entry: dict = {"record": record, "problem": result if isinstance(result, str) else None}
            if given:
                entry["table"] = self._table_row(record, given[place], [] if isinstance(result, str) else result)
            entries.append(entry)
        return entries

    def _record(self, id: int | str, question: str, result: list[Ranked] | str) -> dict:
        id_name, answer_name = SERVERS.get(self.format, SERVERS["vqa"])
        ranked = [] if isinstance(result, str) else result
        withheld = self.thresholds.apply(ranked, question).withheld if ranked else f"{UNREADABLE}: {result}"
        record: dict = {id_name: id, answer_name: None if withheld else ranked[0].answer}
        if self.scores:
            record["score"] = ranked[0].score if ranked else None
        if self.top_k:
            record["top_k"] = [{"score": one.score, "answer": one.answer} for one in ranked]
        if withheld:
            record[WITHHELD] = withheld
        elif ranked[0].unfamiliar and self.format not in SERVERS:
            record["unfamiliar"] = ranked[0].unfamiliar
        return record

    def _table_row(self, record: dict, given: dict, ranked: list[Ranked]) -> dict:
        """The input's own answers and marks take another name, so that training on the table reads the new ones."""
        row = {name: value for name, value in record.items() if name != "top_k"}
        for rank, one in enumerate(record.get("top_k", []), 1):
            row |= {f"answer_{rank}": one["answer"], f"score_{rank}": one["score"]}
        row |= taught_cells(dict.fromkeys(one.answer for one in ranked), self.model_name)
        if WITHHELD in record:  # `review` still offers the model's guesses
            row |= {"answer": None, "labelled_by": None}
        if self.thresholds.withholds:
            row.setdefault(WITHHELD, None)
        replaced = {*row, "answers", "answer_scores", "review", "score", WITHHELD, "unfamiliar"}
        return row | {
            f"given_{name}" if re.sub("^(given_)*", "", name) in replaced else name: cell
            for name, cell in given.items()
            if name != "question_id"
        }


@dataclass(frozen=True)
class Column:
    """One key of each of a journal's entries."""

    journal: Journal
    key: str
    skips_problems: bool

    def __iter__(self) -> Iterator[dict]:
        return (entry[self.key] for entry in self.journal if not (self.skips_problems and entry["problem"]))


class Finished(NamedTuple):
    records: Column
    counts: Counter


@contextmanager
def _finished_job(model: GivenModel, data: Data, output: StrPath | None, options: PredictOptions) -> Iterator[Finished]:
    format = _checked_format(output, options)
    predictor = Predictor.load(model, options.get("device", AUTO))
    thresholds = Thresholds.of(predictor.model, options.get("threshold"), options.get("precision"))
    name = public_names(predictor.folder or "unsaved")[0]
    form = Form(output, format, options.get("scores", False), options.get("top_k"), thresholds, name)
    parts, total = _parts(predictor, data, form, options)
    skips = options.get("skip_missing", False)
    with journal_for(output) as journal:
        _answer(predictor, parts, total, form, journal)
        counts = _counted(journal, skips, is_strict=format in SERVERS)
        if output is not None and is_main_process():
            written = Column(journal, "table" if form.is_table else "record", skips)
            write_table(output, written, format if form.is_table else "json")
        yield Finished(Column(journal, "record", skips), counts)


def _checked_format(output: StrPath | None, options: PredictOptions) -> str:
    format = options.get("format")
    if format is None and output is not None and format_of(output) in (*WRITERS, *UNWRITTEN):
        check_table_name(output)
        format = format_of(output)
    format = format or "json"
    check_choice(format, [*WRITERS, *SERVERS], "format")
    withholds = options.get("threshold") is not None or options.get("precision") is not None
    if format in SERVERS and (withholds or any(map(options.get, ("scores", "top_k", "skip_missing")))):
        raise InputError(f"The {format} server takes one bare answer to every question: no scores, top k or skipping.")
    top_k = options.get("top_k")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")
    return format


def _parts(predictor: Predictor, data: Data, form: Form, options: PredictOptions) -> tuple[Iterator[Part], int | None]:
    """Also the number of rows, if it is known. A stream is read whole only where all its rows must be checked."""
    own = PredictOptions.__annotations__.keys() - DataOptions.__annotations__.keys()
    data_options: Any = {name: value for name, value in options.items() if name not in own}
    reader = QuestionReader(data_options, predictor.model.config.visual_feat_dim)
    expect = options.get("expect")
    predictor.check_output(form.output, paths_among(expect) + [one for one in paths_among(data) if one.is_file()])
    data = asked_of(data, options.get("questions"), options.get("choices"))
    needs_all = form.format in SERVERS or expect is not None or options.get("split") or reader.features is not None
    if is_stream(data) and not needs_all:
        check_ours(form.output)
        return _streamed(data, reader), None

    checked = partial(_check_ids, format=form.format, expect=expect, encoding=options.get("encoding"))
    examples = predictor.examples(reader, data, checked, form.output)
    if reader.features is not None:
        joined = predictor.join(reader, examples)
        return parts_with_regions(examples, joined), len(joined)
    check_lengths(predictor.processor, cells_of(examples, "question"))
    return parts_by_picture(examples), len(examples)


def _streamed(stream: "IterableDataset", reader: QuestionReader) -> Iterator[Part]:
    done = 0
    for rows in in_parts(stream, PART_ROWS):
        examples = load_examples(rows, **reader.reading_options())
        yield Part(list(range(done, done + len(examples))), examples)
        done += len(examples)


def _answer(predictor: Predictor, parts: Iterator[Part], total: int | None, form: Form, journal: Journal) -> None:
    """The processes take whole parts in turn, so that their number changes no batch and no score."""
    described = [getattr(form, one.name) for one in fields(form) if one.name != "output"]
    settings = json.dumps([weights_digest(predictor.model), predictor.processor.to_dict(), repr(described)])
    if journal.finished:
        logger.info("An earlier run was stopped. Its answers are used wherever the model and the data are the same.")
    count = process_count()
    index = process_index()
    with alone(), progress(None, "Answering", "questions", total=total) as bar:
        for number, part in enumerate(parts):
            if number % count == index and not journal.has(digest := part.digest(settings)):
                entries = form.entries(part, part.answers(predictor, form.top_k or 1))
                journal.add(digest, zip(part.rows, entries, strict=True))
            bar.update(len(part.rows))
    journal.gather()


def _counted(journal: Journal, skips: bool, is_strict: bool) -> Counter:
    """The rows, by why they were withheld. Names the pictures that cannot be read."""
    counts: Counter = Counter()
    problems: dict[str, None] = {}
    for entry in journal:
        counts[UNREADABLE if entry["problem"] else entry["record"].get(WITHHELD)] += 1
        if entry["problem"] and len(problems) < MOST_NAMED:
            problems[entry["problem"]] = None
    if is_strict:
        report_problems(list(problems), skip=False, outcome="")
    if counts.total() == counts[UNREADABLE]:
        raise InputError(f"No question has a usable image. {listing(problems)}")
    if problems:
        logger.warning(f"{counts[UNREADABLE]:,} questions have a picture that cannot be read: {listing(problems)}")
    if skips:
        del counts[UNREADABLE]
    return counts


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
    if format not in SERVERS and expect is None and "question_id" not in examples.column_names:
        return examples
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
