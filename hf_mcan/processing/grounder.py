"""A pretrained VQA model with its decoder, which gives a log-probability to each answer of a list.

It is a teacher. A stored ensemble also answers with one, which it calls its grounder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .blip_decoder import BlipGrounder
from .encoder import register_kind
from .question_encoder import BATCH_SIZE, QuestionEncoder, QuestionNetwork

# How many prefixes are decoded. Choices often start alike, so a question with few answers to choose from gets more.
PREFIXES = 4
PREFIXES_OF_CHOICES = 12
MOST_CHOICES = 1000


@dataclass(eq=False, kw_only=True)
class Grounder(QuestionEncoder):
    """
    Args:
        whole_answers: If not, an answer's score is the log-odds of its first token.
        gives_state: The mean of the question's states follows the scores, for a probe.
        prefixes: How many are decoded for an open question, the empty one among them.
    """

    kind: ClassVar[str] = "grounder"

    whole_answers: bool = True
    gives_state: bool = False
    prefixes: int = PREFIXES

    @staticmethod
    def networks() -> dict[str, type[QuestionNetwork]]:
        return {"blip": BlipGrounder}

    def question_inputs(
        self, states: list[np.ndarray], answers: Sequence[str], offered: Tensor | None
    ) -> list[np.ndarray]:
        return list(map(self.with_state, self.score(states, answers, offered), states))

    def with_state(self, scores: np.ndarray, states: np.ndarray) -> np.ndarray:
        """One question's row of `grounded_feats`."""
        return np.concatenate([scores, states.mean(0)]) if self.gives_state else scores

    def batch(self, inputs: Sequence[np.ndarray], words: int, dtype: type | None) -> dict[str, np.ndarray]:
        return {"grounded_feats": np.stack(inputs, dtype=dtype)}

    @torch.inference_mode()
    def score(self, states: Sequence[np.ndarray], answers: Sequence[str], offered: Tensor | None = None) -> np.ndarray:
        """(questions, answers) log-probabilities. `offered` marks the answers that matter for each question."""
        if self._loaded.get("answers") != tuple(answers):
            self._loaded |= {"answers": tuple(answers), "tree": self.network.answer_tree(answers, self.whole_answers)}
        tree = self._loaded["tree"]
        offered = torch.ones(len(states), len(answers), dtype=torch.bool) if offered is None else offered.cpu()
        scores = np.empty(offered.shape, np.float32)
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

    def padded(self, states: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Questions' states as a batch, with its mask."""
        rows = [torch.tensor(one, device=self._device) for one in states]
        return pad_sequence(rows, True), pad_sequence([one.new_ones(len(one), dtype=torch.long) for one in rows], True)


register_kind(Grounder)
