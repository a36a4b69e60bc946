"""Multi-head attention on rows."""

from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import dropout as drop
from .rows import Rows, masked_softmax


def attend(
    query: Tensor, key_value: Tensor, queries: Rows, keys: Rows, heads: int, dropout: float, keep_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the attended rows and, if asked, the (batch, heads, queries, keys) weights."""
    query = _split_heads(queries.pad(query), heads)
    key, value = (_split_heads(half, heads) for half in keys.pad(key_value).chunk(2, -1))
    keep = keys.mask[:, None, None]
    if keep_weights or (dropout and query.is_cpu):  # on a CPU, the fused kernel has no dropout
        weights = masked_softmax(query @ key.transpose(2, 3) * query.shape[-1] ** -0.5, keep)
        attended = drop(weights, dropout) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, keep, dropout)
    rows = queries.pack(attended.transpose(1, 2).flatten(2))
    return rows, weights * queries.mask[:, None, :, None] if keep_weights else None


def _split_heads(states: Tensor, heads: int) -> Tensor:
    return states.view(states.shape[0], states.shape[1], heads, -1).transpose(1, 2)  # (batch, heads, items, head)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(self, states: Tensor, rows: Rows, keep_weights: bool = False) -> tuple[Tensor, Tensor | None]:
        width = self.o_proj.in_features
        query, key_value = self.qkv_proj(states).split([width, 2 * width], -1)
        dropout = self.dropout if self.training else 0.0
        attended, weights = attend(query, key_value, rows, rows, self.heads, dropout, keep_weights)
        return self.o_proj(attended), weights


class GuidedAttention(nn.Module):
    """Each region attends to the words of the question."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.q_proj = nn.Linear(width, width)
        self.kv_proj = nn.Linear(width, 2 * width)
        self.o_proj = nn.Linear(width, width)

    def forward(
        self, states: Tensor, rows: Rows, guide: Tensor, guide_rows: Rows, keep_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        dropout = self.dropout if self.training else 0.0
        attended, weights = attend(
            self.q_proj(states), self.kv_proj(guide), rows, guide_rows, self.heads, dropout, keep_weights
        )
        return self.o_proj(attended), weights
