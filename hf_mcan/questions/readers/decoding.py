"""A table's bytes as text, and back. The bytes cannot say which 8-bit code page they are in, so the user does."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...support.errors import InputError
from ...support.files import opened


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"There is no encoding {encoding!r}. Name one such as cp1252, cp1250 or mac_roman.") from error


def codec_of(file: Path, encoding: str | None) -> str:
    """UTF-16 and a byte order mark speak for themselves. Any other file is in `encoding`, or else in UTF-8."""
    with opened(file) as stream:
        codec = json.detect_encoding(stream.read(4))
    if encoding and codec == "utf-8":
        _refuse_utf8(file, encoding)
        return encoding
    return codec


@contextmanager
def open_text(file: Path, encoding: str | None) -> Iterator[TextIO]:
    """Line endings are left as they are."""
    codec = codec_of(file, encoding)
    try:
        with opened(file, "rt", encoding=codec, newline="") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(
            f"{_first_bad_line(file, codec)} is not {codec.removesuffix('-sig').upper()}. Save the file as UTF-8 (in "
            "Excel: 'CSV UTF-8'), or name its encoding with --encoding, such as cp1252 (Western Europe), cp1250 "
            "(Central Europe), cp1254 (Turkish) or mac_roman."
        ) from error


def read_text(file: Path, encoding: str | None) -> str:
    with open_text(file, encoding) as stream:
        return stream.read()


def encoded(text: str, codec: str, file: Path) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{file} cannot hold {text[error.start : error.end]!r} in {codec}, so nothing was written. Save the table "
            "as UTF-8, and leave out --encoding."
        ) from error


def _refuse_utf8(file: Path, encoding: str) -> None:
    """One encoding serves all of a command's tables, and a code page would garble one in UTF-8 without an error."""
    if codecs.lookup(encoding).name.startswith("utf"):
        return
    with opened(file) as stream:
        content = stream.read()
    if not content.isascii() and content.decode(errors="ignore").encode() == content:
        raise InputError(f"{file} is UTF-8, not {encoding}. Leave out --encoding, and save any other table as UTF-8.")


def _first_bad_line(file: Path, codec: str) -> str:
    """A stream's own error counts from the start of its buffer, so the file is decoded again as a whole."""
    with opened(file) as stream:
        content = stream.read()
    try:
        content.decode(codec)
    except UnicodeDecodeError as error:
        lines = re.split(r"\r\n?|\n", error.object[: error.end].decode(codec, "replace"))
        return f"{file}, line {len(lines)}: {lines[-1][-60:]!r}"
    return str(file)
