"""The same questions about every picture of a folder or a data set."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..models.answers import checked
from ..support.errors import InputError, listing
from ..support.outputs import paths_among
from .image_files import IMAGE_SUFFIXES, each_picture
from .readers.streams import undecoded

_WITH_CHOICES = re.compile(r"(.*\S)\s*\[([^\[\]]*\|[^\[\]]*)\]\s*", re.DOTALL)  # What colour is it? [red|blue]


def asked_of(pictures: Any, questions: Sequence[str] | None, choices: Sequence[str] | None) -> Any:
    """A stream of each question about each picture. With no questions, `pictures` is DATA already."""
    from datasets import Dataset, Features, IterableDataset, List, Value

    if not questions:
        if choices:
            raise InputError("--choice goes with --question. A table's choices are in its columns.")
        return pictures
    texts = dict.fromkeys([questions] if isinstance(questions, str) else questions)
    asked = [_question(text, choices) for text in texts]
    added = {"question": Value("string"), "choices": List(Value("string"))}
    if isinstance(pictures, Dataset | IterableDataset):
        stream = pictures.to_iterable_dataset() if isinstance(pictures, Dataset) else pictures
        features = stream.features and Features(stream.features | added)
        rows = partial(undecoded, stream)
    else:
        features = Features({"image": Value("string")} | added)
        rows = partial(_files, _checked_paths(pictures))
    return IterableDataset.from_generator(lambda: (row | one for row in rows() for one in asked), features)


def _checked_paths(pictures: object) -> list[Path]:
    paths = paths_among(pictures)
    are_pictures = all(path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES for path in paths)
    if not are_pictures or next(each_picture(paths), None) is None:
        raise InputError(f"--question is asked of pictures or folders of them, and {listing(paths)} is not that.")
    return paths


def _files(paths: list[Path]) -> Iterator[dict]:
    return ({"image": str(file.absolute())} for file in each_picture(paths))


def _question(text: str, choices: Sequence[str] | None) -> dict[str, Any]:
    found = _WITH_CHOICES.fullmatch(text)
    if found:
        text = found[1]
        choices = [one.strip() for one in found[2].split("|")]
    return {"question": text, "choices": checked(choices or None)}
