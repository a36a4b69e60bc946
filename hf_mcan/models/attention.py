"""Multi-head attention on rows. `choose_path` picks the way, and benchmarks/attention.py measures each."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .layers import Rows, dropout, is_for_onnx

WIDE = 256
MANY_ITEMS = 16  # for each example, on average


@dataclass(frozen=True)
class AttentionOptions:
    """`implementation` is the model's `attn_implementation`."""

    implementation: str = "sdpa"
    keep_weights: bool = False


DEFAULT_OPTIONS = AttentionOptions()


def shape_free_kernels(states: Tensor) -> AbstractContextManager:
    """Keeps attention from cuDNN, which takes about 0.4 s to plan each new shape."""
    if not states.is_cuda or torch.compiler.is_compiling():
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def choose_path(states: Tensor, rows: Rows, options: AttentionOptions) -> Literal["padded", "one by one"]:
    """On a CPU a wide layer goes through the examples one by one, which costs less than attending to their padding."""
    if options != DEFAULT_OPTIONS or rows.keeps_padding or is_for_onnx() or not states.is_cpu:
        return "padded"
    return "one by one" if states.shape[1] >= WIDE and len(states) >= MANY_ITEMS * len(rows.mask) else "padded"


class Attention(nn.Module):
    """What self-attention and guided attention share. Both return the attended rows and, if asked, the weights."""

    is_causal = False

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.heads = heads
        self.dropout = dropout

    @property
    def rate(self) -> float:
        return self.dropout if self.training else 0.0

    def attend(
        self, query: Tensor, key_value: Tensor | None, queries: Rows, keys: Rows, options: AttentionOptions
    ) -> tuple[Tensor, Tensor | None]:
        """From rows of queries, and of keys beside values. With none of those, the first has all three side by side.

        The weights are (batch, heads, queries, keys).
        """
        if not options.keep_weights:
            queries = queries.bucketed()
            keys = keys.bucketed()
        others = () if key_value is None else self._split_heads(key_value, keys)
        query, key, value = *self._split_heads(query, queries), *others
        bias = keys.bias(query.dtype)
        weights = None
        if options.keep_weights:  # masked before they are used, so that the logits have a gradient with respect to them
            weights = _weights(query, key, bias) * queries.mask[:, None, :, None]
            attended = dropout(weights, self.rate) @ value
        else:
            attended = self._kernel(query, key, value, bias, options.implementation)
        rows = attended.transpose(1, 2).reshape(-1, self.width)
        return rows if queries.index is None else rows.index_select(0, queries.index), weights

    def _kernel(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, implementation: str) -> Tensor:
        if implementation not in ("eager", "sdpa"):  # one that the user gave to `AttentionInterface`
            function = ALL_ATTENTION_FUNCTIONS[implementation]
            scaling = query.shape[-1] ** -0.5
            return function(self, query, key, value, bias, dropout=self.rate, scaling=scaling)[0].transpose(1, 2)
        # On a CPU the fused kernel has no dropout, and a slow backward pass in bf16. Its ONNX form is slow too.
        is_slow = query.is_cpu and self.training and (self.dropout or query.dtype != torch.float32)
        if implementation == "eager" or is_slow or is_for_onnx():
            return dropout(_weights(query, key, bias), self.rate) @ value
        return F.scaled_dot_product_attention(query, key, value, bias, self.rate)

    def _split_heads(self, rows: Tensor, layout: Rows) -> tuple[Tensor, ...]:
        parts = rows.shape[1] // self.width
        split = layout.for_attention(rows).view(*layout.mask.shape, parts, self.heads, self.width // self.heads)
        return split.permute(2, 0, 3, 1, 4).unbind()  # each (batch, heads, items, head)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = query @ key.transpose(2, 3) * int(query.shape[-1]) ** -0.5
    return (scores if bias is None else scores + bias).softmax(-1)


class SelfAttention(Attention):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(
        self, states: Tensor, rows: Rows, options: AttentionOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, Tensor | None]:
        projected = self.qkv_proj(states)
        if choose_path(states, rows, options) == "one by one":
            return self.o_proj(torch.cat([self._attend_one(one) for one in projected.split(rows.counts)])), None
        attended, weights = self.attend(projected, None, rows, rows, options)
        return self.o_proj(attended), weights

    def _attend_one(self, projected: Tensor) -> Tensor:
        query, key, value = projected.view(len(projected), 3, 1, self.heads, -1).permute(1, 2, 3, 0, 4)
        return self._kernel(query, key, value, None, "sdpa").transpose(1, 2).reshape(-1, self.width)


class GuidedAttention(Attention):
    """Each region attends to the words of the question."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.q_proj = nn.Linear(width, width)
        self.kv_proj = nn.Linear(width, 2 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(
        self, states: Tensor, rows: Rows, guide: Tensor, guide_rows: Rows, options: AttentionOptions = DEFAULT_OPTIONS
    ) -> tuple[Tensor, Tensor | None]:
        key_value = self.kv_proj(guide)
        one_by_one = choose_path(states, rows, options) == "one by one" and 2 * len(guide) < len(states)
        if one_by_one and _is_only_weights(self.q_proj) and _is_only_weights(self.o_proj):
            return self._folded(states, rows, key_value, guide_rows), None
        attended, weights = self.attend(self.q_proj(states), key_value, rows, guide_rows, options)
        return self.o_proj(attended), weights

    def _folded(self, states: Tensor, rows: Rows, key_value: Tensor, guide_rows: Rows) -> Tensor:
        """Apply the query and output projections to the few words, and not to the many regions."""
        heads = self.heads
        size = self.width // self.heads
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
            outputs.append(torch.addmm(self.o_proj.bias, dropout(weights, self.rate).T, values))
        return torch.cat(outputs)


def _is_only_weights(layer: nn.Module) -> bool:
    """Folding reads a layer's weights without calling it, which would bypass a hook, an adapter or a quantiser."""
    everywhere = vars(nn.modules.module)
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    has_hooks = any(getattr(layer, kind) or everywhere[f"_global{kind}"] for kind in kinds)
    return type(layer) is nn.Linear and "forward" not in vars(layer) and not has_hooks
