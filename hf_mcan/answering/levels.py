"""Attention as a reader wants to see it: on the words as they were written, and on places in the picture."""

import unicodedata
from dataclasses import dataclass
from typing import Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..processing.regions import Regions
from .occlusion import boxes_of, painted

Written = list[tuple[str, list[int]]]  # each word, and the places of its tokens


@dataclass
class Level:
    """
    Args:
        words: Each word with the weight on its tokens. The tokenizer's own marks are left out.
        regions: The weight on each region.
        heat: Those weights over the picture, as (rows, columns), if the regions have places.
    """

    words: list[tuple[str, float]]
    regions: np.ndarray
    heat: np.ndarray | None

    @classmethod
    def of(cls, written: Written, on_words: np.ndarray, regions: Regions, on_regions: np.ndarray) -> Self:
        """From (glimpses, items) weights."""
        words = [(text, float(on_words.mean(0)[places].sum())) for text, places in written]
        weights = on_regions.mean(0)
        boxes = boxes_of(regions)
        if regions.grid is not None:
            cells = regions.grid[0] * regions.grid[1]
            return cls(words, weights, np.pad(weights, (0, cells))[:cells].reshape(regions.grid))
        return cls(words, weights, None if boxes is None else painted(boxes[: len(weights)], weights))


def written_words(tokenizer: PreTrainedTokenizerBase, question: str, tokens: int) -> Written:
    encoded = tokenizer(question, truncation=True, max_length=tokens, split_special_tokens=True)
    if not encoded.is_fast:
        pieces = enumerate(tokenizer.convert_ids_to_tokens(encoded.input_ids))
        return [(piece.lstrip("▁"), [place]) for place, piece in pieces if piece not in tokenizer.all_special_tokens]
    words: list[tuple[int, list[int]]] = []
    for place, word in enumerate(encoded.word_ids()):
        if word is None:
            continue
        start, end = encoded.token_to_chars(place)
        is_wide = any(unicodedata.name(one, "").startswith("CJK") for one in question[start:end])  # it has no spaces
        if words and words[-1][0] == word and not is_wide:
            words[-1][1].append(place)
        else:
            words.append((word, [place]))
    spans = (
        (encoded.token_to_chars(places[0]).start, encoded.token_to_chars(places[-1]).end, places) for _, places in words
    )
    return [(text, places) for start, end, places in spans if (text := question[start:end].strip())]
