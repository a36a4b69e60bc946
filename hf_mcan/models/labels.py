"""When two answers are the same."""

import unicodedata

_INVISIBLE = dict.fromkeys(map(ord, "\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"))


def label_key(answer: str) -> str:
    """Ignores what a reader cannot see or would not count: letter case, spacing and Unicode's equivalent forms."""
    if not answer.isascii():
        answer = unicodedata.normalize("NFC", unicodedata.normalize("NFD", answer.translate(_INVISIBLE)).casefold())
    return " ".join(answer.casefold().split())
