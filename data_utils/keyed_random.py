"""Random numbers from a key. They rest on `random.random` alone, whose sequence Python promises to keep."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

_T = TypeVar("_T")


class KeyedRandom:
    """A random number generator whose whole sequence is a function of an integer key."""

    def __init__(self, key: int) -> None:
        self.random = random.Random(key % 2**64).random

    def below(self, count: int) -> int:
        return int(self.random() * count)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()

    def choice(self, items: Sequence[_T]) -> _T:
        return items[self.below(len(items))]

    def shuffled(self, items: Sequence[_T]) -> list[_T]:
        return sorted(items, key=lambda _: self.random())

    def normal(self, mean: float, std: float) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.random()))
        return mean + std * radius * math.cos(2 * math.pi * self.random())

    def poisson(self, mean: float) -> int:
        """Count the exponential waiting times that fit into `mean`."""
        count, waited = 0, -math.log(1 - self.random())
        while waited < mean:
            count += 1
            waited -= math.log(1 - self.random())
        return count
