"""Subword regularization with keyed randomness. The tokenizer libraries' own samplers cannot be keyed."""

import math
from bisect import bisect
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate, pairwise

from data_utils.keyed_random import KeyedRandom

# Splits a word into pieces. Both are spelled as in the vocabulary.
Resampler = Callable[[str, KeyedRandom], list[str]]

_CACHED_WORDS = 2**15


def bpe_dropout(rank: Callable[[str, str], float | None], rate: float) -> Resampler:
    """BPE dropout (Provilkov et al. 2020): at each step, every candidate merge is skipped with probability `rate`."""

    def segment(word: str, rng: KeyedRandom) -> list[str]:
        pieces = list(word)
        while candidates := [
            (order, place)
            for place, pair in enumerate(pairwise(pieces))
            if (order := rank(*pair)) is not None and rng.random() >= rate
        ]:
            _, place = min(candidates)
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        return pieces

    return segment


def unigram_sampling(scores: Mapping[str, float], alpha: float, nbest: int) -> Resampler:
    """Sample one of a word's `nbest` best segmentations, weighted by probability ** `alpha` (Kudo 2018)."""
    longest = max(map(len, scores))

    @lru_cache(_CACHED_WORDS)
    def choices(word: str) -> tuple[list[tuple[str, ...]], list[float]]:
        best: list[list[tuple[float, tuple[str, ...]]]] = [[(0.0, ())]]  # For each prefix.
        for stop in range(1, len(word) + 1):
            paths = [
                (score + scores[piece], (*pieces, piece))
                for start in range(max(0, stop - longest), stop)
                if (piece := word[start:stop]) in scores
                for score, pieces in best[start]
            ]
            best.append(sorted(paths, reverse=True)[:nbest])
        weights = (math.exp(alpha * (score - best[-1][0][0])) for score, _ in best[-1])
        return [pieces for _, pieces in best[-1]], list(accumulate(weights))

    def segment(word: str, rng: KeyedRandom) -> list[str]:
        segmentations, totals = choices(word)
        return list(segmentations[bisect(totals, rng.random() * totals[-1])]) if segmentations else [word]

    return segment
