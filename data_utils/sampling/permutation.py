"""Shuffles that are computed, not stored: a Feistel network over the positions.

Only integer arithmetic decides the order, so it is the same under every numpy and on every machine.
"""

import hashlib

import numpy as np

_ROUNDS = 6


def shuffle_key(*parts: int | str) -> int:
    """Hash the parts into a 64-bit key. Different parts give unrelated shuffles."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def permute(positions: np.ndarray, size: int, keys: np.ndarray | int) -> np.ndarray:
    """Return the values at `positions` of a shuffled range(size). `keys` is one key, or one for each position."""
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    values = positions.astype(np.uint64)
    key_of = np.broadcast_to(np.asarray(keys, np.uint64), values.shape)
    # The network shuffles a power of four. Applying it again to values beyond `size` (cycle walking)
    # keeps it one-to-one.
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], key_of[pending], half_bits)
        pending = pending[values[pending] >= np.uint64(size)]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for _ in range(_ROUNDS):
        keys = keys + np.uint64(0x9E3779B97F4A7C15)
        left, right = right, (left + mix(right ^ keys)) & mask
    return (left << shift) | right


def mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: each bit of the result depends on every bit of the input."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
