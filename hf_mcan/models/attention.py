"""Multi-head attention on rows.

On a GPU, and for narrow layers, it pads the rows and calls one kernel. On a CPU a wide layer goes through the examples
one by one, which costs less than laying out their padding and attending to it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import dropout
from .rows import Rows, masked_softmax

WIDE = 256
MANY_ITEMS = 16  # for each example, on average


def attend(
    projected: Iterable[Tensor], queries: Rows, keys: Rows, heads: int, rate: float, keep_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """From the rows of the query, key and value: the attended rows and, if asked, the weights.

    The weights are (batch, heads, queries, keys), and `rate` is their dropout's.
    """
    layouts = zip(projected, (queries, keys, keys), strict=True)
    query, key, value = (_split_heads(layout.pad(rows), heads) for rows, layout in layouts)
    keep = keys.mask[:, None, None]
    # On a CPU the fused kernel has no dropout, and its ONNX form is slower than this.
    if keep_weights or (rate and query.is_cpu) or torch.jit.is_tracing():
        weights = masked_softmax(query @ key.transpose(2, 3) * int(query.shape[-1]) ** -0.5, keep)
        attended = dropout(weights, rate) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, keep, rate)
    rows = queries.pack(attended.transpose(1, 2).flatten(2))
    return rows, weights * queries.mask[:, None, :, None] if keep_weights else None


def _split_heads(states: Tensor, heads: int) -> Tensor:
    return states.view(states.shape[0], states.shape[1], heads, -1).transpose(1, 2)  # (batch, heads, items, head)


def _goes_one_by_one(states: Tensor, rows: Rows) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return states.is_cpu and states.shape[1] >= WIDE and len(states) >= MANY_ITEMS * len(rows.mask)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.width, self.heads, self.dropout = width, heads, dropout
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(self, states: Tensor, rows: Rows, keep_weights: bool = False) -> tuple[Tensor, Tensor | None]:
        rate = self.dropout if self.training else 0.0
        projected = self.qkv_proj(states)
        if not keep_weights and _goes_one_by_one(states, rows):
            return self.o_proj(torch.cat([self._attend_one(one, rate) for one in projected.split(rows.counts)])), None
        attended, weights = attend(projected.split(self.width, -1), rows, rows, self.heads, rate, keep_weights)
        return self.o_proj(attended), weights

    def _attend_one(self, projected: Tensor, rate: float) -> Tensor:
        query, key, value = projected.view(len(projected), 3, 1, self.heads, -1).permute(1, 2, 3, 0, 4)
        if rate:
            attended = dropout((query @ key.mT * query.shape[-1] ** -0.5).softmax(-1), rate) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        return attended.transpose(1, 2).reshape(-1, self.width)


class GuidedAttention(nn.Module):
    """Each region attends to the words of the question."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.width, self.heads, self.dropout = width, heads, dropout
        self.q_proj = nn.Linear(width, width)
        self.kv_proj = nn.Linear(width, 2 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(
        self, states: Tensor, rows: Rows, guide: Tensor, guide_rows: Rows, keep_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        rate = self.dropout if self.training else 0.0
        key_value = self.kv_proj(guide)
        # Folding reads the weights, and so would bypass an adapter or a quantised layer that stands in for them.
        can_fold = not keep_weights and type(self.q_proj) is type(self.o_proj) is nn.Linear
        if can_fold and _goes_one_by_one(states, rows) and 2 * len(guide) < len(states):
            return self._folded(states, rows, key_value, guide_rows, rate), None
        projected = self.q_proj(states), *key_value.split(self.width, -1)
        attended, weights = attend(projected, rows, guide_rows, self.heads, rate, keep_weights)
        return self.o_proj(attended), weights

    def _folded(self, states: Tensor, rows: Rows, key_value: Tensor, guide_rows: Rows, rate: float) -> Tensor:
        """Apply the query and output projections to the few words, and not to the many regions."""
        heads, size = self.heads, self.width // self.heads
        key, value = key_value.view(-1, 2, heads, size).permute(1, 2, 0, 3)  # (heads, words, size)
        key = key * size**-0.5
        folded = (
            key @ self.q_proj.weight.view(heads, size, -1),  # (heads, words, width)
            key @ self.q_proj.bias.view(heads, size, 1),
            value @ self.o_proj.weight.T.view(heads, size, -1),
        )
        examples = (part.transpose(0, 1).flatten(0, 1).split([heads * n for n in guide_rows.counts]) for part in folded)
        outputs = []
        for regions, keys, shifts, values in zip(states.split(rows.counts), *examples, strict=True):
            scores = torch.addmm(shifts, keys, regions.T)  # (words * heads, regions)
            weights = scores.view(-1, heads * len(regions)).softmax(0).view_as(scores)
            outputs.append(torch.addmm(self.o_proj.bias, dropout(weights, rate).T, values))
        return torch.cat(outputs)
