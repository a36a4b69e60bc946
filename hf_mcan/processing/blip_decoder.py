"""BLIP-VQA's decoder, which scores answers against a question's states."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .answer_tree import AnswerTree
from .blip import BlipQuestionEncoder, Memory, attend, mask_bias, memory_of, with_fused_attention

MOST_ANSWER_TOKENS = 16


class BlipGrounder(BlipQuestionEncoder):
    model_class = "BlipForQuestionAnswering"

    def __init__(self, name: str, dtype: torch.dtype, **hub: object) -> None:
        super().__init__(name, dtype, **hub)
        self.end = self.model.config.text_config.sep_token_id
        with_fused_attention(self.model.vision_model)

    def answer_tree(self, answers: Sequence[str], whole: bool) -> AnswerTree:
        options = {"truncation": True, "max_length": MOST_ANSWER_TOKENS, "split_special_tokens": True}
        rows = self.tokenizer([one.replace("_", " ") for one in answers], add_special_tokens=False, **options).input_ids
        return AnswerTree(rows, self.start, self.end, whole).to(self.model.device)

    def decoder(self, states: Tensor, mask: Tensor) -> "Decoder":
        return Decoder(self.model.text_decoder, states, mask)

    def score(
        self, states: Tensor, mask: Tensor, tree: AnswerTree, count: int, offered: Tensor | None = None
    ) -> Tensor:
        """The log-probability of each whole answer, (questions, answers).

        One pass scores every first token, and a second carries on the likeliest prefixes, to make `count` in all.
        """
        decode = self.decoder(states, mask)
        nodes = torch.zeros_like(mask[:, :1])
        next_tokens = decode(tree.tokens[nodes], nodes, tree.attention_mask(nodes))
        scores = tree.log_probabilities(nodes, next_tokens)
        if not tree.whole:
            first = scores[:, tree.paths[tree.leaves, 0]]
            return first - (1 - first.exp()).clamp(min=0.01).log()
        if min(count, tree.prefixes) > 1:
            nodes = tree.likeliest(scores, count, offered)  # the start comes first
            later = decode(tree.tokens[nodes[:, 1:]], tree.depths[nodes[:, 1:]], tree.attention_mask(nodes)[:, 1:])
            scores = tree.log_probabilities(nodes, torch.cat([next_tokens, later], 1))
        return scores[:, tree.leaves]


class Decoder:
    """Reads answers' tokens against some questions' states. Each call goes on from the tokens of the calls before."""

    def __init__(self, decoder: PreTrainedModel, states: Tensor, mask: Tensor) -> None:
        self.decoder = decoder
        self.layers = decoder.bert.encoder.layer
        states = states.to(decoder.dtype)
        self.questions = [memory_of(layer.crossattention, states) for layer in self.layers]
        self.padding = mask_bias(mask[:, None], states.dtype)
        self.earlier: dict[int, Memory] = {}

    def __call__(self, tokens: Tensor, positions: Tensor, attends: Tensor) -> Tensor:
        """The log-probability of each token that may follow each of `tokens`: (questions, n, vocabulary).

        `attends` is (questions, n, the earlier tokens and these).
        """
        hidden = self.decoder.bert.embeddings(tokens, positions)
        bias = mask_bias(attends, hidden.dtype)
        for index, layer in enumerate(self.layers):
            keys, values = memory_of(layer.attention, hidden)
            earlier = self.earlier.get(index)
            if earlier:
                keys = torch.cat([earlier[0], keys], 2)
                values = torch.cat([earlier[1], values], 2)
            self.earlier[index] = keys, values
            hidden = attend(layer.attention, hidden, (keys, values), bias)
            hidden = attend(layer.crossattention, hidden, self.questions[index], self.padding)
            hidden = layer.feed_forward_chunk(hidden)
        return self.decoder.cls(hidden).float().log_softmax(-1)
