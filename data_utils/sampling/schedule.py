"""Which source each sample of a blend comes from, worked out from the sample's index alone.

The sources are the leaves of a binary tree. Of its first n samples, a fork sends its left side that
side's exact share, rounded to the nearest whole number, and its right side the rest. Each fork adds
at most half a sample of error, and joining the lightest sides first makes that error fade on the
way down. The counts are exact whenever n is a multiple of the weights' sum.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class _Fork:
    left: "_Fork | int"
    right: "_Fork | int"
    left_weight: int
    weight: int

    def sent_left(self, n: int) -> int:
        return (2 * n * self.left_weight + self.weight) // (2 * self.weight)

    def needed_for_left(self, count: int) -> int:
        """The smallest n of which `count`, at least 1, are sent left."""
        return -(-self.weight * (2 * count - 1) // (2 * self.left_weight))

    def needed_for_right(self, count: int) -> int:
        """The smallest n of which `count`, at least 1, are sent right."""
        return self.weight * (2 * count - 1) // (2 * (self.weight - self.left_weight)) + 1


class Schedule:
    def __init__(self, weights: Sequence[int]) -> None:
        self._sources = len(weights)
        # The middle item is a source's number, which settles ties.
        sides: list[tuple[int, int, _Fork | int]] = sorted((w, n, n) for n, w in enumerate(weights) if w)
        while len(sides) > 1:
            (left_weight, _, left), (right_weight, tie, right) = heapq.heappop(sides), heapq.heappop(sides)
            weight = left_weight + right_weight
            heapq.heappush(sides, (weight, tie, _Fork(left, right, left_weight, weight)))
        self._root = sides[0][2]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        node = self._root
        while isinstance(node, _Fork):
            before = node.sent_left(index)
            if node.sent_left(index + 1) > before:
                node, index = node.left, before
            else:
                node, index = node.right, index - before
        return node, index

    def drawn(self, n: int) -> list[int]:
        """How many of the first n samples each source gives."""
        counts = [0] * self._sources
        pending = [(self._root, n)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, _Fork):
                left = node.sent_left(count)
                pending += [(node.left, left), (node.right, count - left)]
            else:
                counts[node] = count
        return counts

    def needed(self, source: int, count: int) -> int | None:
        """The smallest n for which `drawn(n)[source]` is `count`, at least 1. None if its weight is 0."""
        return _needed(self._root, source, count)


def _needed(node: _Fork | int, source: int, count: int) -> int | None:
    if not isinstance(node, _Fork):
        return count if node == source else None
    if (on_the_left := _needed(node.left, source, count)) is not None:
        return node.needed_for_left(on_the_left)
    if (on_the_right := _needed(node.right, source, count)) is not None:
        return node.needed_for_right(on_the_right)
    return None
