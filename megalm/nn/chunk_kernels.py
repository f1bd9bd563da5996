"""Causal attention of one chunk of queries over the keys up to its end, with an explicit backward pass.

Context parallelism needs that form, because it drops the all-gathered keys between the two passes. Flash attention
runs it on a GPU. The reference takes a few queries at a time, and has soft-capping, sinks and keyed dropout too.
All tensors are [batch, seq, heads, head size], and the queries are the last positions of the keys.
"""

import functools
import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mpu
from megalm.nn.attention_kernels import FLASH_BY_DOCUMENT, LARGEST_FLASH_HEAD

_log = logging.getLogger(__name__)

_SCORES_AT_ONCE = 2**24
_FEWEST_QUERIES, _MOST_QUERIES = 8, 128


class ChunkOptions(NamedTuple):
    """Everything that decides an attention beside its queries, keys and values. 0 turns a number off.

    starts: where each document begins in the whole sequence, as in `Documents`.
    head_keys: the RNG key of each sample and head [batch, heads], for dropout.
    """

    starts: Tensor | None
    sinks: Tensor | None
    head_keys: Tensor | None
    window: int
    scale: float
    softcap: float
    dropout_p: float


class Chunk(NamedTuple):
    """`first_key` is the position of the first key in the whole sequence."""

    query: Tensor
    key: Tensor
    value: Tensor
    first_key: int
    options: ChunkOptions


class ChunkGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None


def attend_chunk(chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Returns the result, and the log-sum-exps [heads, batch, queries] that flash attention's backward pass needs."""
    return _flash(chunk) if _takes_flash(chunk) else _reference(chunk)


def chunk_gradients(chunk: Chunk, result: Tensor, log_sums: Tensor, grad: Tensor) -> ChunkGradients:
    """The backward pass of `attend_chunk`, given both of its results."""
    if _takes_flash(chunk):
        return _flash_gradients(chunk, result, log_sums, grad)
    return _reference_gradients(chunk, grad)


def largest_chunk_scores(chunk: Chunk) -> Tensor:
    """Each query's largest score, as [batch, queries, heads, 1]."""
    return torch.cat([_ungrouped(block.scores.amax(-1, keepdim=True)) for block in _blocks(chunk)], 1)


class _Block(NamedTuple):
    """Some queries with the keys that they can see at most. `scores` are [batch, KV heads, group, queries, keys]."""

    rows: slice
    columns: slice
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor
    first_query: int  # Its position in the whole sequence.


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """To [batch, KV heads, heads that share a KV head, seq, head size], in at least fp32."""
    return (
        x.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4).to(torch.promote_types(x.dtype, torch.float32))
    )


def _ungrouped(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2, 4).flatten(2, 3)


def _times(by_query: Tensor, by_key: Tensor) -> Tensor:
    """A matmul in which a group's heads count as more queries, so that the keys are not repeated."""
    return (by_query.flatten(2, 3) @ by_key).unflatten(2, by_query.shape[2:4])


def _blocks(chunk: Chunk) -> Iterator[_Block]:
    options, device = chunk.options, chunk.query.device
    (batch, queries, heads, _), (_, keys, kv_heads, _) = chunk.query.shape, chunk.key.shape
    query = _grouped(chunk.query, kv_heads)
    key, value = (_grouped(x, kv_heads).squeeze(2).contiguous() for x in (chunk.key, chunk.value))
    positions = torch.arange(chunk.first_key, chunk.first_key + keys, device=device)
    own_positions = positions[keys - queries :].repeat(batch, 1)
    earliest = own_positions - options.window + 1 if options.window else torch.zeros_like(own_positions)
    if (starts := options.starts) is not None:
        earliest = earliest.maximum(
            starts.gather(1, torch.searchsorted(starts, own_positions, right=True) - 1)
        )

    size = min(max(_SCORES_AT_ONCE // (batch * heads * keys), _FEWEST_QUERIES), _MOST_QUERIES)
    for start in range(0, queries, size):
        rows, diagonal = slice(start, min(start + size, queries)), keys - queries + start
        first_column = max(0, diagonal - options.window + 1) if options.window else 0
        columns = slice(first_column, keys - queries + rows.stop)
        own_query, own_key = query[:, :, :, rows] * options.scale, key[:, :, columns]
        scores = _times(own_query, own_key.mT)
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        seen = positions[columns]
        hidden = (seen < earliest[:, rows, None]) | (seen > own_positions[:, rows, None])
        scores.masked_fill_(hidden[:, None, None], -math.inf)
        yield _Block(
            rows, columns, own_query, own_key, value[:, :, columns], scores, chunk.first_key + diagonal
        )


def _softmax(block: _Block, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The probabilities of the keys, and those of the sinks."""
    if sinks is None:
        return block.scores.softmax(-1), None
    by_query = sinks.view(*block.scores.shape[1:3], 1, 1).expand(*block.scores.shape[:4], 1)
    probabilities = torch.cat([block.scores, by_query.to(block.scores.dtype)], -1).softmax(-1)
    return probabilities[..., :-1], probabilities[..., -1:]


def _dropout(x: Tensor, block: _Block, chunk: Chunk) -> Tensor:
    """Apply the mask that one process would draw for these probabilities."""
    if (head_keys := chunk.options.head_keys) is None:
        return x
    keys = mpu.index_keys(head_keys.view(x.shape[:3]), x.shape[3], block.first_query)
    return mpu.keyed_dropout(x, chunk.options.dropout_p, keys, chunk.first_key + block.columns.start)


def _reference(chunk: Chunk) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = chunk.query.shape
    result = chunk.query.new_empty(chunk.query.shape)
    for block in _blocks(chunk):
        probabilities, _ = _softmax(block, chunk.options.sinks)
        result[:, block.rows] = _ungrouped(_times(_dropout(probabilities, block, chunk), block.value))
    return result, result.new_zeros(heads, batch, queries, dtype=torch.float32)


def _reference_gradients(chunk: Chunk, grad: Tensor) -> ChunkGradients:
    options, (batch, keys, kv_heads, head_size) = chunk.options, chunk.key.shape
    grad = _grouped(grad, kv_heads)
    grad_query = chunk.query.new_empty(chunk.query.shape)
    grad_key, grad_value = grad.new_zeros(2, batch, kv_heads, keys, head_size)
    grad_sinks = None if options.sinks is None else grad.new_zeros(options.sinks.shape)
    for block in _blocks(chunk):
        own_grad = grad[:, :, :, block.rows]
        probabilities, of_sinks = _softmax(block, options.sinks)
        dropped = _dropout(probabilities, block, chunk)
        grad_value[:, :, block.columns] += dropped.flatten(2, 3).mT @ own_grad.flatten(2, 3)

        weighted = dropped * _times(own_grad, block.value.mT)
        mean = weighted.sum(-1, keepdim=True)
        grad_scores = weighted - probabilities * mean
        if grad_sinks is not None and of_sinks is not None:
            grad_sinks -= (of_sinks * mean).sum((0, 3, 4)).flatten()
        if options.softcap:  # The clamp gives the hidden keys, whose score is -inf, a slope of 0.
            grad_scores *= 1 - (block.scores / options.softcap).clamp(min=-1).square()
        grad_query[:, block.rows] = _ungrouped(_times(grad_scores, block.key) * options.scale)
        grad_key[:, :, block.columns] += grad_scores.flatten(2, 3).mT @ block.query.flatten(2, 3)
    return ChunkGradients(grad_query, grad_key.transpose(1, 2), grad_value.transpose(1, 2), grad_sinks)


def _flash_arguments(chunk: Chunk) -> tuple[list[Tensor], tuple, dict]:
    """The rows are laid end to end. A document that ends before the chunk keeps its keys, and has no queries."""
    options, (batch, queries), keys = chunk.options, chunk.query.shape[:2], chunk.key.shape[1]
    starts = chunk.query.new_zeros(batch, 1, dtype=torch.int64) if options.starts is None else options.starts

    def cu_seqlens(first: int, length: int) -> Tensor:
        row_offsets = torch.arange(batch, device=starts.device).unsqueeze(1) * length
        own = (starts - first).clamp(0, length) + row_offsets
        return F.pad(own.flatten(), (0, 1), value=batch * length).int()

    bounds = cu_seqlens(chunk.first_key + keys - queries, queries), cu_seqlens(chunk.first_key, keys)
    named = {"scale": options.scale, "window_size_left": options.window - 1, "window_size_right": 0}
    return [x.flatten(0, 1) for x in chunk[:3]], (*bounds, queries, keys, 0.0, True), named


def _flash(chunk: Chunk) -> tuple[Tensor, Tensor]:
    tensors, sizes, named = _flash_arguments(chunk)
    result, log_sums, *_ = torch.ops.aten._flash_attention_forward(*tensors, *sizes, False, **named)
    batch, queries, heads, _ = chunk.query.shape
    return result.unflatten(0, (batch, queries)), log_sums.reshape(heads, batch, queries)


def _flash_gradients(chunk: Chunk, result: Tensor, log_sums: Tensor, grad: Tensor) -> ChunkGradients:
    tensors, sizes, named = _flash_arguments(chunk)
    saved = result.flatten(0, 1).contiguous(), log_sums.flatten(1).contiguous()
    no_dropout = grad.new_zeros(2, dtype=torch.uint64), grad.new_empty(0)  # In place of a generator's state.
    grads = torch.ops.aten._flash_attention_backward(
        grad.flatten(0, 1).contiguous(), *tensors, *saved, *sizes, *no_dropout, **named
    )
    return ChunkGradients(*(own.unflatten(0, (len(grad), -1)) for own in grads))


def _takes_flash(chunk: Chunk) -> bool:
    options, query = chunk.options, chunk.query
    is_plain = options.sinks is None and options.head_keys is None and not options.softcap
    return (
        is_plain
        and FLASH_BY_DOCUMENT.enabled
        and has_flash_for_chunks(query.device, query.dtype, query.shape[3])
    )


@functools.cache
def has_flash_for_chunks(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the device has that kernel, and it gives the reference's results and gradients on a small case."""
    if head_size > LARGEST_FLASH_HEAD:
        return False
    if device.type == "meta":  # It stands for a GPU.
        return dtype.itemsize == 2
    noise = torch.arange(2 * 24 * 12 * head_size, device=device).square().remainder(1009).sin()
    query, key, value, grad = noise.view(2, 24, 12, head_size).to(dtype).split([4, 2, 2, 4], 2)
    query, grad = query[:, -8:], grad[:, -8:]
    starts = torch.tensor([[0, 9, 22, 32], [0, 2, 30, 32]], device=device)
    for window in (0, 5):
        chunk = Chunk(query, key, value, 4, ChunkOptions(starts, None, None, window, head_size**-0.5, 0, 0))
        try:
            result, log_sums = _flash(chunk)
            found = result, *_flash_gradients(chunk, result, log_sums, grad)[:3]
        except RuntimeError:  # A CPU, an old GPU, fp32, or a head size that the kernel does not take.
            return False
        expected = _reference(chunk)[0], *_reference_gradients(chunk, grad)[:3]
        for own, wanted in zip(found, expected, strict=True):
            if not (own.float() - wanted.float()).norm() < 0.03 * wanted.float().norm():
                _log.warning("Flash attention gives wrong results on chunks here, so a slow kernel is used.")
                return False
    return True
