"""Passing JSON data up and down a binomial tree of the ranks, with rank 0 at its root.

A rank talks only to its parent and its children, who number at most log2(N), and a message crosses the tree in that
many hops. gloo's own all-reduce and all-gather go round a ring of N hops, and its gather connects rank 0 to all.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

_TAG = 0x6D6C6D  # Keeps these messages apart from those that a script sends on the default group.

_passes = Counter[str]()
_passes_lock = threading.Lock()


def count_passes() -> tuple[int, int]:
    """How many passes over any tree this process has begun and finished. torch's flight recorder omits them."""
    with _passes_lock:
        return _passes["begun"], _passes["finished"]


@contextmanager
def _counted() -> Iterator[None]:
    with _passes_lock:
        _passes["begun"] += 1
    yield
    with _passes_lock:
        _passes["finished"] += 1


class Tree:
    """One rank's place in the tree. `group` holds all ranks and supports CPU tensors. A single rank needs none."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, size: int) -> None:
        self._group = group
        self.rank = rank
        self.parent = rank & (rank - 1) if rank else None
        # A rank's subtree is the run of ranks that starts with it, and is as long as its lowest set bit.
        span = min(rank & -rank or size, size - rank)
        distances = [2**bit for bit in range((span - 1).bit_length())]
        self.subtrees = [range(rank + distance, rank + min(2 * distance, span)) for distance in distances]

    def reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the values of all ranks, in the order of the ranks. Only rank 0's result is the whole."""
        with _counted():
            for subtree in self.subtrees:
                value = combine(value, json.loads(self._receive(subtree.start)))
            if self.parent is not None:
                self._send(json.dumps(value).encode(), self.parent)
        return value

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value on every rank."""
        with _counted():
            text = json.dumps(value).encode() if self.parent is None else self._receive(self.parent)
            for subtree in reversed(self.subtrees):  # The largest subtree has the most hops ahead of it.
                self._send(text, subtree.start)
        return json.loads(text)

    def scatter(self, values: Sequence[Any]) -> Any:
        """Return this rank's item of rank 0's `values`."""
        with _counted():
            if self.parent is not None:
                values = json.loads(self._receive(self.parent))
            for subtree in reversed(self.subtrees):
                part = values[subtree.start - self.rank : subtree.stop - self.rank]
                self._send(json.dumps(part).encode(), subtree.start)
        return values[0]

    def close(self) -> None:
        """Let go of the group, whose threads and sockets last as long as any reference to it."""
        self._group = None

    def _send(self, text: bytes, rank: int) -> None:
        dist.send(torch.tensor([len(text)], device="cpu"), rank, self._group, _TAG)
        dist.send(torch.frombuffer(bytearray(text), dtype=torch.uint8), rank, self._group, _TAG)

    def _receive(self, rank: int) -> bytes:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(length, rank, self._group, _TAG)
        text = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.recv(text, rank, self._group, _TAG)
        return text.numpy().tobytes()
