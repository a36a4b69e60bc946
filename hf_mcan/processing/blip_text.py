"""BLIP's text layers, run with keys and values that are made once and shared."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Memory = tuple[Tensor, Tensor]  # keys and values, each (batch, heads, items, width)


def encode(encoder: Any, words: Tensor, attends: Tensor, images: Tensor) -> Tensor:
    """Each image in turn has an equal part of the rows of `words`. `attends` is (rows, 1 or words, words)."""
    bias = _bias(attends, words.dtype)
    for layer in encoder.layer:
        words = _attend(layer.attention, words, _memory(layer.attention, words), bias)
        by_picture = words.reshape(images.shape[0], -1, words.shape[2])  # (pictures, their words, width)
        by_picture = _attend(layer.crossattention, by_picture, _memory(layer.crossattention, images))
        words = layer.feed_forward_chunk(by_picture.reshape(words.shape))
    return words


class Decoder:
    """Reads answers' tokens against some questions' states. Each call goes on from the tokens of the calls before."""

    def __init__(self, decoder: Any, states: Tensor, mask: Tensor) -> None:
        self.decoder, self.layers, states = decoder, decoder.bert.encoder.layer, states.to(decoder.dtype)
        self.questions = [_memory(layer.crossattention, states) for layer in self.layers]
        self.padding = _bias(mask[:, None], states.dtype)
        self.earlier: dict[int, Memory] = {}

    def __call__(self, tokens: Tensor, positions: Tensor, attends: Tensor) -> Tensor:
        """The log-probability of each token that may follow each of `tokens`: (questions, n, vocabulary).

        `attends` is (questions, n, the earlier tokens and these).
        """
        hidden = self.decoder.bert.embeddings(tokens, positions)
        bias = _bias(attends, hidden.dtype)
        for index, layer in enumerate(self.layers):
            keys, values = _memory(layer.attention, hidden)
            if earlier := self.earlier.get(index):
                keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
            self.earlier[index] = keys, values
            hidden = _attend(layer.attention, hidden, (keys, values), bias)
            hidden = _attend(layer.crossattention, hidden, self.questions[index], self.padding)
            hidden = layer.feed_forward_chunk(hidden)
        return self.decoder.cls(hidden).float().log_softmax(-1)


def _attend(block: Any, hidden: Tensor, memory: Memory, bias: Tensor | None = None) -> Tensor:
    attended = F.scaled_dot_product_attention(_heads(block, block.self.query(hidden)), *memory, bias)
    return block.output(attended.transpose(1, 2).flatten(2), hidden)


def _memory(block: Any, states: Tensor) -> Memory:
    return _heads(block, block.self.key(states)), _heads(block, block.self.value(states))


def _heads(block: Any, states: Tensor) -> Tensor:
    return states.unflatten(2, (block.self.num_attention_heads, -1)).transpose(1, 2)  # (batch, heads, items, width)


def _bias(attends: Tensor, dtype: torch.dtype) -> Tensor:
    return ((attends[:, None] == 0) * -1e4).to(dtype)
