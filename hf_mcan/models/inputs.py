"""A batch as a family's `fuse` gets it."""

from dataclasses import dataclass

from torch import Tensor

from .refusals import ModelInputError
from .rows import Rows


@dataclass
class Inputs:
    """Every question has at least one real word, and every image one real region."""

    word_vectors: Tensor  # (batch, words, word_dim), padded on the right
    words: Rows
    features: Tensor  # (rows, visual_feat_dim)
    regions: Rows
    boxes: Tensor | None  # (images, regions, 4)
    image_index: Tensor | None  # None unless the family sets `shares_images`
    text_hidden_states: list[Tensor] | None = None  # None unless they were asked for
    visual_hidden_states: list[Tensor] | None = None
    last_text: Tensor | None = None  # the rows that were noted last

    def need_boxes(self) -> Tensor:
        if self.boxes is None:
            raise ModelInputError("This model reads boxes, and the regions have none. Pass `visual_pos`.")
        return self.boxes

    def note_text(self, states: Tensor) -> Tensor:
        """Add the words' rows to the hidden states. Go on with the result, so that gradients reach what was noted."""
        self.last_text = _noted(states, self.words, self.text_hidden_states)
        return self.last_text

    def note_visual(self, states: Tensor) -> Tensor:
        return _noted(states, self.regions, self.visual_hidden_states)


def _noted(states: Tensor, rows: Rows, noted: list[Tensor] | None) -> Tensor:
    if noted is None:
        return states
    noted.append(rows.pad(states))
    return rows.pack(noted[-1])
