"""The KV cache: the keys and values of the tokens that a decoder has read.

A cache starts dynamic: it grows, and attention reads only its filled part. `Cache.to_static` fixes its shapes and
moves its counters to the device, so that a CUDA graph can replay a one-token step.

Position schemes assume that the queries are the last keys, and a static cache keeps that true for them. They see
`capacity` keys, oldest first, of which the unused ones are masked like left padding. `LayerCache.extend` then
reorders the finished mask, with any bias in it, to match the slots of the buffer.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from megalm.nn.metadata import distances, history_mask


class _Ring:
    """The counters of a static cache, whose buffers are ring buffers. They are only ever updated in place."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.slot = torch.full((1,), capacity - 1, device=device)  # Where the newest token is stored.
        self.columns = torch.arange(
            capacity, device=device
        )  # Each slot's place among the keys, oldest first.
        self.positions = torch.zeros(batch, 1, dtype=torch.int64, device=device)  # Of each row's next token.
        self.live = torch.zeros_like(self.positions)  # 1, or 0 for a dead row, which stays at position 0.

    def advance(self, span: int | None) -> tuple[Tensor, Tensor]:
        positions = self.positions.clone()
        self.positions.add_(self.live)
        self.slot.add_(1).remainder_(self.capacity)
        self.columns.sub_(1).remainder_(self.capacity)
        history = positions if span is None else positions.clamp(max=span - 1)
        return positions, history_mask(history, self.capacity)


class LayerCache:
    """One block's. It has room to spare, so that a step copies only what it adds."""

    def __init__(self) -> None:
        self._room: Tensor | None = None  # [2, batch, heads, capacity, head size]
        self._start = self._stop = 0
        self._ring: _Ring | None = None
        self._constants: dict[Hashable, Tensor] = {}
        self.source: tuple[Tensor, Tensor] | None = None  # The keys and values of the cross-attention.

    def extend(self, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add [batch, heads, new, head size]. Returns all keys and values, and `mask` in the order of those keys."""
        if (ring := self._ring) is not None:
            assert self._room is not None and mask is not None
            keys = self._room[0].index_copy_(2, ring.slot, key)
            values = self._room[1].index_copy_(2, ring.slot, value)
            return keys, values, mask.index_select(-1, ring.columns)
        new, held = key.shape[2], self._stop - self._start
        if self._room is None or self._stop + new > self._room.shape[3]:
            room = key.new_empty(2, *key.shape[:2], (held + new) * 5 // 4 + 16, key.shape[3])
            if self._room is not None:
                room[:, :, :, :held] = self._room[:, :, :, self._start : self._stop]
            self._room, self._start, self._stop = room, 0, held
        keys, values = self._room[:, :, :, self._start : self._stop + new]
        keys[:, :, held:], values[:, :, held:] = key, value
        self._stop += new
        return keys, values, mask

    def constant(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """What is the same for every row and step."""
        if name not in self._constants:
            self._constants[name] = make()
        return self._constants[name]

    def select(self, rows: Tensor, sources: Tensor | None) -> None:
        if self._room is not None:
            held = slice(self._start, self._stop)
            kept = self._room[:, :, :, held].index_select(1, rows)
            if len(rows) > self._room.shape[1]:
                self._room = self._room.new_empty(2, len(rows), *self._room.shape[2:])
            self._room = self._room[:, : len(rows)]
            self._room[:, :, :, held] = kept
        if self.source is not None and sources is not None:
            self.source = self.source[0][sources], self.source[1][sources]

    def keep_last(self, count: int) -> None:
        self._start = max(self._start, self._stop - count)

    def all_rows(self) -> Tensor:
        assert self._room is not None
        return torch.arange(self._room.shape[1], device=self._room.device)

    def allocate_like(self, source: "LayerCache", ring: _Ring) -> None:
        """Allocate a static buffer for the heads of `source`, and take over its constants."""
        assert source._room is not None
        _, batch, heads, _, head_size = source._room.shape
        self._room = source._room.new_empty(2, batch, heads, ring.capacity, head_size)
        self._ring, self._stop = ring, ring.capacity
        self._constants, self.source = dict(source._constants), source.source

    def load(self, source: "LayerCache", rows: Tensor) -> None:
        """Copy as many of the newest keys and values of `source` as fit into the last slots of these rows."""
        assert self._room is not None and source._room is not None
        held = source._room[:, :, :, source._start : source._stop]
        if source._ring is not None:
            held = held.index_select(3, source._ring.columns.argsort())
        count = min(held.shape[3], self._room.shape[3])
        self._room.zero_()  # Attention reads the masked slots too, and no mask hides a NaN.
        self._room[:, rows, :, -count:] = held[:, :, :, -count:]


class Cache:
    """A whole decoder's. `padding` [batch] counts the tokens before each row's first real one."""

    def __init__(self, layers: int, padding: Tensor | None = None) -> None:
        self.layers = [LayerCache() for _ in range(layers)]
        self.length = 0  # Of the keys that attention reads. In a static cache, that is the capacity.
        self._seen = 0
        self._padding = padding
        self._ring: _Ring | None = None

    def advance(
        self, count: int, device: torch.device, span: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The positions [batch or 1, count] and the mask of the next `count` tokens, which see `span` at most."""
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
        places = torch.arange(self._seen - self.length, self._seen, device=device).unsqueeze(0)
        if self._padding is None and count in (1, self.length):
            return places[:, -count:], None
        back = distances(count, self.length, device)
        if self._padding is None:
            return places[:, -count:], back >= 0
        places = places - self._padding.unsqueeze(1)
        # Padding sees itself, since a row that sees nothing has no softmax.
        mask = (back == 0) | ((back > 0) & (places >= 0)[:, None, None])
        return places[:, -count:].clamp(min=0), mask

    def select(self, rows: Tensor, sources: Tensor | None = None) -> None:
        """Go on with these rows of the batch, which may repeat, and with these rows of the encoder's states.

        It replaces tensors, so a CUDA graph of this cache cannot be replayed afterwards. See `retire_all_but`.
        """
        if (ring := self._ring) is not None:
            ring.positions, ring.live = ring.positions[rows], ring.live[rows]
        self._padding = None if self._padding is None else self._padding[rows]
        for layer in self.layers:
            layer.select(rows, sources)

    def to_static(self, capacity: int, *, keep: bool = False) -> "Cache":
        """A static cache that goes on where this one stands, which must have read at least one token.

        Each step overwrites the oldest slot, so `capacity` must cover all that any live row still attends to.
        Unless `keep` is set, this cache is emptied layer by layer, so that the two never exist in full at once.
        """
        rows, static = self.layers[0].all_rows(), Cache(len(self.layers))
        static.length, static._ring = capacity, _Ring(len(rows), capacity, rows.device)
        static._load_counters(self, rows)
        for number, layer in enumerate(static.layers):
            layer.allocate_like(self.layers[number], static._ring)
            layer.load(self.layers[number], rows)
            if not keep:
                self.layers[number] = LayerCache()
        return static

    def load(self, source: "Cache", rows: Tensor) -> None:
        """Overwrite `rows` of this static cache with the rows of `source`, in place. The other rows become dead."""
        self._load_counters(source, rows)
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            layer.load(source_layer, rows)

    def _load_counters(self, source: "Cache", rows: Tensor) -> None:
        ring = self._ring
        assert ring is not None
        ring.slot.fill_(ring.capacity - 1)
        torch.arange(ring.capacity, out=ring.columns)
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
