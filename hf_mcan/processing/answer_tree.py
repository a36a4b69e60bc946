"""Answers as a prefix tree of their tokens, so that answers with a common start share a decoder's work."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class AnswerTree(nn.Module):
    """A node is a prefix of some answer, and node 0 is the start token. Each answer ends in a leaf, with `end`.

    Until a prefix is decoded, its probability is divided by `priors`: half to its ending there, if it may, and the
    rest evenly among the tokens that may follow.
    """

    tokens: Tensor
    parents: Tensor
    paths: Tensor  # (nodes, depth): the nodes on the way to each, padded with 0
    priors: Tensor
    leaves: Tensor  # (answers,)

    def __init__(self, answers: Sequence[Sequence[int]], start: int, end: int, whole: bool = True) -> None:
        super().__init__()
        sequences = [(start, *answer, end) for answer in answers]
        nodes: dict[tuple[int, ...], int] = {(start,): 0}
        for sequence in sequences:
            for length in range(2, len(sequence) + 1):
                nodes.setdefault(sequence[:length], len(nodes))
        children = Counter((node[:-1], node[-1] == end) for node in nodes)
        shares = [
            children[node[:-1], node[-1] == end] * (1 + bool(children[node[:-1], node[-1] != end])) for node in nodes
        ]
        depths = range(2, max(map(len, sequences)) + 1)
        tables = {
            "tokens": [node[-1] for node in nodes],
            "parents": [nodes.get(node[:-1], -1) for node in nodes],
            "paths": [[nodes[node[:length]] if length <= len(node) else 0 for length in depths] for node in nodes],
            "priors": [-math.log(share) for share in shares],
            "leaves": [nodes[sequence] for sequence in sequences],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.end = end
        self.whole = whole
        self.prefixes = len(nodes) - len(set(sequences))

    def log_probabilities(self, decoded: Tensor, next_tokens: Tensor) -> Tensor:
        """(questions, nodes), from the (questions, n) decoded nodes and their (questions, n, vocabulary) successors."""
        is_parent = decoded[:, :, None] == self.parents  # (questions, n, nodes)
        steps = torch.where(is_parent.any(1), (next_tokens[:, :, self.tokens] * is_parent).sum(1), self.priors)
        return steps[:, self.paths].sum(-1)

    def likeliest(self, scores: Tensor, count: int, offered: Tensor | None) -> Tensor:
        """(questions, count) prefixes to decode, each with all that lead to it. `offered` is (questions, answers)."""
        scores = (scores - 1e-3 * self.depths).masked_fill(self.tokens == self.end, -math.inf)  # a parent wins a tie
        if offered is not None:
            ways = self.paths[self.leaves] * offered[..., None]  # (questions, answers, depth)
            scores = scores + 1e3 * torch.zeros_like(scores).scatter(1, ways.flatten(1), 1).index_fill(
                1, ways.new_zeros(1), 1
            )
        # Undecoded siblings tie, and ONNX's TopK then takes the first, as only a stable sort does here.
        if torch.onnx.is_in_onnx_export():
            return scores.topk(min(count, self.prefixes)).indices
        return scores.argsort(descending=True, stable=True)[:, : min(count, self.prefixes)]

    @property
    def depths(self) -> Tensor:
        return (self.paths != 0).sum(1)

    def attention_mask(self, nodes: Tensor) -> Tensor:
        """(questions, n, n): a node attends to those on the way to it."""
        return (self.paths[nodes][..., None] == nodes[:, None, None]).any(2) | (nodes == 0)[:, None]
