"""Chat data, whatever its keys: each thing that the user says about a picture, with its reply."""

import re
from collections.abc import Iterator
from typing import Any

from ...support.errors import InputError
from ...support.runtime import logger
from ..cells import parsed
from ..columns import CHAT_NAMES, Columns, name_key
from .nested import numbered
from .source import Records

ASKERS = ("user", "human")
ANSWERERS = ("assistant", "gpt", "model", "bot")
SPEAKER_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
PICTURE_KEYS = ("image", "images", "image_url", "url", "path", "source", "inline_data", "data", "base64")
UNWANTED = ("rejected",)  # of preference data
_WRITTEN_OUT = re.compile(rf"""\s*\[\s*\{{.*["']({"|".join(SPEAKER_KEYS + ASKERS)})["']\s*:""", re.DOTALL)
_IMAGE_MARK = re.compile(r"\s*(?:<\|?image([\s_]?\d+)?\|?>|(?:Picture \d+: *)?<img>(.*?)</img>)\s*")


def messages_in(cell: object) -> list[tuple[str, dict]] | None:
    """Each message with its speaker, if the cell holds roles and contents, or pairs of a user and an assistant."""
    if isinstance(cell, str) and cell.rstrip().endswith("]") and _WRITTEN_OUT.match(cell):
        cell = parsed(cell.strip())
    if (
        isinstance(cell, dict)
        and cell.keys() & {*SPEAKER_KEYS, *ASKERS}
        and all(type(one) is list for one in cell.values())
    ):
        cell = [dict(zip(cell, cells, strict=True)) for cells in zip(*cell.values(), strict=True)]
    if not (isinstance(cell, list) and cell and all(isinstance(one, dict) for one in cell)):
        return None
    if cell[0].keys() & set(ASKERS):
        return [(key, {"content": one[key]}) for one in cell for key in ASKERS + ANSWERERS if one.get(key) is not None]
    speaker = next((key for key in SPEAKER_KEYS if key in cell[0]), None)
    is_chat = speaker and cell[0].keys() & set(CONTENT_KEYS)
    return [(str(one.get(speaker)).strip().lower(), one) for one in cell] if is_chat else None


def is_chat(record: object) -> bool:
    return any(map(messages_in, record.values() if isinstance(record, dict) else [record]))


def turns(records: Records, columns: Columns, source: str) -> Records:
    """A record that has a question of its own is left as it is."""
    text_only = 0
    found = False
    roles_of = {}
    for row, record in records:
        record = {"messages": record} if isinstance(record, list) and is_chat(record) else record
        if isinstance(record, dict) and (names := tuple(record)) not in roles_of:
            roles_of[names] = {role: own[0] for role, own in columns.match(names).items()}
        roles = roles_of[names] if isinstance(record, dict) else {}
        has_own = "question" in roles and not messages_in(record[roles["question"]])
        chats = {} if has_own or not isinstance(record, dict) else {name: messages_in(record[name]) for name in record}
        if not any(chats.values()):
            broken = [
                name for name in chats if name_key(name) in CHAT_NAMES and not _has_questions(record[name], columns)
            ]
            if broken:
                raise ValueError(
                    f'row {row}: {broken[0]} is not a chat, such as [{{"role": "user", "content": "Why?"}}]. Correct '
                    "it, or if it holds questions pass --column question=NAME."
                )
            found = True
            yield row, record
            continue
        shared = {name: cell for name, cell in record.items() if not chats[name]}
        messages = [one for name, own in chats.items() if name not in UNWANTED for one in own or ()]
        pairs, pictures = _pairs(row, messages, roles.get("answer") in shared)
        column = roles.get("image", "image")
        if not (shared.get(column) or pictures or shared.get(roles.get("image_id", ""))):
            text_only += 1
            continue
        found = True
        yield from numbered(
            row, shared | ({} if shared.get(column) or not pictures else {column: pictures}), pairs, columns
        )
    if text_only and not found:
        raise InputError(f"No conversation in {source} has a picture. If a column has them, pass --column image=NAME.")
    if text_only:
        logger.warning(f"Leaving out {text_only:,} conversations that have no picture.")


def _has_questions(cell: object, columns: Columns) -> bool:
    """Whether it is a list of plain records, which is read as any other such list."""
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and "question" in columns.match(first)


def _pairs(row: int, messages: list[tuple[str, dict]], has_answer: bool) -> tuple[list[dict], list]:
    """The questions with their replies, and the different pictures in them."""
    pairs: list[dict] = []
    pictures: list = []
    for speaker, message in messages:
        content = next((message[key] for key in CONTENT_KEYS if message.get(key) is not None), "")
        parts = content if isinstance(content, list) else [content]
        said = " ".join(str(one.get("text") or "") if isinstance(one, dict) else str(one) for one in parts)
        for one in [*_pictures_in([message, parts]), *(mark[2] for mark in _IMAGE_MARK.finditer(said) if mark[2])]:
            pictures += [one] * (one not in pictures)
        text = _IMAGE_MARK.sub(" ", said).strip()
        if speaker in ASKERS:
            pairs += [{"question": text} | ({} if has_answer else {"answer": None})] * bool(text)
        elif speaker in ANSWERERS and pairs:
            pairs[-1]["answer"] = text
        elif speaker in ANSWERERS:
            raise ValueError(f"row {row} has a reply before any question. Add the question, or leave the row out.")
        elif speaker not in ("system", "developer"):
            raise ValueError(f"row {row} has a turn from {speaker!r}. Write the roles as user, assistant or system.")
    if not pairs:
        raise ValueError(f"row {row} has no question from a user. Add one, or leave the row out.")
    return pairs, pictures


def _pictures_in(value: object) -> Iterator[Any]:
    if isinstance(value, list):
        for one in (one for one in value if not isinstance(one, str)):
            yield from _pictures_in(one)
    elif isinstance(value, dict):
        held = value.get("bytes") or next((value[key] for key in PICTURE_KEYS if value.get(key)), None)
        for one in held if isinstance(held, list) else [held]:
            yield from [one] if isinstance(one, str | bytes) else _pictures_in(one)
