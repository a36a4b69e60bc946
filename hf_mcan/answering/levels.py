"""Attention as a reader wants to see it: on the words as they were written, and on places in the picture."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ..processing.regions import Regions, grid_boxes

Written = list[tuple[str, list[int]]]  # each word, and the places of its tokens


@dataclass
class Level:
    """
    Args:
        words: Each word with the weight on its tokens. The tokenizer's own marks are left out.
        regions: The weight on each region.
        heat: For a grid, (rows, columns). Where it is finer than the model's, each cell keeps its own weight, which its
            parts share as the same attention would weigh them.
    """

    words: list[tuple[str, float]]
    regions: np.ndarray
    heat: np.ndarray | None

    @classmethod
    def of(
        cls,
        written: Written,
        on_words: np.ndarray,
        regions: Regions,
        on_regions: np.ndarray,
        on_parts: np.ndarray | None,
    ) -> Self:
        """From (glimpses, items) weights."""
        words, weights, heat = (
            [(text, float(on_words.mean(0)[places].sum())) for text, places in written],
            on_regions.mean(0),
            None,
        )
        if regions.grid is not None:
            rows, columns = regions.grid
            heat = np.pad(weights, (0, rows * columns))[: rows * columns].reshape(rows, columns)
            if on_parts is not None:
                side = math.isqrt(on_parts.shape[1])
                parts = on_parts.mean(0).reshape(rows, side // rows, columns, side // columns) + 1e-12
                heat = (heat[:, None, :, None] * parts / parts.sum((1, 3), keepdims=True)).reshape(side, side)
        return cls(words, weights, heat)


def weights_on_parts(model: Any, inputs: Any, regions: Regions) -> np.ndarray | None:
    """(glimpses, parts), from asking again with the finer grid in the cells' place."""
    if (parts := getattr(regions, "parts", None)) is None or model.config.blind:
        return None
    boxes = grid_boxes(side := math.isqrt(len(parts)), side)
    features, places = (torch.tensor(one[None], device=model.device) for one in (parts, boxes))
    output = model.model(
        inputs.input_ids, inputs.attention_mask, features, None, places, output_attentions=True, return_dict=True
    )
    return output.visual_weights[0].float().cpu().numpy() if output.visual_weights.shape[-1] == len(parts) else None


def written_words(tokenizer: Any, question: str, tokens: int) -> Written:
    encoded = tokenizer(question, truncation=True, max_length=tokens, split_special_tokens=True)
    if not encoded.is_fast:
        pieces = enumerate(tokenizer.convert_ids_to_tokens(encoded.input_ids))
        return [(piece.lstrip("▁"), [place]) for place, piece in pieces if piece not in tokenizer.all_special_tokens]
    words: list[tuple[int, list[int]]] = []
    for place, word in enumerate(encoded.word_ids()):
        if word is None:
            continue
        start, end = encoded.token_to_chars(place)
        is_wide = any(
            unicodedata.name(letter, "").startswith("CJK") for letter in question[start:end]
        )  # no spaces to go by
        if words and words[-1][0] == word and not is_wide:
            words[-1][1].append(place)
        else:
            words.append((word, [place]))
    spans = (
        (encoded.token_to_chars(places[0]).start, encoded.token_to_chars(places[-1]).end, places) for _, places in words
    )
    return [(text, places) for start, end, places in spans if (text := question[start:end].strip())]
