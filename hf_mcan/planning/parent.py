"""The saved model that a run fine-tunes."""

from dataclasses import dataclass, replace
from typing import Self

from ..models.answer_head import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..saving.fingerprints import Fingerprints
from ..saving.history import History, public_names, weights_digest
from ..saving.loading import load_model, record_folder
from ..support.files import StrPath


@dataclass
class Parent:
    model: VQAForAnswering
    processor: MCANProcessor
    fingerprints: Fingerprints
    lineage: list[dict]  # its ancestors, and then itself
    history: History | None

    @classmethod
    def load(cls, source: StrPath | None, **hub: object) -> Self | None:
        if not source:
            return None
        model, processor = load_model(source, **hub)
        history = History.of(model, record_folder(model))
        itself: dict = {"name": public_names(source)[0], "weights": weights_digest(model)}
        if history is None:
            return cls(model, processor, replace(Fingerprints.of(model), is_complete=False), [itself], None)
        itself |= {"data": history.data, "questions": history.questions}
        # A distilled model has been given no label, so every label is new to it.
        fingerprints = Fingerprints(is_complete=True) if history.is_distilled else Fingerprints.of(model)
        return cls(model, processor, fingerprints, [*history.ancestors, itself], history)

    @property
    def is_pretrained(self) -> bool:
        """As `mcan-base` is, and a model that was fine-tuned from it is not."""
        return self.history is not None and self.history.is_distilled
