"""The same questions about every picture of a folder."""

import re
from collections.abc import Sequence
from typing import Any

from ..models.answers import checked
from ..support.errors import InputError, listing
from ..support.outputs import paths_among
from .image_files import IMAGE_SUFFIXES, pictures_in

_WITH_CHOICES = re.compile(r"(.*\S)\s*\[([^\[\]]*\|[^\[\]]*)\]\s*", re.DOTALL)  # What colour is it? [red|blue]


def asked_of(pictures: Any, questions: Sequence[str] | None, choices: Sequence[str] | None) -> Any:
    """A data set of each question about each picture. With no questions, `pictures` is DATA already."""
    from datasets import Dataset

    if not questions:
        if choices:
            raise InputError("--choice goes with --question. A table's choices are in its columns.")
        return pictures
    paths = paths_among(pictures)
    files = pictures_in(paths)
    if not files or any(file.suffix.lower() not in IMAGE_SUFFIXES for file in files):
        raise InputError(f"--question is asked of pictures or folders of them, and {listing(paths)} is not that.")
    asked = [
        _question(text, choices) for text in dict.fromkeys([questions] if isinstance(questions, str) else questions)
    ]
    return Dataset.from_list([{"image": str(file.absolute())} | one for file in files for one in asked])


def _question(text: str, choices: Sequence[str] | None) -> dict[str, Any]:
    found = _WITH_CHOICES.fullmatch(text)
    if found:
        text = found[1]
        choices = [one.strip() for one in found[2].split("|")]
    return {"question": text, "choices": checked(choices or None)}
