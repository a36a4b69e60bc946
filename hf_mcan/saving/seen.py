"""Hashes of what a model was trained on. They stay on the user's disk: `publish` does not upload them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from ..features.copies import has_copy_in
from ..features.joining import Questions
from ..support.errors import reading
from ..support.files import StrPath
from ..support.runtime import logger

SEEN_FILE = "trained_on.hashes"


def _no_hashes() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass
class Seen:
    """`Questions`' three kinds of hash. They are incomplete if an ancestor kept none, or only the first kind."""

    hashes: np.ndarray = field(default_factory=_no_hashes)
    gists: np.ndarray = field(default_factory=_no_hashes)
    pictures: np.ndarray = field(default_factory=_no_hashes)
    is_complete: bool = False

    @classmethod
    def load(cls, model: StrPath | None) -> Self:
        if not model or not (file := Path(model, SEEN_FILE)).exists():
            return cls()
        with reading(file):
            arrays = load_file(file)
            return cls(is_complete=bool(arrays.pop("is_complete", False)), **arrays)

    def save(self, folder: Path) -> None:
        save_file({name: np.atleast_1d(value) for name, value in vars(self).items()}, folder / SEEN_FILE)

    def adding(self, questions: Questions) -> "Seen":
        return Seen(
            np.union1d(self.hashes, questions.fingerprints),
            np.union1d(self.gists, questions.gists),
            np.union1d(self.pictures, questions.pictures),
            self.is_complete,
        )


def overlap_of(scored: list[tuple[Seen, Questions]]) -> dict[str, int | None]:
    """How many of the questions their models were trained on, and how many are about a picture that they were.

    The second is None if that is not known.
    """
    repeats = known = 0
    for seen, questions in scored:
        is_repeat = np.isin(questions.fingerprints, seen.hashes) | np.isin(questions.gists, seen.gists)
        repeats += int(is_repeat.sum())
        known += int((is_repeat | has_copy_in(questions.pictures, seen.pictures)).sum())
    if repeats:
        logger.warning(
            f"The model was trained on {repeats:,} of these {sum(len(part) for _, part in scored):,} questions, with "
            "the same images. Its score on them says nothing about new data."
        )
    is_sure = known or all(seen.is_complete for seen, _ in scored)
    return {"seen_in_training": repeats, "on_known_pictures": known if is_sure else None}
