"""The KV cache: the keys and values of the tokens that a decoder has read.

A cache starts dynamic: it grows, and attention reads only its filled part. `KVCache.to_static` fixes its shapes and
moves its counters to the device, so that a CUDA graph can replay a one-token step.

Position schemes assume that the queries are the last keys, and a static cache keeps that true for them. They see
`capacity` keys, oldest first, of which the unused ones are masked like left padding. `LayerCache.extend` then
reorders the finished mask, with any bias in it, to match the slots of the buffer.

A layer with a sliding window keeps only the keys that it can still see, and `extend` cuts the mask to fit them. A
layer with linear attention keeps only its `states`, whose size is fixed.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from megalm.nn.masks import AttentionMask, distances, history_mask

_ALIGNMENT = (
    16  # Of the number of keys, for which the GPU's attention kernel takes a mask without copying it.
)


class _Slots:
    """The order of the tokens in the ring buffers of one capacity."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.newest = torch.full((1,), capacity - 1, device=device)  # The slot of the newest token.
        self.columns = torch.arange(capacity, device=device)  # Each slot's index among the keys by age.

    def advance(self) -> None:
        self.newest.add_(1).remainder_(self.capacity)
        self.columns.sub_(1).remainder_(self.capacity)

    def reset(self) -> None:
        self.newest.fill_(self.capacity - 1)
        torch.arange(self.capacity, out=self.columns)


class _Ring:
    """The counters of a static cache, whose buffers are ring buffers. They are only ever updated in place."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.slots: dict[
            int, _Slots
        ] = {}  # By capacity, which is smaller in the layers with a sliding window.
        self.positions = torch.zeros(batch, 1, dtype=torch.int64, device=device)  # Of each row's next token.
        self.live = torch.zeros_like(self.positions)  # 1, or 0 for a dead row, which stays at position 0.

    def advance(self, span: int | None) -> tuple[Tensor, Tensor]:
        positions = self.positions.clone()
        self.positions.add_(self.live)
        for slots in self.slots.values():
            slots.advance()
        history = positions if span is None else positions.clamp(max=span - 1)
        return positions, history_mask(history, self.capacity)


class LayerCache:
    """One layer's keys and values. The buffer has spare capacity, so that a step copies only the new tokens."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None  # [keys and values, batch, heads, capacity, head size]
        self._start = self._stop = 0
        self._window: int | None = None
        self._slots: _Slots | None = None  # Only in a static cache.
        self._constants: dict[Hashable, Tensor] = {}
        self.source: tuple[Tensor, Tensor] | None = None  # The keys and values of the cross-attention.
        self.states: list[Tensor] = []  # Those of a recurrent layer, each [batch, ...].

    def extend(self, key: Tensor, value: Tensor, mask: AttentionMask) -> tuple[Tensor, Tensor, AttentionMask]:
        """Append [batch, heads, new, head size]. Return the keys and values in sight, with `mask` in their order."""
        (keys, values), mask = self.extend_all([key, value], mask)
        return keys, values, mask

    def extend_all(self, parts: Sequence[Tensor], mask: AttentionMask) -> tuple[list[Tensor], AttentionMask]:
        """The same for any number of tensors of one shape, such as the single latent of MLA."""
        if (slots := self._slots) is not None:
            assert self._buffer is not None and mask.dense is not None
            in_sight = mask._replace(dense=mask.dense[..., -slots.capacity :])
            dense = in_sight.to_dense(1, slots.capacity, parts[0].device)
            assert dense is not None
            kept = [
                self._buffer[number].index_copy_(2, slots.newest, part) for number, part in enumerate(parts)
            ]
            return kept, AttentionMask(dense.index_select(-1, slots.columns))
        new, self._window = parts[0].shape[2], mask.window
        if self._window is not None:
            self.keep_last(self._window - 1)
        if self._buffer is None or self._stop + new > self._buffer.shape[3]:
            self._reallocate(parts, new)
        assert self._buffer is not None
        for number, part in enumerate(parts):
            self._buffer[number, :, :, self._stop : self._stop + new] = part
        self._stop += new
        kept = list(self._buffer[:, :, :, self._start : self._stop])
        if self._window is None:
            return kept, mask
        if new > self._window:  # Let go of a long prompt's buffer at once.
            self.keep_last(self._window)
            self._reallocate(parts, 0)
        return kept, mask if mask.dense is None else mask._replace(dense=mask.dense[..., -kept[0].shape[2] :])

    def _reallocate(self, parts: Sequence[Tensor], new: int) -> None:
        """Move what is kept to the start of a new buffer, with room for `new` more tokens and some to spare."""
        filled, (batch, heads, _, size) = self._stop - self._start, parts[0].shape
        buffer = parts[0].new_empty(len(parts), batch, heads, (filled + new) * 5 // 4 + 16, size)
        if self._buffer is not None:
            buffer[:, :, :, :filled] = self._buffer[:, :, :, self._start : self._stop]
        self._buffer, self._start, self._stop = buffer, 0, filled

    def keep_states(self, *states: Tensor) -> None:
        """Replace `states`. They are overwritten in place, as a CUDA graph needs."""
        if not self.states:
            self.states = [state.clone() for state in states]
            return
        for old, new in zip(self.states, states, strict=True):
            old.copy_(new)

    def constant(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor that is the same for every row and step only once."""
        if name not in self._constants:
            self._constants[name] = make()
        return self._constants[name]

    def select(self, rows: Tensor, sources: Tensor | None) -> None:
        self.states = [state[rows] for state in self.states]
        if self._buffer is not None:
            filled = slice(self._start, self._stop)
            kept = self._buffer[:, :, :, filled].index_select(1, rows)
            if len(rows) > self._buffer.shape[1]:
                self._buffer = self._buffer.new_empty(len(self._buffer), len(rows), *self._buffer.shape[2:])
            self._buffer = self._buffer[:, : len(rows)]
            self._buffer[:, :, :, filled] = kept
        if self.source is not None and sources is not None:
            self.source = self.source[0][sources], self.source[1][sources]

    def keep_last(self, count: int) -> None:
        self._start = max(self._start, self._stop - count)

    def all_rows(self) -> Tensor:
        by_row = self.states[0] if self._buffer is None else self._buffer[0]
        return torch.arange(len(by_row), device=by_row.device)

    def allocate_like(self, source: "LayerCache", ring: _Ring) -> None:
        """Allocate a static buffer for the heads of `source`, and take over its constants."""
        self.states = [torch.empty_like(state) for state in source.states]
        if source._buffer is None:
            return
        parts, batch, heads, _, head_size = source._buffer.shape
        in_sight = -(-(source._window or ring.capacity) // _ALIGNMENT) * _ALIGNMENT
        capacity = min(ring.capacity, in_sight)
        self._buffer = source._buffer.new_empty(parts, batch, heads, capacity, head_size)
        self._slots = ring.slots.setdefault(capacity, _Slots(capacity, self._buffer.device))
        self._window, self._stop = source._window, capacity
        self._constants, self.source = dict(source._constants), source.source

    def load(self, source: "LayerCache", rows: Tensor) -> None:
        """Copy as many of the newest keys and values of `source` as fit into the last slots of these rows."""
        for own, state in zip(self.states, source.states, strict=True):
            own.zero_()[rows] = state
        if self._buffer is None or source._buffer is None:
            return
        filled = source._buffer[:, :, :, source._start : source._stop]
        if source._slots is not None:
            filled = filled.index_select(3, source._slots.columns.argsort())
        count = min(filled.shape[3], self._buffer.shape[3])
        self._buffer.zero_()  # Attention reads the masked slots too, and no mask hides a NaN.
        self._buffer[:, rows, :, -count:] = filled[:, :, :, -count:]


class KVCache:
    """The KV cache of a whole decoder. `padding` [batch] counts each row's padding tokens on the left."""

    def __init__(self, layers: int, padding: Tensor | None = None) -> None:
        self.layers = [LayerCache() for _ in range(layers)]
        self.length = 0  # Of the keys that attention reads. In a static cache, that is the capacity.
        self._seen = 0
        self._padding = padding
        self._ring: _Ring | None = None

    def advance(
        self, count: int, device: torch.device, span: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The positions [batch or 1, count] and mask of the next `count` tokens, which see `span` keys at most."""
        if self._ring is not None:
            if count != 1:
                raise ValueError(f"A static KV cache takes one token at a time, and was given {count}")
            return self._ring.advance(span)
        if span is not None and self.length >= span:
            self.length = span - 1
            for layer in self.layers:
                layer.keep_last(self.length)
        self._seen += count
        self.length += count
        positions = torch.arange(self._seen - self.length, self._seen, device=device).unsqueeze(0)
        if self._padding is None and count in (1, self.length):
            return positions[:, -count:], None
        distance = distances(count, self.length, device)
        if self._padding is None:
            return positions[:, -count:], distance >= 0
        positions = positions - self._padding.unsqueeze(1)
        # Padding sees itself, since a query that sees no key has no softmax.
        mask = (distance == 0) | ((distance > 0) & (positions >= 0)[:, None, None])
        return positions[:, -count:].clamp(min=0), mask

    def select(self, rows: Tensor, sources: Tensor | None = None) -> None:
        """Keep these `rows` of the batch, which may repeat, and the rows `sources` of the encoder's keys and values.

        It replaces tensors, so a CUDA graph of this cache cannot be replayed afterwards. See `retire_all_but`.
        """
        if (ring := self._ring) is not None:
            ring.positions, ring.live = ring.positions[rows], ring.live[rows]
        self._padding = None if self._padding is None else self._padding[rows]
        for layer in self.layers:
            layer.select(rows, sources)

    def to_static(self, capacity: int, *, keep: bool = False) -> "KVCache":
        """A static cache that continues this one, which must hold at least one token.

        Each step overwrites the oldest slot, so `capacity` must cover all that any live row still attends to.
        Unless `keep` is set, this cache is emptied layer by layer, so that the two never exist in full at once.
        """
        rows, static = self.layers[0].all_rows(), KVCache(len(self.layers))
        static.length, static._ring = capacity, _Ring(len(rows), capacity, rows.device)
        static._load_counters(self, rows)
        for number, layer in enumerate(static.layers):
            layer.allocate_like(self.layers[number], static._ring)
            layer.load(self.layers[number], rows)
            if not keep:
                self.layers[number] = LayerCache()
        return static

    def load(self, source: "KVCache", rows: Tensor) -> None:
        """Overwrite `rows` of this static cache with the rows of `source`, in place. The other rows become dead."""
        self._load_counters(source, rows)
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            layer.load(source_layer, rows)

    def _load_counters(self, source: "KVCache", rows: Tensor) -> None:
        ring = self._ring
        assert ring is not None
        for slots in ring.slots.values():
            slots.reset()
        if source._ring is not None:
            ring.positions[rows] = source._ring.positions
        else:
            padding = torch.zeros_like(rows) if source._padding is None else source._padding
            ring.positions[rows] = (source._seen - padding).unsqueeze(1)
        self.retire_all_but(rows)

    def retire_all_but(self, rows: Tensor) -> None:
        """Make the other rows of this static cache dead: they keep their place, and their outputs mean nothing."""
        assert self._ring is not None
        self._ring.live.zero_().index_fill_(0, rows, 1)
        self._ring.positions.mul_(self._ring.live)
