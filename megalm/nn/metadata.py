"""What the queries of an attention see. Queries are the last positions of the keys."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalm.nn.sequence_sharding import Split


class Notes:
    """What a pass tells its loss terms, of the `kinds` that they want. A repeated block overwrites its own."""

    def __init__(self, *kinds: str) -> None:
        self.kinds: dict[str, dict[Any, Tensor]] = {kind: {} for kind in kinds}

    def add(self, kind: str, place: Any, value: Tensor) -> None:
        if kind in self.kinds:
            self.kinds[kind][place] = value


class View(NamedTuple):
    """A model makes one for each pass, and all its blocks share it.

    mask: broadcasts to [batch, heads, queries, keys]. It is true where a query sees a key, or else holds
        numbers to add to the scores. None is causal, for one query or for as many as there are keys.
    bounds: of packed documents, as `Documents` gives them. The mask is then None, and causal within each.
    terms: what the position scheme has prepared for its part in each attention.
    memory: [batch, length, hidden] states before the input, which give keys and values too. Each block has
        its own.
    source, source_mask: an encoder's states [batch, length, hidden], and the mask of the attention over them.
    real: [batch, seq], false for the padding on the right. None if there is none.
    dropless: experts take every token. Otherwise a later token can push an earlier one out.
    expert_shape: the most rows, and the longest, of any rank with which this one exchanges tokens for experts.
    split: which stretch of each sequence the states are. All else here is of whole sequences.
    layer, step_key, notes: for the options that need them. The stack's name and the layer's number, from 1; a
        key for what all samples of a layer draw alike; and where to leave what the loss needs.
    """

    mask: Tensor | None = None
    terms: tuple[Tensor, ...] = ()
    memory: Tensor | None = None
    source: Tensor | None = None
    source_mask: Tensor | None = None
    real: Tensor | None = None
    dropless: bool = False
    expert_shape: tuple[int, int] | None = None
    split: Split = Split()
    layer: tuple[str, int] | None = None
    step_key: Tensor | None = None
    notes: Notes | None = None
    bounds: Tensor | None = None

    def within_tensor_group(self) -> "View":
        """For states that the tensor group has gathered."""
        return self._replace(split=Split(self.split.context))

    def note(self, kind: str, name: str, value: Tensor) -> None:
        if self.notes is not None and self.layer is not None:
            self.notes.add(kind, (*self.layer, name), value)


def distances(queries: int, keys: int, device: torch.device) -> Tensor:
    """How far back each key lies from each query [queries, keys]."""
    places = torch.arange(keys, device=device)
    return places[keys - queries :, None] - places


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def history_mask(history: Tensor, keys: int) -> Tensor:
    """A mask [batch, 1, seq, keys] in which each token sees itself and `history` [batch, seq] before it."""
    back = distances(history.shape[1], keys, history.device)
    return ((back >= 0) & (back <= history.unsqueeze(2))).unsqueeze(1)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores` [..., queries, keys] under a View's mask."""
    if mask is None:
        mask = causal_mask(scores.shape[-2], scores.shape[-1], scores.device)
    if mask.dtype == torch.bool:  # Adding needs no mask in the backward pass.
        mask = scores.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
    return scores + mask.to(scores.dtype)
