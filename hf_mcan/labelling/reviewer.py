"""`review`: a page on which a person accepts or corrects a table's answers."""

import random
import shutil
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from ..models.labels import label_key
from ..processing.pictures import read_picture
from ..questions.cells import SPREADSHEET_ERRORS, as_answers
from ..questions.taught import PERSON, SAMPLE, teacher_of
from ..support.errors import USER_ERRORS, InputError, need
from ..support.files import Paths, StrPath
from ..support.jpeg import as_jpeg
from ..support.outputs import check_writable
from ..support.runtime import logger
from ..support.servers import Running, html_page, is_own_request, json_body
from .table import Table, held

SAMPLE_SHARE, MOST_SAMPLED = 0.1, 200
LONGEST_ANSWER, SUGGESTIONS = 500, 9
PREVIEW_SIZE = (1400, 1400)


class Review:
    """The rows that await a person, in the order in which to show them."""

    def __init__(self, table: Table) -> None:
        self.table, self.rows, self.lock = table, table.examples.to_list(), threading.Lock()
        has_teacher = any(teacher_of(row.get("labelled_by")) is not None for row in self.rows)
        waiting = [number for number, row in enumerate(self.rows) if _awaits(row, has_teacher)]
        self.sample = _sample(self.rows) if has_teacher else set()
        first = sorted((number for number in waiting if number in self.sample), key=lambda one: self.rows[one]["image"])
        self.order = first + _doubtful_and_varied(self.rows, [one for one in waiting if one not in self.sample])

    def item(self, place: int) -> dict[str, Any]:
        if not 0 <= place < len(self.order):
            return {"total": len(self.order)}
        row = self.rows[number := self.order[place]]
        alike = [one["answer"] for one in self.rows if one["question"] == row["question"]]
        others = row.get("choices") or chain(
            as_answers(row.get("teacher_answers"), True)[0],
            sorted(set(filter(None, alike)), key=alike.count, reverse=True),
        )
        options = list({label_key(one): one for one in others}.values())
        shown = {
            "question": row["question"],
            "answer": row["answer"],
            "score": _score(row),
            "by": row.get("labelled_by"),
        }
        return shown | {
            "total": len(self.order),
            "row": number,
            "options": options[:SUGGESTIONS],
            "sample": number in self.sample,
        }

    def answer(self, number: Any, text: Any) -> None:
        if type(number) is not int or number not in self.order:
            raise InputError("There is no such row to review.")
        if (
            not isinstance(text, str)
            or not 0 < len(text := text.strip()) <= LONGEST_ANSWER
            or text in SPREADSHEET_ERRORS
        ):
            raise InputError(f"An answer is a text of 1 to {LONGEST_ANSWER} characters.")
        if (choices := self.rows[number].get("choices")) and label_key(text) not in map(label_key, choices):
            raise InputError(f"The answer must be one of: {'; '.join(choices)}.")
        with self.lock:
            before = dict(self.table.records[number])
            cells = {"answer": text, "labelled_by": PERSON, "review": SAMPLE if number in self.sample else "checked"}
            self.table.change(
                number, **cells, **{role: None for role in ("answers", "answer_scores") if role in self.table.names}
            )
            try:
                self.table.save()
            except USER_ERRORS:
                self.table.records[number] = before
                raise
            self.rows[number] |= cells


def _awaits(row: dict, has_teacher: bool) -> bool:
    """Beside a teacher's rows, an unmarked answer is a person's. In any other table it is yet to be checked."""
    by = row.get("labelled_by")
    return row["answer"] is None or teacher_of(by) is not None or (by is None and not has_teacher)


def _score(row: dict) -> float | None:
    try:
        return float(row.get("score") or "")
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
    """The least sure row of each answer, then the next of each, and so on."""
    by_answer: dict[str, list[int]] = {}
    for number in sorted(numbers, key=lambda one: _score(rows[one]) or 0):
        by_answer.setdefault(label_key(rows[number]["answer"] or ""), []).append(number)
    return [number for turn in zip_longest(*by_answer.values()) for number in turn if number is not None]


def review(
    table: StrPath,
    *,
    images: Paths = None,
    columns: Mapping[str, str] | None = None,
    port: int = 7861,
    block: bool = True,
) -> Running:
    """Serve the page on this machine alone. Each answer is written to `table` at once.

    The table as it was is first copied to NAME.before-review.EXT. With `block=False`, returns the running server.
    """
    file = Path(table)
    if not file.is_file():
        raise InputError(f"{file} does not exist.")
    check_writable(file)
    with ExitStack() as stack:
        stack.enter_context(held(file))
        work = Review(Table(file, images, columns))
        if not (backup := file.with_suffix(f".before-review{file.suffix}")).exists():
            shutil.copyfile(file, backup)
        server = Running(_app(work), "127.0.0.1", port, stack.pop_all())
    logger.info(f"{len(work.order):,} answers to review at {server.local_url}")
    return server.wait() if block else server


def _app(work: Review) -> Any:
    fastapi, responses = need("fastapi", "serve"), need("fastapi.responses", "serve")
    app = fastapi.FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guarded(request: Any, respond: Any) -> Any:
        try:
            if not is_own_request(request):
                return responses.JSONResponse({"error": "This page answers only itself."}, 403)
            return await respond(request)
        except USER_ERRORS as error:
            return responses.JSONResponse({"error": str(error)}, 400)

    def picture(row: int) -> Any:
        if not 0 <= row < len(work.rows):
            raise InputError("There is no such row.")
        (shown := read_picture(work.rows[row]["image"], least_side=PREVIEW_SIZE[0])).thumbnail(PREVIEW_SIZE)
        return responses.Response(as_jpeg(shown), media_type="image/jpeg")

    async def answer(request: Any) -> Any:
        body = await json_body(request, 100_000)
        work.answer(body.get("row"), body.get("answer"))
        return responses.JSONResponse({})

    app.get("/")(lambda: html_page(Path(__file__).with_name("review.html")))
    app.get("/item/{place}")(work.item)
    app.get("/picture/{row}")(picture)
    app.add_route("/answer", answer, ["POST"])
    return app
