"""When two answers are the same."""

import re
import unicodedata

_INVISIBLE = dict.fromkeys(map(ord, "\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"))
_NEEDLESS_END = re.compile(r"^(-?\d+)\.0+\.?$|(?<=[^.\s])\.$")
_ARTICLE = re.compile(r"^(a|an|the) (?=\w\w)")


def label_key(answer: str) -> str:
    """Ignores what a reader cannot see or would not count: letter case, spacing, Unicode's equivalent forms, a final
    full stop, and a whole number's `.0`.
    """
    if not answer.isascii():
        answer = unicodedata.normalize("NFC", unicodedata.normalize("NFD", answer.translate(_INVISIBLE)).casefold())
    key = " ".join(answer.casefold().split())
    return _NEEDLESS_END.sub(r"\1", key) if "." in key else key


def plain_text(answer: str) -> str:
    """What an answer says: its key, with spaces for underscores and no leading article."""
    return _ARTICLE.sub("", label_key(answer.replace("_", " ")))
