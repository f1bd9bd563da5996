"""Attention whose softmax is not the plain one, since its scores are soft-capped or its heads have sinks.

FlexAttention runs it on a GPU. The reference, and the CPU, compute the scores of a few queries at a time.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import mpu
from megalm.nn.masks import AttentionMask, causal_mask

FLEX_ATTENTION = mpu.FastPath("FlexAttention")

_QUERIES_AT_ONCE = 128
_SMALLEST_HEAD = 16


class Softmax(NamedTuple):
    """How scores become probabilities.

    softcap: each score x becomes softcap * tanh(x / softcap), before the mask.
    sinks: a logit for each head [heads] that takes part in the softmax and has no value.
    """

    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


def attention_scores(
    query: Tensor, key: Tensor, mask: AttentionMask, scale: float, softcap: float | None = None
) -> Tensor:
    """The masked scores [batch, heads, queries, keys], in plain PyTorch."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(group, 1)
    if softcap is None:
        return mask.apply((query * scale) @ key.transpose(2, 3))
    return mask.apply(softcap * ((query * (scale / softcap)) @ key.transpose(2, 3)).tanh())


def attention_probabilities(
    query: Tensor, key: Tensor, mask: AttentionMask, scale: float, softmax: Softmax
) -> Tensor:
    """The softmax of the scores, [batch, heads, queries, keys], in plain PyTorch."""
    scores = attention_scores(query, key, mask, scale, softmax.softcap)
    if softmax.sinks is not None:
        sinks = softmax.sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    if mask.dense is None:
        return scores.softmax(-1)
    # As in the fused kernels, a query that sees no key, such as left padding, gets zeros and not NaN.
    return torch.ops.aten._safe_softmax(scores, -1)


def _query_blocks(
    query: Tensor, key: Tensor, mask: AttentionMask
) -> Iterator[tuple[slice, slice, AttentionMask]]:
    """Each block of queries, the keys that it can see at most, and its part of the mask."""
    queries, keys, window = query.shape[2], key.shape[2], mask.window
    dense = mask._replace(window=None).to_dense(queries, keys, query.device)
    if queries <= _QUERIES_AT_ONCE or (mask.dense is not None and window is None):  # It may not be causal.
        yield slice(None), slice(None), mask
        return
    for start in range(0, queries, _QUERIES_AT_ONCE):
        rows = slice(start, min(start + _QUERIES_AT_ONCE, queries))
        first_key = max(0, keys - queries + start - window + 1) if window else 0
        columns = slice(first_key, keys - queries + rows.stop)
        if dense is None:
            own = causal_mask(rows.stop - start, columns.stop - first_key, query.device)
        else:
            own = dense.expand(*dense.shape[:-2], queries, keys)[..., rows, columns]
        yield rows, columns, AttentionMask(own, None, window)


def attention_by_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    dropout_p: float,
    scale: float,
    softmax: Softmax,
) -> Tensor:
    """The reference. Like the fused kernels, it draws any dropout from torch's generator."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    results = []
    for rows, columns, own in _query_blocks(query, key, mask):
        probabilities = attention_probabilities(query[:, :, rows], key[:, :, columns], own, scale, softmax)
        results.append((torch.dropout(probabilities, dropout_p, True) @ value[:, :, columns]).transpose(1, 2))
    return torch.cat(results, 1).transpose(1, 2)


def can_use_flex(x: Tensor, head_size: int) -> bool:
    """Whether FlexAttention can run on tensors like `x`."""
    has_triton = x.is_cuda if torch.compiler.is_compiling() else mpu.runs_triton(x.device)
    return FLEX_ATTENTION.enabled and head_size >= _SMALLEST_HEAD and has_triton


def _suits_flex(query: Tensor, key: Tensor, mask: AttentionMask) -> bool:
    """Generation would compile it again for each length, so it is left to the reference."""
    is_whole_sequence = query.shape[2] == key.shape[2] and mask.uses_only("documents", "window")
    return is_whole_sequence and can_use_flex(query, query.shape[3])


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, aux: AuxRequest, **options: Any
) -> Any:
    batch, _, length, _ = query.shape
    positions = torch.arange(length, device=query.device).expand(batch, -1)
    first_keys = (
        torch.zeros_like(positions) if mask.documents is None else positions - mask.documents.history()
    )
    if mask.window is not None:
        first_keys = first_keys.maximum(positions - mask.window + 1)

    def is_visible(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index <= query_index) & (key_index >= first_keys[row, query_index])

    blocks = create_block_mask(is_visible, batch, None, length, length, query.device)
    return flex_attention(query, key, value, block_mask=blocks, enable_gqa=True, return_aux=aux, **options)


def flex_with_softmax(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, softmax: Softmax
) -> Tensor:
    """A sink only enlarges the softmax's denominator, so it scales the result by sigmoid(log-sum-exp - sink)."""
    cap, sinks = softmax
    capped = (
        None if cap is None else lambda score, row, head, query_index, key_index: cap * (score / cap).tanh()
    )
    attended, aux = _flex(query, key, value, mask, AuxRequest(lse=True), score_mod=capped, scale=scale)
    if sinks is None:
        return attended
    return attended * (aux.lse - sinks.view(-1, 1)).sigmoid().unsqueeze(-1).to(attended.dtype)


def flex_largest_scores(query: Tensor, key: Tensor, mask: AttentionMask, scale: float) -> Tensor:
    return _flex(query, key, key, mask, AuxRequest(max_scores=True), scale=scale)[1].max_scores


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True)


def _run_flex(function: Callable[..., Tensor], reference: Callable[[], Tensor], *args: Any) -> Tensor:
    """FlexAttention is fused only under torch.compile."""
    if torch.compiler.is_compiling():
        return function(*args)
    return FLEX_ATTENTION.run(lambda: _compiled(function)(*args), reference)


def attention_with_softmax(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    dropout_p: float,
    scale: float,
    softmax: Softmax,
) -> Tensor:
    reference = functools.partial(attention_by_blocks, query, key, value, mask, dropout_p, scale, softmax)
    if dropout_p or not _suits_flex(query, key, mask):
        return reference()
    return _run_flex(flex_with_softmax, reference, query, key, value, mask, scale, softmax)


def largest_scores(query: Tensor, key: Tensor, mask: AttentionMask, scale: float) -> Tensor:
    """The largest score of each query, as [batch, heads, queries]."""
    query, key = query.detach(), key.detach()

    def reference() -> Tensor:
        blocks = _query_blocks(query, key, mask)
        by_block = [
            attention_scores(query[:, :, q], key[:, :, k], own, scale).amax(-1) for q, k, own in blocks
        ]
        return torch.cat(by_block, 2).detach()

    if _suits_flex(query, key, mask):
        return _run_flex(flex_largest_scores, reference, query, key, mask, scale)
    return reference()
