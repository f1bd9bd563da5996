"""The one description of an attention mask. The queries are always the last positions of the keys."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Documents(NamedTuple):
    """The documents that are packed into each row of a batch.

    starts: [batch, slots], the position at which each document begins. Unused slots hold `length`.
    cu_seqlens: the same for flash attention, with the rows laid end to end. See `with_cu_seqlens`.
    """

    starts: Tensor
    length: int
    cu_seqlens: Tensor | None = None

    def to_dense(self) -> Tensor:
        """A mask [batch, 1, seq, seq] that is causal within each document."""
        positions = torch.arange(self.length, device=self.starts.device).repeat(len(self.starts), 1)
        document_ids = torch.searchsorted(self.starts, positions, right=True)
        return (document_ids.unsqueeze(2) == document_ids.unsqueeze(1)).tril().unsqueeze(1)

    def history(self) -> Tensor:
        """How many tokens of its document come before each token, as [batch, seq]."""
        positions = torch.arange(self.length, device=self.starts.device).repeat(len(self.starts), 1)
        return positions - self.starts.gather(1, torch.searchsorted(self.starts, positions, right=True) - 1)

    def with_cu_seqlens(self) -> "Documents":
        batch = len(self.starts)
        row_offsets = torch.arange(batch, device=self.starts.device).unsqueeze(1) * self.length
        cu_seqlens = F.pad((self.starts + row_offsets).flatten(), (0, 1), value=batch * self.length)
        return self._replace(cu_seqlens=cu_seqlens.int())


class AttentionMask(NamedTuple):
    """Which keys each query sees. With no field set, attention is causal.

    dense: takes the place of the causal mask, and broadcasts to [batch, heads, queries, keys]. It is either boolean,
        and true where a query sees a key, or a bias that is added to the scores.
    documents: a query sees only its own document.
    window: a query sees at most this many keys, counting itself.

    A kernel either takes `to_dense`, which covers every field, or checks `uses_only` for the fields that it knows.
    """

    dense: Tensor | None = None
    documents: Documents | None = None
    window: int | None = None

    def uses_only(self, *fields: str) -> bool:
        """Whether every other field is unset, so that a kernel which honours these honours the whole mask."""
        return all(name in fields or getattr(self, name) is None for name in self._fields)

    def to_dense(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """The whole mask as one boolean or additive tensor, or None if it is simply causal."""
        dense, documents, window = self  # A new field fails here until it is handled below.
        if documents is not None:
            dense = _restrict(dense, documents.to_dense())
        if window is not None and keys > window:
            dense = causal_mask(queries, keys, device) if dense is None else dense
            dense = _restrict(dense, distances(queries, keys, device) < window)
        return dense

    def apply(self, scores: Tensor) -> Tensor:
        """Add any bias to `scores` [..., queries, keys], and set those of hidden keys to -inf."""
        queries, keys = scores.shape[-2:]
        dense = self.to_dense(queries, keys, scores.device)
        if dense is None:
            dense = causal_mask(queries, keys, scores.device)
        if dense.dtype == torch.bool:  # An addition saves nothing for the backward pass, unlike masked_fill.
            dense = scores.new_zeros(dense.shape).masked_fill_(~dense, -math.inf)
        return scores + dense.to(scores.dtype)


def _restrict(dense: Tensor | None, visible: Tensor) -> Tensor:
    if dense is None:
        return visible
    return dense & visible if dense.dtype == torch.bool else dense.where(visible, -math.inf)


def distances(queries: int, keys: int, device: torch.device) -> Tensor:
    """How far back each key lies from each query, as [queries, keys]."""
    positions = torch.arange(keys, device=device)
    return positions[keys - queries :, None] - positions


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def history_mask(history: Tensor, keys: int) -> Tensor:
    """A mask [batch, 1, seq, keys] in which each token sees itself and the `history` [batch, seq] keys before it."""
    distance = distances(history.shape[1], keys, history.device)
    return ((distance >= 0) & (distance <= history.unsqueeze(2))).unsqueeze(1)


def history_of(mask: Tensor | Documents | None) -> Tensor | None:
    """How many earlier tokens each token sees under a causal mask, as [batch or 1, seq]. None stays None."""
    if isinstance(mask, Tensor):
        return mask.sum(-1).reshape(-1, mask.shape[-2]) - 1
    return None if mask is None else mask.history()
