"""What the review page shows, and what each of its steps writes to the table."""

import json
import re
import shlex
import threading
from collections import Counter
from collections.abc import Mapping
from itertools import chain

from ..features.cache import digest_of
from ..models.answers import label_key
from ..processing.pictures import read_picture
from ..questions.cells import SPREADSHEET_ERRORS
from ..questions.teacher_labels import PERSON, SAMPLE, answer_cell, teacher_of
from ..support.errors import InputError
from ..support.files import as_paths
from ..support.jpeg import as_jpeg
from .review_order import review_order, scoring_sample, teacher_answers, teacher_score
from .saved_answers import SavedAnswers
from .table import Table

CHECKED = "checked"  # these two go in the column `review`, beside SAMPLE
SKIPPED = "skipped"
LONGEST_ANSWER = 500
SUGGESTIONS = 9
TYPED = re.compile(f"[^\0-\x1f\ud800-\udfff]{{1,{LONGEST_ANSWER}}}")
PREVIEW_SIZE = (1400, 1400)


class Stale(InputError):
    """The table no longer holds the row as the page showed it."""


class Review:
    """The page names a row by an id, which sorting the table or changing the row's answer leaves as it is."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.saved = SavedAnswers(table.file)
        self.lock = threading.Lock()
        self.queue: list[str] = []  # the rows that await a person or were reviewed
        self._arrange()

    def _arrange(self) -> None:
        rows = self.table.rows
        ids = _row_ids(self.table)
        self.numbers = {row_id: number for number, row_id in enumerate(ids)}
        self.has_teacher = any(row.get("teacher_answers") or teacher_of(row.get("labelled_by")) for row in rows)
        self.sample = scoring_sample(rows) if self.has_teacher else set()
        queued = set(self.queue)  # a row that was answered elsewhere keeps its place
        numbers = [
            number for number, one in enumerate(ids) if one in queued or self._awaits(one) or rows[number].get("review")
        ]
        self.queue = [ids[number] for number in review_order(rows, numbers, self.sample)]

    def _row(self, row_id: str) -> dict:
        return self.table.rows[self.numbers[row_id]]

    def _awaits(self, row_id: str) -> bool:
        """Beside a teacher's rows, an unmarked answer is a person's. In any other table it is yet to be checked."""
        row = self._row(row_id)
        by = row.get("labelled_by")
        return row["answer"] is None or teacher_of(by) is not None or (by is None and not self.has_teacher)

    def waiting(self) -> list[str]:
        return [row_id for row_id in self.queue if self._awaits(row_id)]

    def _undone(self) -> list[str]:
        """The rows that the page has answered, and that have since gone back to what they were."""
        present = (row_id for row_id in self.saved.latest if row_id in self.numbers)
        return [one for one in present if self._awaits(one) or self.saved.was_replaced(one, self._row(one)["answer"])]

    def step(self, request: Mapping[str, object]) -> dict[str, object]:
        """Do what the page asks, and return what it shows next.

        `answer` and `skip` change the row `id`, which the page showed as `seen`, and lead to another. `restore` puts
        back the answers that were undone, and `forget` gives them up.
        """
        with self.lock:
            if self.table.refresh():
                self._arrange()
            row_id = str(request.get("id"))
            if "restore" in request:
                self._restore()
            if "forget" in request:
                self.saved.forget(self._undone())
            if "answer" in request:
                self._check_unchanged(row_id, request.get("seen"))
                self._answer(row_id, request["answer"])
            elif "skip" in request:
                self._check_unchanged(row_id, request.get("seen"))
                self._skip(row_id)
            elif row_id in self.numbers:
                return self._view(row_id)
            return self._view(self._next(row_id, skipped_too=bool(request.get("skipped_too"))))

    def _next(self, row_id: str, skipped_too: bool) -> str | None:
        """The first waiting row after this one, or else before it. Skipped rows are offered for one round at most."""
        later = self.queue[self.queue.index(row_id) + 1 :] if row_id in self.queue else self.queue
        unskipped = (one for one in later + self.queue if self._row(one).get("review") != SKIPPED)
        offered = chain(later if skipped_too else [], unskipped)
        return next((one for one in offered if one != row_id and self._awaits(one)), None)

    def _view(self, row_id: str | None) -> dict[str, object]:
        earlier = self.queue[: self.queue.index(row_id)] if row_id in self.queue else self.queue
        view: dict[str, object] = {
            "id": row_id,
            "before": earlier[-1] if earlier else None,
            "done": len(self.queue) - len(self.waiting()),
            "total": len(self.queue),
            "undone": len(self._undone()),
            "name": self.table.file.name,
        }
        if row_id is None:
            return view | {"file": str(self.table.file), "command": _train_command(self.table)}
        row = self._row(row_id)
        return view | {
            "question": row["question"],
            "seen": _seen(row),
            "score": teacher_score(row),
            "options": row.get("choices") or _suggestions(row, self.table.rows),
            "sample": self.numbers[row_id] in self.sample,
        }

    def _check_unchanged(self, row_id: str, seen: object) -> None:
        if row_id not in self.numbers:
            raise Stale("Another program has removed this row, or changed its question. The page will go on.")
        if seen != _seen(self._row(row_id)):
            raise Stale("Another tab or program has changed this row. The page now shows it as it is in the table.")

    def _skip(self, row_id: str) -> None:
        row = self._row(row_id)
        if _mark(row) != SKIPPED and self._awaits(row_id):
            self.table.save({self.numbers[row_id]: {"labelled_by": row.get("labelled_by"), "review": SKIPPED}})

    def _answer(self, row_id: str, typed: object) -> None:
        row = self._row(row_id)
        before = row["answer"]
        self.table.save({self.numbers[row_id]: self._cells(row_id, _checked_answer(typed, row))})
        self.saved.add(row_id, row["answer"], before)

    def _restore(self) -> None:
        self.table.save({self.numbers[one]: self._cells(one, self.saved.latest[one]) for one in self._undone()})

    def _cells(self, row_id: str, answer: str) -> dict[str, str | None]:
        """What makes this the row's answer, and a person's."""
        row = self._row(row_id)
        mark = _mark(row)
        if mark not in (SAMPLE, CHECKED):
            mark = SAMPLE if self.numbers[row_id] in self.sample else CHECKED
        cells: dict[str, str | None] = {"labelled_by": PERSON, "review": mark}
        if answer != row["answer"]:
            cells["answer"] = answer_cell(answer)
            cells |= dict.fromkeys(self.table.source.roles.keys() & {"answers", "answer_scores"})
        return cells

    def picture(self, row_id: str) -> bytes:
        with self.lock:
            if row_id not in self.numbers:
                raise InputError("There is no such row.")
            file = self._row(row_id)["image"]
        picture = read_picture(file, least_side=PREVIEW_SIZE[0])
        picture.thumbnail(PREVIEW_SIZE)
        return as_jpeg(picture)


def _row_ids(table: Table) -> list[str]:
    file = str(table.file.resolve())
    repeats = Counter[str]()
    ids = []
    for row in table.rows:
        asked = json.dumps([file, row["image"], row["question"], row.get("choices")])
        repeats[asked] += 1
        ids.append(digest_of(f"{asked}{repeats[asked]}".encode()))
    return ids


def _seen(row: dict) -> dict[str, str | None]:
    return {"answer": row["answer"], "by": row.get("labelled_by")}


def _mark(row: dict) -> str | None:
    mark = row.get("review") or row.get("original_review")
    if mark not in (None, SAMPLE, CHECKED, SKIPPED):
        raise InputError(f"The column `review` is for this page's marks, and holds {mark[:80]!r}. Rename it.")
    return mark


def _checked_answer(typed: object, row: dict) -> str:
    text = typed.strip() if isinstance(typed, str) else ""
    if not text or (text != row["answer"] and not TYPED.fullmatch(text)) or text in SPREADSHEET_ERRORS:
        raise InputError(f"An answer is one line of 1 to {LONGEST_ANSWER} characters, and no spreadsheet's error.")
    choices = row.get("choices")
    if choices and label_key(text) not in map(label_key, choices):
        raise InputError(f"The answer must be one of: {'; '.join(choices)}.")
    return text


def _suggestions(row: dict, rows: list[dict]) -> list[str]:
    """The teacher's answers, and then the commonest to the same question."""
    alike = Counter(one["answer"] for one in rows if one["question"] == row["question"] and one["answer"])
    answers = chain(teacher_answers(row), dict(alike.most_common(SUGGESTIONS)))
    return list({label_key(one): one for one in answers}.values())[:SUGGESTIONS]


def _train_command(table: Table) -> str:
    options = [f"--images={folder}" for folder in as_paths(table.images)]
    options += [f"--column={role}={name}" for role, name in table.columns.chosen.items()]
    if table.encoding:
        options.append(f"--encoding={table.encoding}")
    return shlex.join(["hf-mcan", "train", str(table.file), *options, "--output", "my-model"])
