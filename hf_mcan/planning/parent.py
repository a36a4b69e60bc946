"""The saved model that a run fine-tunes."""

from dataclasses import dataclass
from typing import Self

from ..models.abstention import Familiarity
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
    familiarity: Familiarity | None  # which the model gives up, since it is about to learn more

    @classmethod
    def load(cls, source: StrPath | None, **hub: object) -> Self | None:
        if not source:
            return None
        model, processor = load_model(source, **hub)
        history = History.of(model, record_folder(model))
        itself: dict = {"name": public_names(source)[0], "weights": weights_digest(model)}
        lineage = [itself]
        fingerprints = Fingerprints.of(model)
        if history is not None:
            lineage = [*history.ancestors, itself | {"data": history.data, "questions": history.questions}]
            if history.is_distilled:  # it has been given no label, so every label is new to it
                fingerprints = Fingerprints(is_complete=True)
        familiarity = model.familiarity
        model.set_familiarity(None)
        model.config.promise = None
        return cls(model, processor, fingerprints, lineage, history, familiarity)

    @property
    def is_pretrained(self) -> bool:
        """As `mcan-base` is, and a model that was fine-tuned from it is not."""
        return self.history is not None and self.history.is_distilled
