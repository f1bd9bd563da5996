"""The keys and values of the tokens that a decoder has read, so that each new token costs one position."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from megalm.nn._view import distances


class LayerCache:
    """One block's. It has room to spare, so that a step copies only what it adds."""

    def __init__(self) -> None:
        self._room: Tensor | None = None  # [2, batch, heads, capacity, head size]
        self._start = self._stop = 0
        self._constants: dict[Hashable, Tensor] = {}
        self.source: tuple[Tensor, Tensor] | None = None  # The keys and values of the cross-attention.

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add [batch, heads, new, head size], and return all that is held."""
        new, held = key.shape[2], self._stop - self._start
        if self._room is None or self._stop + new > self._room.shape[3]:
            room = key.new_empty(2, *key.shape[:2], (held + new) * 5 // 4 + 16, key.shape[3])
            if self._room is not None:
                room[:, :, :, :held] = self._room[:, :, :, self._start : self._stop]
            self._room, self._start, self._stop = room, 0, held
        keys, values = self._room[:, :, :, self._start : self._stop + new]
        keys[:, :, held:], values[:, :, held:] = key, value
        self._stop += new
        return keys, values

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


class Cache:
    """A whole decoder's. `padding` [batch] counts the tokens before each row's first real one."""

    def __init__(self, layers: int, padding: Tensor | None = None) -> None:
        self.layers = [LayerCache() for _ in range(layers)]
        self.length = 0  # Of the keys that are held.
        self._seen = 0
        self._padding = padding

    def advance(
        self, count: int, device: torch.device, span: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The positions [batch or 1, count] and the mask of the next `count` tokens, which see `span` at most."""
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
        """Go on with these rows of the batch, which may repeat, and with these rows of the encoder's states."""
        self._padding = None if self._padding is None else self._padding[rows]
        for layer in self.layers:
            layer.select(rows, sources)
