"""The text that a tokenizer is trained on: a bounded, seeded sample, balanced across languages."""

import logging
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from data_utils.errors import DataError

_log = logging.getLogger(__name__)

PASSAGE_CHARS = 1000
_REPORT_CHARS = 10**9


@dataclass(frozen=True)
class LanguageSample:
    """`passages` come in random order, and repeat if the language's share is more than it has."""

    characters: int
    passages: list[str]


def draw_sample(
    texts: Mapping[str, Iterable[str]], budget: int, temperature: float, seed: int
) -> dict[str, LanguageSample]:
    """Sample about `budget` characters in one pass. Languages are weighted by size ** (1 / temperature)."""
    pools: dict[str, _Pool] = {}
    for lang, stream in texts.items():
        pools[lang] = pool = _Pool(lang, budget, seed)
        for text in stream:
            pool.add(text)
        if not pool.characters:
            raise DataError(f"There is no text for {lang}. Check its files, or leave it out.")
        _log.info("%s: %s characters.", lang, f"{pool.characters:,}")
        # Shares only fall as languages join, so what lies beyond them now is never needed.
        for name, share in _shares(pools, temperature).items():
            pools[name].trim(share * budget)

    shares = _shares(pools, temperature)
    # Past this total, even the largest language would be repeated.
    total = min(budget, max(pools[lang].characters / share for lang, share in shares.items()))
    return {
        lang: LanguageSample(pool.characters, pool.take(round(shares[lang] * total)))
        for lang, pool in pools.items()
    }


def _shares(pools: Mapping[str, "_Pool"], temperature: float) -> dict[str, float]:
    weights = {lang: pool.characters ** (1 / temperature) for lang, pool in pools.items()}
    return {lang: weight / sum(weights.values()) for lang, weight in weights.items()}


class _Pool:
    """A uniform reservoir sample: each passage draws a random key, and those with the lowest keys are kept."""

    def __init__(self, lang: str, budget: int, seed: int) -> None:
        self.characters = 0
        self._lang, self._budget = lang, budget
        self._random = random.Random(seed)  # Python keeps the values of `random` the same across versions.
        self._kept: list[tuple[float, str]] = []
        self._kept_characters = 0
        self._highest_key = 1.0

    def add(self, text: str) -> None:
        before, self.characters = self.characters, self.characters + len(text)
        if before // _REPORT_CHARS != self.characters // _REPORT_CHARS:
            _log.info("%s: %s characters so far.", self._lang, f"{self.characters:,}")
        for passage in _passages(text):
            key = self._random.random()
            if key <= self._highest_key:
                self._kept.append((key, passage))
                self._kept_characters += len(passage)
                if self._kept_characters > 1.5 * self._budget:
                    self.trim(self._budget)

    def trim(self, characters: float) -> None:
        """Keep the fewest passages that hold this many characters."""
        self._kept.sort()
        while self._kept_characters - len(self._kept[-1][1]) >= characters:
            self._highest_key, passage = self._kept.pop()
            self._kept_characters -= len(passage)

    def take(self, characters: int) -> list[str]:
        taken: list[str] = []
        left = max(characters, 1)
        while left:
            taken.append(self._kept[len(taken) % len(self._kept)][1][:left])
            left -= len(taken[-1])
        return taken


def _passages(text: str) -> Iterator[str]:
    """Cut after a line end where there is one, or else before a space, so that words stay whole."""
    start = 0
    while len(text) - start > PASSAGE_CHARS:
        limit = start + PASSAGE_CHARS
        stop = text.rfind("\n", start, limit) + 1 or text.rfind(" ", start + 1, limit)
        stop = stop if stop > start else limit
        yield text[start:stop]
        start = stop
    if text:
        yield text[start:]
