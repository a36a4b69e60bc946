"""A frozen image-text model that reads each question against its picture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .encoder import HALF, ImageEncoder
from .errors import InputError
from .packing import with_packed_weights

DEFAULT_GROUNDER = "Salesforce/blip-vqa-base"
IMAGE_SIZE = 224  # a third of the work of BLIP's own 384
BATCH_SIZE = 64


@dataclass(eq=False)
class Grounder(ImageEncoder):
    """It is pinned, saved and found again as an image encoder is."""

    _last_look: tuple[bytes, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def from_name(cls, name: str | Path, grid: int | None = None, image_size: int | None = IMAGE_SIZE) -> Self:
        grounder = super().from_name(name, grid, image_size)
        if grounder.backbone.grounder is None:
            raise InputError(
                f"{name} is a {grounder.model_type} model, which cannot read a question against a picture."
            )
        return grounder

    @property
    def identity(self) -> str:
        name = f"a local {self.model_type} model" if self.is_local else self.name
        return f"{name}@{self.revision[:16]} ({self.image_size} px{HALF * self.half})"

    @property
    def network(self) -> Any:
        if self._network is None:
            name, hub = self.source()
            assert self.backbone.grounder is not None
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                network = self.backbone.grounder(name, self.dtype, **hub)
                self._network = with_packed_weights(network.eval().to(self._device))
        return self._network

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_look": None}

    def look(self, pixels: np.ndarray) -> Tensor:
        """The states of one `resize`d picture. It is not looked at again if it was the last one."""
        content = pixels.tobytes()
        if (last := self._last_look) is None or last[0] != content:
            last = self._last_look = content, self._look_at([pixels])
        return last[1].to(self._device, self.dtype)

    @torch.inference_mode()
    def _look_at(self, pixels: Sequence[np.ndarray]) -> Tensor:
        return self.network.look(self.normalizer(torch.from_numpy(np.stack(pixels))).to(self._device))

    def read(self, pixels: np.ndarray, questions: Sequence[str]) -> np.ndarray:
        """(questions, width)."""
        seen, network = self.look(pixels), self.network
        batches = (questions[start : start + BATCH_SIZE] for start in range(0, len(questions), BATCH_SIZE))
        with torch.inference_mode():
            return torch.cat([network.read(seen, batch) for batch in batches]).cpu().numpy()

    def pictures_at_once(self, questions: int) -> int:
        """How many to `read_together`, if each has so many questions."""
        return max(1, min(self.batch_size, BATCH_SIZE // questions))

    def read_together(self, pixels: Sequence[np.ndarray], questions: Sequence[Sequence[str]]) -> np.ndarray:
        """(pictures, questions, width), for pictures with equally many questions.

        One picture's few questions would spend most of their time fetching the weights.
        """
        if len(pixels) == 1:
            return self.read(pixels[0], questions[0])[None]
        with torch.inference_mode():
            readings = self.network.read(self._look_at(pixels), [one for own in questions for one in own])
        return readings.unflatten(0, (len(pixels), -1)).cpu().numpy()

    def answer_table(self, answers: Sequence[str]) -> Tensor:
        """(answers, width). A row times a reading is that answer's log-probability."""
        return self.network.answer_table(answers).detach().cpu()

    def likely_answers(self, readings: Tensor, count: int) -> list[str]:
        """Up to `count` short answers, from the first tokens that it favours most over these readings."""
        return self.network.likely_answers(readings.float().to(self._device), count)
