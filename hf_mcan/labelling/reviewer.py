"""`review`: a page on which a person accepts or corrects a table's answers. The table holds all of its progress."""

import json
import random
import re
import shlex
import shutil
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from ..features.cache import digest_of
from ..models.labels import label_key
from ..processing.pictures import read_picture
from ..questions.cells import SPREADSHEET_ERRORS, as_answers
from ..questions.taught import PERSON, SAMPLE, answer_cell, teacher_of
from ..support.errors import USER_ERRORS, InputError
from ..support.files import Paths, StrPath, as_paths, whole_file
from ..support.jpeg import as_jpeg
from ..support.outputs import check_writable
from ..support.runtime import logger
from ..support.servers import Running, html_page, json_body
from .table import Table, held

CHECKED, SKIPPED = "checked", "skipped"  # in `review`, beside SAMPLE
SAMPLE_SHARE, MOST_SAMPLED = 0.1, 200
LONGEST_ANSWER, SUGGESTIONS = 500, 9
TYPED = re.compile(f"[^\0-\x1f\ud800-\udfff]{{1,{LONGEST_ANSWER}}}")
PREVIEW_SIZE = (1400, 1400)


class Stale(InputError):
    pass


class Review:
    """The rows that await a person or were reviewed, in an order that reviewing does not change."""

    def __init__(self, table: Table) -> None:
        self.table, self.lock = table, threading.Lock()
        self._arrange()

    def _arrange(self) -> None:
        rows, repeats = self.table.rows, Counter[str]()
        self.has_teacher = any(row.get("teacher_answers") or teacher_of(row.get("labelled_by")) for row in rows)
        self.sample = _sample(rows) if self.has_teacher else set()
        numbers = [number for number, row in enumerate(rows) if self._awaits(row) or row.get("review")]
        first = sorted((number for number in numbers if number in self.sample), key=lambda one: rows[one]["image"])
        ids = []
        for row in rows:
            asked = json.dumps([str(self.table.file.resolve()), row["image"], row["question"], row.get("choices")])
            repeats[asked] += 1
            ids.append(digest_of(f"{asked}{repeats[asked]}".encode()))
        rest = _doubtful_and_varied(rows, [one for one in numbers if one not in self.sample])
        self.order = {ids[number]: number for number in first + rest}

    def _awaits(self, row: dict) -> bool:
        """Beside a teacher's rows, an unmarked answer is a person's. In any other table it is yet to be checked."""
        by = row.get("labelled_by")
        return row["answer"] is None or teacher_of(by) is not None or (by is None and not self.has_teacher)

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """Save any `answer` or `skip` for the row `id`, which the page showed as `seen`. Returns the row to show."""
        with self.lock:
            if self.table.refresh():
                self._arrange()
            rows, ids, shown = self.table.rows, list(self.order), str(request.get("id"))
            waiting = {one for one in ids if self._awaits(rows[self.order[one]])}
            if "answer" in request or "skip" in request:
                if shown not in self.order or request.get("seen") != _seen(rows[self.order[shown]]):
                    raise Stale("Another tab or program has changed this row. The page now shows the table as it is.")
                self._mark(self.order[shown], request)
            elif shown in self.order:
                return self._item(shown)
            later = ids[ids.index(shown) + 1 :] if shown in self.order else ids
            if "skip" in request and shown not in waiting and later:  # forward again, after going back
                return self._item(later[0])
            unseen = (one for one in later + ids if rows[self.order[one]].get("review") != SKIPPED)
            offered = chain(later if request.get("skipped_too") else [], unseen)
            return self._item(next((one for one in offered if one in waiting and one != shown), None))

    def _item(self, shown: str | None) -> dict[str, Any]:
        rows, ids = self.table.rows, [None, *self.order, None]
        done = sum(not self._awaits(rows[number]) for number in self.order.values())
        item = {"id": shown, "before": ids[ids.index(shown, 1) - 1], "done": done, "total": len(self.order)}
        if shown is None:
            options = [f"--images={folder}" for folder in as_paths(self.table.images)]
            options += [f"--column={role}={name}" for role, name in self.table.columns.chosen.items()]
            command = shlex.join(["hf-mcan", "train", file := str(self.table.file), *options, "--output", "my-model"])
            return item | {"file": file, "command": command}
        row = rows[self.order[shown]]
        alike = Counter(one["answer"] for one in rows if one["question"] == row["question"] and one["answer"])
        others = chain(_taught(row), dict(alike.most_common(SUGGESTIONS)))
        options = row.get("choices") or list({label_key(one): one for one in others}.values())[:SUGGESTIONS]
        asked = {"question": row["question"], "seen": _seen(row), "score": _score(row), "options": options}
        return item | asked | {"sample": self.order[shown] in self.sample}

    def _mark(self, number: int, request: dict[str, Any]) -> None:
        row, text = self.table.rows[number], request.get("answer")
        if (mark := row.get("review") or row.get("original_review")) not in (None, SAMPLE, CHECKED, SKIPPED):
            raise InputError(f"The column `review` is for this page's marks, and holds {mark[:80]!r}. Rename it.")
        if "skip" in request:
            cells = {"labelled_by": row.get("labelled_by"), "review": SKIPPED}
            return self.table.save({number: cells} if self._awaits(row) and mark != SKIPPED else {})
        text = text.strip() if isinstance(text, str) else ""
        if not text or (text != row["answer"] and not TYPED.fullmatch(text)) or text in SPREADSHEET_ERRORS:
            raise InputError(f"An answer is one line of 1 to {LONGEST_ANSWER} characters, and no spreadsheet's error.")
        if (choices := row.get("choices")) and label_key(text) not in map(label_key, choices):
            raise InputError(f"The answer must be one of: {'; '.join(choices)}.")
        drawn = SAMPLE if number in self.sample else CHECKED
        cells = {"labelled_by": PERSON, "review": mark if mark in (SAMPLE, CHECKED) else drawn}
        if text != row["answer"]:
            cells["answer"] = answer_cell(text)
            cells |= dict.fromkeys(self.table.source.roles.keys() & {"answers", "answer_scores"})
        return self.table.save({number: cells})

    def picture(self, shown: str) -> bytes:
        with self.lock:
            if shown not in self.order:
                raise InputError("There is no such row.")
            file = self.table.rows[self.order[shown]]["image"]
        (picture := read_picture(file, least_side=PREVIEW_SIZE[0])).thumbnail(PREVIEW_SIZE)
        return as_jpeg(picture)


def _seen(row: dict) -> dict[str, Any]:
    return {"answer": row["answer"], "by": row.get("labelled_by")}


def _taught(row: dict) -> list[str]:
    return as_answers(row.get("teacher_answers"), may_be_list=True)[0]


def _score(row: dict) -> float | None:
    try:
        return score if 0 <= (score := float(row.get("score") or "")) <= 1 else None
    except ValueError:
        return None


def _sample(rows: list[dict]) -> set[int]:
    """Whole pictures, since scoring holds out whole pictures. The same table gives the same sample."""
    asked: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        asked.setdefault(row["image"], []).append(number)
    random.Random(0).shuffle(pictures := list(asked.values()))
    sample: set[int] = set()
    for numbers in pictures[:-1]:
        if len(sample) < min(SAMPLE_SHARE * len(rows), MOST_SAMPLED):
            sample.update(numbers)
    return sample


def _doubtful_and_varied(rows: list[dict], numbers: list[int]) -> list[int]:
    """The least sure row of each of the teacher's answers, then the next of each, and so on."""
    by_answer: dict[str, list[int]] = {}
    for number in sorted(numbers, key=lambda one: _score(rows[one]) or 0):
        by_answer.setdefault(label_key("".join(_taught(rows[number])[:1])), []).append(number)
    return [number for turn in zip_longest(*by_answer.values()) for number in turn if number is not None]


def review(
    table: StrPath,
    *,
    images: Paths = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    port: int = 7861,
    block: bool = True,
) -> Running:
    """Serve the page on this machine alone. Each answer is written to its cell of `table` at once.

    The table as it was is first copied to NAME.before-review.EXT. With `block=False`, returns the running server.
    """
    file = Path(table)
    if not file.is_file():
        raise InputError(f"{file} does not exist.")
    check_writable(file)
    with ExitStack() as stack:
        stack.enter_context(held(file))
        work = Review(Table(file, as_paths(images), columns, encoding))
        if not (backup := file.with_suffix(f".before-review{file.suffix}")).exists():
            with whole_file(backup, like=file) as draft:
                shutil.copyfile(file, draft)
        progress = work.step({})
        server = Running(_app(work), port, stack.pop_all())
    logger.info(f"{progress['total'] - progress['done']:,} answers to review at {server.local_url}")
    return server.wait() if block else server


def _app(work: Review) -> Any:
    from fastapi import FastAPI, Request, Response
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    async def refusal(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": str(error)}, 409 if isinstance(error, Stale) else 400)

    async def step(request: Request) -> Response:
        return JSONResponse(await run_in_threadpool(work.step, await json_body(request, 1_000_000)))

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(USER_ERRORS, refusal))
    app.get("/")(lambda: html_page(Path(__file__).with_name("review.html")))
    app.get("/picture/{id}")(lambda id: Response(work.picture(id), media_type="image/jpeg"))
    app.post("/step")(step)
    return app
