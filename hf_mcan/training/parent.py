"""The saved model that a run fine-tunes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..features.joining import Questions
from ..models.modeling_vqa import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..saving.fingerprints import Fingerprints
from ..saving.history import History, public_names, weights_digest
from ..saving.loading import load_model
from ..support.files import StrPath
from ..support.runtime import logger
from .recipe import Recipe
from .rehearsal import MADE_UP, joined, made_up, remembered, repeats

FEWEST_SEEN, MOST_SEEN, FEWEST_EPOCHS = 16_000, 72_000, 3  # examples in a run that rehearses


@dataclass
class Parent:
    model: VQAForAnswering
    processor: MCANProcessor
    fingerprints: Fingerprints
    remembered: Questions | None
    lineage: list[dict[str, Any]]  # its ancestors, and then itself
    history: History | None

    @classmethod
    def load(cls, source: StrPath, **hub: Any) -> Self:
        model, processor = load_model(source, **hub)
        history, fingerprints = History.of(model, source), Fingerprints.load(source)
        itself: dict[str, Any] = {"name": public_names(source)[0], "weights": weights_digest(model)}
        itself |= {"data": history.data, "questions": history.questions} if history else {}
        fingerprints = fingerprints if history else replace(fingerprints, is_complete=False)
        lineage = [*(history.ancestors if history else []), itself]
        return cls(model, processor, fingerprints, remembered(source), lineage, history)

    def sized(self, recipe: Recipe, settings: dict[str, Any], new: int) -> Recipe:
        """For epochs that hold rehearsed questions as well as the new ones."""
        if not settings.get("rehearsal", recipe.rehearsal):
            return recipe
        old = len(self.remembered) if self.remembered else MADE_UP
        size, seen = old + new * repeats(old, new), min(FEWEST_SEEN + recipe.epochs * new, MOST_SEEN)
        epochs = min(max(round(seen / size), FEWEST_EPOCHS), 40)
        return replace(recipe, epochs=epochs, batch_size=min(max(size // 8, 8), 64))

    def to_rehearse(self, new: Questions) -> Questions:
        """The old questions that are not answered anew or, if none were kept, made-up ones."""
        if (old := self.remembered) is None:
            logger.info("The model's training questions are not at hand, so made-up ones are rehearsed.")
            return made_up(self.model, self.processor.tokenizer, new)
        rows = (~np.isin(old.text_hashes, new.text_hashes)).nonzero()[0].tolist()
        logger.info(f"Rehearsing {len(rows):,} of its {len(old):,} old questions. --set rehearsal=0 does not.")
        return old.select(rows)

    def to_remember(self, new: Questions, rehearsed: Questions | None) -> Questions | None:
        """For the next run. A few corrections alone would guard less of the model than made-up questions do."""
        return joined(new, rehearsed) if self.remembered else new if len(new) >= MADE_UP else None
