"""The row layout that every layer works on: one row for each word or region, with no rows for padding."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

# These keep a kernel for each shape that they meet, and packing makes a new one in every batch.
PADDED_DEVICES = {"mps"}
BUCKETS = {"cuda": 16}  # attention pads its items to a multiple of this, so that it meets few shapes


def is_for_onnx() -> bool:
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


class Rows:
    """Moves between a padded batch, (batch, items, ...), and its rows, (rows, ...).

    Under `torch.compile` and on `PADDED_DEVICES` the rows include the padding, so that no shape depends on the data.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask  # (batch, items); True where the item is real
        self.index: Tensor | None = None
        self._biases: dict[torch.dtype, Tensor] = {}
        self.keeps_padding = (torch.compiler.is_compiling() and not is_for_onnx()) or mask.device.type in PADDED_DEVICES
        if not self.keeps_padding:
            index = mask.flatten().nonzero()[:, 0]
            if is_for_onnx() or len(index) < mask.numel():
                self.index = index

    @cached_property
    def counts(self) -> list[int]:
        return self.mask.sum(1).tolist()

    @cached_property
    def _slots(self) -> Tensor:
        """For each item, its row counted from 1, or 0 for padding."""
        real = self.mask.flatten().long()
        return real.cumsum(0) * real

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index)

    def pad(self, rows: Tensor) -> Tensor:
        """Lay (rows, width) out as (batch, items, width), with zeros for padding."""
        batch, items = self.mask.shape
        if is_for_onnx():  # ONNX Runtime gathers several times faster than it scatters
            return F.pad(rows, (0, 0, 1, 0)).index_select(0, self._slots).view(batch, items, rows.shape[-1])
        if self.index is not None:
            padded = rows.new_zeros(batch * items, rows.shape[-1])
            padded[self.index] = rows
            return padded.view(batch, items, rows.shape[-1])
        padded = rows.reshape(batch, items, rows.shape[-1])
        return padded * self.mask[..., None] if self.keeps_padding else padded

    def bucketed(self) -> "Rows":
        """The same rows, in a batch of a rounder size."""
        is_free = self.keeps_padding or self.mask.device.type not in BUCKETS
        return self if is_free else self._in_bucket

    @cached_property
    def _in_bucket(self) -> "Rows":
        return Rows(F.pad(self.mask, (0, -self.mask.shape[1] % BUCKETS[self.mask.device.type])))

    def for_attention(self, rows: Tensor) -> Tensor:
        """`pad` in one operation, for a reader that masks the padding: it repeats the row before."""
        return rows if self.index is None else rows.index_select(0, self._sources)

    @cached_property
    def _sources(self) -> Tensor:
        return (self.mask.flatten().long().cumsum(0) - 1).clamp(min=0)

    def bias(self, dtype: torch.dtype) -> Tensor:
        """The mask as attention adds it, (batch, 1, 1, items), made once for all the layers."""
        if dtype not in self._biases:
            zeros = torch.zeros_like(self.mask, dtype=dtype)
            self._biases[dtype] = zeros.masked_fill(~self.mask, torch.finfo(dtype).min)[:, None, None]
        return self._biases[dtype]

    def spread(self, per_example: Tensor) -> Tensor:
        """Give each row the vector of its example: (batch, width) to (rows, width)."""
        owners = torch.arange(self.mask.shape[0], device=self.mask.device)[:, None].expand_as(self.mask)
        return per_example.index_select(0, self.pack(owners))

    def softmax(self, scores: Tensor) -> Tensor:
        """Turn (rows, glimpses) scores into (batch, glimpses, items) weights over each example's real items."""
        return masked_softmax(self.pad(scores).transpose(1, 2), self.mask[:, None])

    def select(self, rows: Tensor, examples: Tensor | None) -> tuple[Tensor, "Rows"]:
        """Repeat or reorder whole examples."""
        if examples is None:
            return rows, self
        selected = Rows(self.mask[examples])
        return selected.pack(self.pad(rows)[examples]), selected


def masked_softmax(scores: Tensor, keep: Tensor) -> Tensor:
    # The type's own minimum neither overflows in fp16 nor gives NaN, as -1e9 and -inf do.
    return scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1)
