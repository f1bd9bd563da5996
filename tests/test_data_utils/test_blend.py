"""Weighted blends."""

from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_utils.errors import DataError
from data_utils.sampling import Blend, PackedWindows
from tests.test_data_utils.memory_corpus import MemoryCorpus


def sources(*sizes, seed=None):
    """Windows of one token. Sample i of source s holds the token 1000 * s + i."""
    return [
        PackedWindows(MemoryCorpus([size + 1], first=1000 * s), 1, seed=seed) for s, size in enumerate(sizes)
    ]


def tokens(blend, indices):
    return blend.read(indices)["tokens"][:, 0].tolist()


@pytest.mark.parametrize("draws", [10, 5000])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_blend_never_reads_beyond_a_source(draws, seed):
    blend = Blend(sources(3, 100, seed=seed), [0.001, 0.999])
    seen = tokens(blend, range(draws))
    assert set(seen) <= {*range(3), *range(1000, 1100)}
    counts = [sum(token // 1000 == source for token in seen) for source in range(2)]
    assert counts == blend.drawn(draws) == {10: [0, 10], 5000: [5, 4995]}[draws]
    assert blend.repeats(draws) == [counts[0] / 3, counts[1] / 100]


def test_new_weights_at_a_resume_neither_skip_nor_repeat():
    before = Blend(sources(50, 50), [1, 1])
    assert sorted(tokens(before, range(12))) == [*range(6), *range(1000, 1006)]
    after = Blend(sources(50, 50), [2, 1], starts=before.used(12))
    by_two_ranks = tokens(after, range(6)) + tokens(after, range(6, 12))
    assert by_two_ranks == tokens(after, range(12))
    assert [token for token in by_two_ranks if token < 1000] == list(range(6, 14))
    assert [token for token in by_two_ranks if token >= 1000] == list(range(1006, 1010))
    assert after.used(12) == [14, 10] and after.repeats(12) == [14 / 50, 10 / 50]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any))
def test_every_prefix_keeps_the_ratio_and_each_source_its_order(weights):
    blend, total = Blend(sources(*[999] * len(weights)), weights), sum(weights)
    counts = [0] * len(weights)
    for n, token in enumerate(tokens(blend, range(total)), 1):
        source, sample = divmod(token, 1000)
        assert sample == counts[source]
        counts[source] += 1
        assert blend.drawn(n) == counts
        error = max(abs(count - n * weight / total) for count, weight in zip(counts, weights, strict=True))
        assert error < (1 if len(weights) <= 3 else 2)
    assert counts == weights
    assert blend.drawn(10**20 * total) == [10**20 * weight for weight in weights]


def test_without_weights_an_epoch_is_one_epoch_of_each():
    blend = Blend(sources(3, 20, 7, seed=5))
    epochs = [tokens(blend, range(start, start + 30)) for start in accumulate([0, 30, 30 * 10**15])]
    for epoch in epochs:
        assert sorted(epoch) == [*range(3), *range(1000, 1020), *range(2000, 2007)]
    assert epochs[0] != epochs[1] != epochs[2]


def test_rows_come_in_the_order_asked_with_all_their_arrays():
    corpora = [MemoryCorpus([4, 9, 2]), MemoryCorpus([7, 7], first=100)]
    blend = Blend([PackedWindows(c, 4, seed=1, reset_positions=True, reset_attention=True) for c in corpora])
    indices = np.array([9, 0, 4, 4, 1, 10**12])
    for key, rows in blend.read(indices).items():
        assert np.array_equal(rows, [blend.read([index])[key][0] for index in indices])
        assert blend.read([])[key].shape == (0, 4)
    with pytest.raises(IndexError):
        blend.read([-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Blend(sources(3, 3), [1, -1]), "not negative"),
        (lambda: Blend(sources(3, 3), [0, 0]), "at least one of them above 0"),
        (lambda: Blend(sources(3, 3), [1, float("nan")]), "finite"),
        (lambda: Blend(sources(3, 3), [1]), "has 1 weights"),
        (lambda: Blend(sources(3, 3), starts=[0, -1]), "none may be negative"),
        (lambda: Blend([]), "no sources"),
        (lambda: Blend([*sources(3), PackedWindows(MemoryCorpus([9]), 2)]), "differ in sequence length"),
    ],
)
def test_bad_blends_are_refused(make, message):
    with pytest.raises(DataError, match=message):
        make()
