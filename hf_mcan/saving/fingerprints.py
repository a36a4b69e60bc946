"""Training fingerprints: hashes of the questions and pictures that a model was trained on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

from ..features.copies import has_copy_in
from ..features.joining import Questions
from ..formats.folders import upgraded_fingerprints
from ..models.answer_head import VQAForAnswering
from ..support.errors import reading
from ..support.files import StrPath
from ..support.runtime import logger
from .history import History
from .loading import record_folder
from .private import FINGERPRINTS, find_fingerprints


def _no_hashes() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass
class Fingerprints:
    """`Questions`' three kinds of hash. They are incomplete if an ancestor kept none, or only the first kind."""

    hashes: np.ndarray = field(default_factory=_no_hashes)
    text_hashes: np.ndarray = field(default_factory=_no_hashes)
    pictures: np.ndarray = field(default_factory=_no_hashes)
    is_complete: bool = False

    @classmethod
    def load(cls, model: StrPath | None) -> Self:
        file = find_fingerprints(model)
        if not file:
            return cls()
        with reading(file):
            arrays = upgraded_fingerprints(load_file(file))
            return cls(is_complete=bool(arrays.pop("is_complete", False)), **arrays)

    @classmethod
    def of(cls, model: VQAForAnswering) -> Self:
        """Those that were saved with a loaded model. They are incomplete if it has been trained further since."""
        folder = record_folder(model)
        fingerprints = cls.load(folder)
        fingerprints.is_complete = fingerprints.is_complete and History.of(model, folder) is not None
        return fingerprints

    def repeats(self, questions: Questions) -> np.ndarray:
        """For each question, whether it was trained on, with the same picture."""
        return np.isin(questions.fingerprints, self.hashes) | np.isin(questions.text_hashes, self.text_hashes)

    def knows_pictures(self, questions: Questions) -> np.ndarray:
        """For each question, whether its picture or a copy of it was trained on."""
        return self.repeats(questions) | has_copy_in(questions.pictures, self.pictures)

    def save(self, folder: Path) -> None:
        save_file({name: np.atleast_1d(value) for name, value in vars(self).items()}, folder / FINGERPRINTS)

    def adding(self, questions: Questions) -> "Fingerprints":
        return Fingerprints(
            np.union1d(self.hashes, questions.fingerprints),
            np.union1d(self.text_hashes, questions.text_hashes),
            np.union1d(self.pictures, questions.pictures),
            self.is_complete,
        )


def overlap_of(scored: list[tuple[Fingerprints, Questions]]) -> dict[str, int | None]:
    """How many of the questions their models were trained on, and how many are about a picture that they were.

    The second is None if that is not known.
    """
    repeats = sum(int(trained.repeats(questions).sum()) for trained, questions in scored)
    known = sum(int(trained.knows_pictures(questions).sum()) for trained, questions in scored)
    if repeats:
        logger.warning(
            f"The model was trained on {repeats:,} of these {sum(len(part) for _, part in scored):,} questions, with "
            "the same images. Its score on them says nothing about new data."
        )
    is_sure = known or all(trained.is_complete for trained, _ in scored)
    return {"seen_in_training": repeats, "on_known_pictures": known if is_sure else None}
