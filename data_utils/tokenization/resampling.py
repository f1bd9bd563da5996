"""Other ways to cut a word into subwords, drawn by a key. The libraries' own samplers take none."""

import math
from bisect import bisect
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate, pairwise

from data_utils.draws import Draws

# From the spelling of a word in the vocabulary's alphabet to that of its pieces.
Resampler = Callable[[str, Draws], list[str]]

_CACHED_WORDS = 2**15


def bpe_dropout(rank: Callable[[str, str], float | None], rate: float) -> Resampler:
    """Provilkov et al. 2020: at each merge, every candidate is overlooked at `rate`."""

    def cut(word: str, draws: Draws) -> list[str]:
        pieces = list(word)
        while candidates := [
            (order, place)
            for place, pair in enumerate(pairwise(pieces))
            if (order := rank(*pair)) is not None and draws.random() >= rate
        ]:
            _, place = min(candidates)
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        return pieces

    return cut


def unigram_sampling(scores: Mapping[str, float], alpha: float, nbest: int) -> Resampler:
    """Kudo 2018: one of the word's `nbest` likeliest cuts, by its probability to the power `alpha`."""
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

    def cut(word: str, draws: Draws) -> list[str]:
        cuts, totals = choices(word)
        return list(cuts[bisect(totals, draws.random() * totals[-1])]) if cuts else [word]

    return cut
