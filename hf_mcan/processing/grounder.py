"""The second expert: a frozen, pretrained VQA model that gives a log-probability to each answer of a list."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .encoder import ImageEncoder
from .errors import InputError
from .networks import grid_features
from .packing import with_packed_weights
from .regions import Regions, boxes_with_whole

DEFAULT_GROUNDER = "Salesforce/blip-vqa-base"
IMAGE_SIZE = 224  # a third of the work of BLIP's own 384
BATCH_SIZE = 32
# How many prefixes are decoded. Choices often start alike, so a question with few answers to choose from gets more.
PREFIXES, PREFIXES_OF_CHOICES, MOST_CHOICES = 4, 12, 1000


@dataclass(eq=False)
class Grounder(ImageEncoder):
    """It is pinned, saved and found again as an image encoder is.

    Args:
        whole_answers: If not, as in models of format 1, an answer's score is the log-odds of its first token.
        gives_state: The mean of the question's states follows the scores, for a probe.
        prefixes: How many are decoded for an open question, the empty one among them.
    """

    whole_answers: bool = False
    gives_state: bool = False
    prefixes: int = PREFIXES_OF_CHOICES
    _last_tree: tuple[tuple, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_name(
        cls, name: str | PathLike, grid: int | None = None, image_size: int | None = IMAGE_SIZE, **hub: Any
    ) -> Self:
        grounder = super().from_name(name, grid, image_size, **hub)
        if grounder.backbone.grounder is None:
            raise InputError(f"{name} is a {grounder.model_type} model, which cannot answer questions.")
        return replace(grounder, whole_answers=True, prefixes=PREFIXES)

    @property
    def identity(self) -> str:
        name = f"a local {self.model_type} model" if self.is_local else self.name
        return f"{name}@{self.revision[:16]} ({self.image_size} px{self.rounding})"

    @property
    def network(self) -> Any:
        if self._network is None:
            name, hub = self.source()
            assert self.backbone.grounder is not None
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                network = self.backbone.grounder(name, self.dtype, **hub)
                self._network = with_packed_weights(network.eval().to(self._device), self.runs_in_int8)
        return self._network

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_tree": None}

    def has_tower_of(self, encoder: ImageEncoder | None) -> bool:
        """If so, one pass over a picture serves both."""
        if encoder is None or encoder.tuned_blocks:
            return False
        return all(getattr(self, name) == getattr(encoder, name) for name in ("revision", "image_size", "rounding"))

    @torch.inference_mode()
    def encode_images(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """The tower's states, for `resize`d pictures."""
        batches = torch.from_numpy(np.stack(pixels)).split(self.batch_size)
        return torch.cat([self.network.encode_images(self.normalizer(one).to(self._device)) for one in batches])

    def regions(self, images: Tensor, encoder: Any) -> list[Regions]:
        """What an encoder with this tower gives for the encoded images."""
        grid, features = encoder.grid, grid_features(images.float(), 1, None, encoder.grid)
        return [Regions(one, boxes_with_whole(grid), (grid, grid), encoder.identity) for one in features]

    @torch.inference_mode()
    def encode_questions(self, images: Tensor, questions: Sequence[str]) -> list[np.ndarray]:
        """Each question's (words, width) states. The encoded images take equal parts of the questions in turn."""
        size, found = BATCH_SIZE if len(images) == 1 else len(questions), []
        for start in range(0, len(questions), size):
            input_ids, mask = self.network.tokenize(questions[start : start + size])
            states = self.network.encode_questions(images.to(self._device, self.dtype), input_ids, mask)
            found += [
                own[:length] for own, length in zip(states.float().cpu().numpy(), mask.sum(1).tolist(), strict=True)
            ]
        return found

    @torch.inference_mode()
    def score(self, states: Sequence[np.ndarray], answers: Sequence[str], offered: Tensor | None = None) -> np.ndarray:
        """(questions, answers) log-probabilities. `offered` marks the answers that matter for each question."""
        if (last := self._last_tree) is None or last[0] != tuple(answers):
            last = self._last_tree = tuple(answers), self.network.answer_tree(answers, self.whole_answers)
        offered = torch.ones(len(states), len(answers), dtype=torch.bool) if offered is None else offered.cpu()
        scores, tree = np.empty(offered.shape, np.float32), last[1].to(self._device)
        counts = np.array([self.prefixes_among(one) for one in offered.sum(1).tolist()])
        for count in set(counts.tolist()):
            alike = np.flatnonzero(counts == count).tolist()
            for start in range(0, len(alike), BATCH_SIZE):
                rows = alike[start : start + BATCH_SIZE]
                asked = self.padded([states[row] for row in rows])
                wanted = None if offered[rows].all() else offered[rows].to(self._device)
                scores[rows] = self.network.score(*asked, tree, count, wanted).cpu().numpy()
        return scores

    def prefixes_among(self, answers: int) -> int:
        return self.prefixes if answers > MOST_CHOICES else PREFIXES_OF_CHOICES

    def with_state(self, scores: np.ndarray, states: Sequence[np.ndarray]) -> np.ndarray:
        """The model's `grounded_feats`."""
        return np.hstack([scores, [one.mean(0) for one in states]]) if self.gives_state else scores

    def padded(self, states: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Questions' states as a batch, with its mask."""
        rows = [torch.tensor(one, device=self._device) for one in states]
        return pad_sequence(rows, True), pad_sequence([one.new_ones(len(one), dtype=torch.long) for one in rows], True)
