"""Records that each hold several questions about one picture."""

import re
from collections.abc import Iterator
from typing import Any

from ..support.runtime import logger
from .cells import parsed
from .columns import Columns
from .source import Records

CONVERSATIONS = ("conversations", "conversation", "messages")
ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant")
_IMAGE_MARK = re.compile(r"\s*<image(\s?\d)?>\s*")


def is_conversation(record: Any) -> bool:
    return isinstance(record, dict) and any(isinstance(record.get(name), list) for name in CONVERSATIONS)


def turns(records: Records, columns: Columns) -> Records:
    """LLaVA's conversations, and chats of `role` and `content`: each thing that the user says, with its reply."""
    text_only = 0
    for row, record in records:
        if not is_conversation(record):
            yield row, record
            continue
        messages = record.pop(next(name for name in CONVERSATIONS if isinstance(record.get(name), list)))
        if "images" in record:
            record.setdefault("image", record.pop("images"))
        if not any(record[names[0]] for role, names in columns.match(record).items() if role in ("image", "image_id")):
            text_only += 1
            continue
        pairs: list[dict] = []
        for message in messages:
            speaker, text = str(message.get("from", message.get("role"))).strip().lower(), _said(message)
            if speaker in ASKERS:
                pairs.append({"question": text, "answer": None})
            elif speaker in ANSWERERS and pairs:
                pairs[-1]["answer"] = text
            elif speaker != "system":
                raise ValueError(f"row {row} has a turn from {speaker!r} that answers no question.")
        yield from _numbered(row, record, pairs, columns)
    if text_only:
        logger.warning(f"Leaving out {text_only:,} conversations that have no picture.")


def _said(message: dict) -> str:
    content = message.get("value", message.get("content"))
    if isinstance(content, list):
        content = " ".join(part.get("text") or "" for part in content)
    return _IMAGE_MARK.sub(" ", "" if content is None else str(content))


def _numbered(row: int, shared: dict, parts: list[dict], columns: Columns) -> Iterator[tuple[int, dict]]:
    """An id that several questions share gets the number of each."""
    ids = columns.match(shared).get("question_id", []) if len(parts) > 1 else []
    for number, part in enumerate(parts, 1):
        yield row, shared | {name: f"{shared[name]}-{number}" for name in ids} | part


def unnested(records: Records, columns: Columns) -> Records:
    """A list of questions beside lists of as many answers, or a list of records that each have a question."""
    question_columns: dict[tuple, str | None] = {}
    for row, record in records:
        if not isinstance(record, dict):
            yield row, record
            continue
        if (names := tuple(record)) not in question_columns:
            question_columns[names] = columns.match(names).get("question", [None])[0]
        question = question_columns[names]
        if question is not None and isinstance(cell := record[question], str) and cell.startswith(("['", '["')):
            record = {name: parsed(one) if str(one).startswith("[") else one for name, one in record.items()}
        if question is None or isinstance(record[question], list):
            yield from _parts_of(row, record, question, columns)
        else:
            yield row, record


def _parts_of(row: int, record: dict, question: str | None, columns: Columns) -> Iterator[tuple[int, dict]]:
    lists = {name: cell for name, cell in record.items() if isinstance(cell, list) and cell}
    inner = [name for name, cell in lists.items() if isinstance(cell[0], dict) and "question" in columns.match(cell[0])]
    if inner:
        lists, parts = {inner[0]: []}, record[inner[0]]
    elif question in lists:
        roles = [name for names in columns.match(record).values() for name in names]
        if uneven := [name for name in roles if name in lists and len(lists[name]) != len(lists[question])]:
            raise ValueError(f"row {row} has {len(lists[question])} questions and {len(lists[uneven[0]])} {uneven[0]}.")
        lists = {name: cell for name, cell in lists.items() if len(cell) == len(lists[question])}
        parts = [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    else:
        lists, parts = {}, [{}]
    return _numbered(row, {name: cell for name, cell in record.items() if name not in lists}, parts, columns)
