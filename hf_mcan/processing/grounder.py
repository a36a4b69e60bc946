"""A pretrained VQA model with its decoder, which gives a log-probability to each answer of a list.

It is a teacher. The ensembles of formats 1 and 5 also answer with one, and call it their grounder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .question_encoder import BATCH_SIZE, QuestionEncoder

# How many prefixes are decoded. Choices often start alike, so a question with few answers to choose from gets more.
PREFIXES, PREFIXES_OF_CHOICES, MOST_CHOICES = 4, 12, 1000


@dataclass(eq=False)
class Grounder(QuestionEncoder):
    """
    Args:
        whole_answers: If not, an answer's score is the log-odds of its first token.
        gives_state: The mean of the question's states follows the scores, for a probe.
        prefixes: How many are decoded for an open question, the empty one among them.
    """

    saved_as: ClassVar[str] = "grounder"

    whole_answers: bool = True
    gives_state: bool = False
    prefixes: int = PREFIXES
    _last_tree: tuple[tuple, Any] | None = field(default=None, repr=False)

    @classmethod
    def stored(cls, settings: dict[str, Any]) -> "Grounder":
        """Format 1 lacks two of the settings."""
        oldest: dict[str, Any] = {"whole_answers": False, "prefixes": PREFIXES_OF_CHOICES}
        return cls(**oldest | settings)

    @property
    def network_class(self) -> Any:
        return self.backbone.grounder

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_tree": None}

    def model_inputs(
        self, states: Sequence[np.ndarray], words: int, answers: Sequence[str], offered: Tensor | None
    ) -> dict[str, np.ndarray]:
        return {"grounded_feats": self.with_state(self.score(states, answers, offered), states)}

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
