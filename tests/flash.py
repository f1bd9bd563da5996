"""A plain stand-in for flash attention's operators, which the CPU lacks."""

from contextlib import contextmanager
from itertools import pairwise

import torch

from megalm.nn.attention_kernels import has_flash_by_document
from megalm.nn.chunk_kernels import has_flash_for_chunks


def _each_document(query, key, value, bounds, key_bounds, scale, keys_before):
    """Yields its queries' and keys' rows, and its query, key, value and probabilities by head.

    As in flash attention, a document's last query is aligned with its last key.
    """
    for ends, key_ends in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, key_rows = slice(*ends), slice(*key_ends)
        q, k, v = (part.transpose(0, 1) for part in (query[rows], key[key_rows], value[key_rows]))
        k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (k, v))
        distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        hidden = (distance < 0) | ((distance > keys_before) & (keys_before >= 0))
        yield rows, key_rows, q, k, v, (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


@contextmanager
def plain_flash(error=0.0):
    """Yields a list that gets the number of queries of each forward call."""
    calls = []

    def forward(
        query, key, value, bounds, key_bounds, longest, most_keys, rate, causal, _, *, scale, **options
    ):
        assert options["window_size_right"] == 0 and (causal or options["window_size_left"] >= 0)
        assert (bounds.dtype, rate, int(bounds[-1]), int(key_bounds[-1])) == (
            torch.int32,
            0,
            len(query),
            len(key),
        )
        assert bounds.diff().max() <= longest and key_bounds.diff().max() <= most_keys
        calls.append(len(query))
        mixed, window = torch.empty_like(query), options["window_size_left"]
        for rows, *_, v, p in _each_document(query, key, value, bounds, key_bounds, scale, window):
            mixed[rows] = (p @ v).transpose(0, 1) + error
        state = [torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
        return mixed, query.new_zeros(query.shape[1], len(query)), *state, query.new_zeros(0)

    def backward(grad, query, key, value, _, __, bounds, key_bounds, *rest, scale, **options):
        grads, window = [torch.empty_like(part) for part in (query, key, value)], options["window_size_left"]
        for rows, key_rows, q, k, v, p in _each_document(
            query, key, value, bounds, key_bounds, scale, window
        ):
            g = grad[rows].transpose(0, 1)
            scores = p * (g @ v.mT - (g * (p @ v)).sum(-1, keepdim=True)) * scale
            by_head = scores @ k, scores.mT @ q, p.mT @ g
            for whole, place, own in zip(grads, (rows, key_rows, key_rows), by_head, strict=True):
                whole[place] = own.unflatten(0, (whole.shape[1], -1)).sum(1).transpose(0, 1)
        return tuple(grads)

    def forget_kernels():
        has_flash_by_document.cache_clear()
        has_flash_for_chunks.cache_clear()

    forget_kernels()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        try:
            yield calls
        finally:
            forget_kernels()
