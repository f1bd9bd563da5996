"""Context parallelism by all-gather, as in Llama 3: each rank's queries attend to the keys of all ranks before it.

It works for any number of heads. The gathered keys and values exist for one layer at a time, since the backward pass
gathers them again. All tensors are [batch, this rank's part of the sequence, heads, head size].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import mpu
from megalm.nn.chunk_kernels import Chunk, ChunkOptions, attend_chunk, chunk_gradients, largest_chunk_scores
from mpu.collectives import start_concatenation, start_row_exchange, start_sequence_reduce_scatter


def balanced_chunks(rank: int, ranks: int, length: int) -> list[range]:
    """The positions of the queries that a rank computes, if each holds `length` consecutive tokens.

    Later queries see more keys. So a rank trades the second half of its queries with the rank that is as far from the
    sequence's other end, and all then have equal work.
    """
    kept, partner = length - length // 2, ranks - 1 - rank
    return [
        range(rank * length, rank * length + kept),
        range(partner * length + kept, (partner + 1) * length),
    ]


class _AllGather:
    """What travels between the ranks of an all-gather group for full attention."""

    def __init__(self, ranks: int, length: int) -> None:
        group = mpu.get_context_parallel_subgroups(ranks)[1]
        assert group is not None
        self._group, self._rank, self._ranks, self._length = group, group.rank(), ranks, length
        self.chunks = balanced_chunks(self._rank, ranks, length)
        self.first_key = 0

    def fetch(self, keys_and_values: Tensor) -> Tensor:
        """The keys and values that this rank's chunks need, from position `first_key` on."""
        return start_concatenation(keys_and_values, 1, self._group)()

    def give_back(self, grad: Tensor) -> Tensor:
        """The adjoint of `fetch`."""
        return start_sequence_reduce_scatter(grad, self._group)()

    def trade(self, by_query: Tensor) -> Tensor:
        """From this rank's own queries to those of its chunks, or back."""
        kept, traded = by_query.split([len(chunk) for chunk in self.chunks], 1)
        partner = self._ranks - 1 - self._rank
        return torch.cat([kept, self._send(traded, partner, partner)], 1)

    def _send(self, x: Tensor, destination: int, source: int, count: int | None = None) -> Tensor:
        """Send the tokens `x`, and receive `count` or as many. A rank outside the group takes and gives none."""
        count = x.shape[1] if count is None else count
        sent = [x.shape[1] * (rank == destination) for rank in range(self._ranks)]
        received = [count * (rank == source) for rank in range(self._ranks)]
        return start_row_exchange(x.transpose(0, 1)[: sum(sent)], sent, received, self._group)().transpose(
            0, 1
        )


class _Halo(_AllGather):
    """Under a short window, the work is equal already, and a rank needs only the last keys of the rank before it."""

    def __init__(self, ranks: int, length: int, window: int) -> None:
        super().__init__(ranks, length)
        first, self._reach = self._rank * length, window - 1
        self.chunks = [range(first, first + length)]
        self.first_key = max(0, first - self._reach)

    def fetch(self, keys_and_values: Tensor) -> Tensor:
        last = keys_and_values[:, self._length - self._reach :]
        return torch.cat([self._send(last, self._rank + 1, self._rank - 1), keys_and_values], 1)

    def give_back(self, grad: Tensor) -> Tensor:
        of_earlier, own = grad.split([grad.shape[1] - self._length, self._length], 1)
        from_later = self._send(of_earlier, self._rank - 1, self._rank + 1, self._reach)
        own[:, self._length - from_later.shape[1] :] += from_later
        return own

    def trade(self, by_query: Tensor) -> Tensor:
        return by_query


def _exchange(ranks: int, length: int, window: int) -> _AllGather:
    return _Halo(ranks, length, window) if 0 < window <= length + 1 else _AllGather(ranks, length)


def _chunks(
    exchange: _AllGather, query: Tensor, keys_and_values: Tensor, options: ChunkOptions
) -> Iterator[tuple[slice, slice, Chunk]]:
    """Each chunk, with its place among the traded queries and among the fetched keys."""
    first_row = 0
    for positions in filter(None, exchange.chunks):
        first_key = max(0, positions.start - options.window + 1) if options.window else 0
        rows = slice(first_row, first_row := first_row + len(positions))
        columns = slice(first_key - exchange.first_key, positions.stop - exchange.first_key)
        key, value = keys_and_values[:, columns].chunk(2, 2)
        yield rows, columns, Chunk(query[:, rows], key, value, first_key, options)


def _forward(
    query: Tensor,
    keys_and_values: Tensor,
    ranks: int,
    tensors: list[Tensor | None],
    window: int,
    numbers: list[float],
) -> tuple[Tensor, Tensor]:
    options, exchange = _options(tensors, window, numbers), _exchange(ranks, query.shape[1], window)
    chunks = _chunks(exchange, exchange.trade(query), exchange.fetch(keys_and_values), options)
    results, log_sums = zip(*(attend_chunk(chunk) for _, _, chunk in chunks), strict=True)
    return exchange.trade(torch.cat(results, 1)).contiguous(), torch.cat(log_sums, 2)


def _backward(
    saved: list[Tensor], ranks: int, tensors: list[Tensor | None], window: int, numbers: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the keys and values, and the sinks. The last is empty if there are none."""
    query, keys_and_values, result, log_sums, grad = saved
    options, exchange = _options(tensors, window, numbers), _exchange(ranks, query.shape[1], window)
    query, result, grad = exchange.trade(torch.cat([query, result, grad], 2)).chunk(3, 2)
    fetched = exchange.fetch(keys_and_values)
    # Many ranks add to a key's gradient, so it is summed in fp32.
    grad_fetched = fetched.new_zeros(fetched.shape, dtype=torch.promote_types(fetched.dtype, torch.float32))
    grad_query = query.new_empty(query.shape)
    grad_sinks = query.new_empty(0) if options.sinks is None else torch.zeros_like(options.sinks)
    for rows, columns, chunk in _chunks(exchange, query, fetched, options):
        grads = chunk_gradients(chunk, result[:, rows], log_sums[:, :, rows], grad[:, rows])
        grad_query[:, rows] = grads.query
        torch._foreach_add_(grad_fetched[:, columns].chunk(2, 2), [grads.key, grads.value])
        if grads.sinks is not None:
            grad_sinks += grads.sinks
        del grads  # They are as large as the fetched keys.
    own = exchange.give_back(grad_fetched).to(fetched.dtype)
    return exchange.trade(grad_query).contiguous(), own.contiguous(), grad_sinks


def _largest(
    query: Tensor, key: Tensor, ranks: int, starts: Tensor | None, window: int, scale: float
) -> Tensor:
    options, exchange = (
        ChunkOptions(starts, None, None, window, scale, 0, 0),
        _exchange(ranks, query.shape[1], window),
    )
    chunks = _chunks(exchange, exchange.trade(query), exchange.fetch(key).repeat(1, 1, 2, 1), options)
    largest = torch.cat([largest_chunk_scores(chunk) for _, _, chunk in chunks], 1)
    return exchange.trade(largest).squeeze(3).float().contiguous()


def _options(tensors: list[Tensor | None], window: int, numbers: list[float]) -> ChunkOptions:
    """An operator takes only tensors, numbers and lists of them, so it gets the options in those pieces."""
    (starts, sinks, head_keys), (scale, softcap, dropout_p) = tensors, numbers
    return ChunkOptions(starts, sinks, head_keys, window, scale, softcap, dropout_p)


# torch.compile gets opaque operators, since the code above differs from rank to rank.
_forward_operator = torch.library.custom_op("megalm::gathered_attention", _forward, mutates_args=())
_backward_operator = torch.library.custom_op(
    "megalm::gathered_attention_backward", _backward, mutates_args=()
)
_largest_operator = torch.library.custom_op("megalm::largest_gathered_scores", _largest, mutates_args=())


@_forward_operator.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(heads, batch, length, dtype=torch.float32)


@_backward_operator.register_fake
def _(saved: list[Tensor], ranks: int, tensors: list[Tensor | None], *_: Any) -> tuple[Tensor, ...]:
    (query, keys_and_values, *_others), sinks = saved, tensors[1]
    grad_sinks = query.new_empty(0) if sinks is None else torch.empty_like(sinks)
    return query.new_empty(query.shape), keys_and_values.new_empty(keys_and_values.shape), grad_sinks


@_largest_operator.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.float32)


class _GatheredAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys_and_values: Tensor, ranks: int, *options: Any) -> Tensor:
        starts, sinks, head_keys, window, *numbers = options
        run = _forward_operator if torch.compiler.is_compiling() else _forward
        result, log_sums = run(query, keys_and_values, ranks, [starts, sinks, head_keys], window, numbers)
        ctx.save_for_backward(query, keys_and_values, result, log_sums, starts, sinks, head_keys)
        ctx.ranks, ctx.window, ctx.numbers = ranks, window, numbers
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, starts, sinks, head_keys = ctx.saved_tensors
        run = _backward_operator if torch.compiler.is_compiling() else _backward
        grad_query, grad_keys_and_values, grad_sinks = run(
            [*saved, grad], ctx.ranks, [starts, sinks, head_keys], ctx.window, ctx.numbers
        )
        return (
            grad_query,
            grad_keys_and_values,
            None,
            None,
            None if sinks is None else grad_sinks,
            *[None] * 5,
        )


def gathered_attention(
    query: Tensor, key: Tensor, value: Tensor, ranks: int, options: ChunkOptions
) -> Tensor:
    """Causal attention over a sequence that is cut into consecutive parts on `ranks` context ranks."""
    return _GatheredAttention.apply(query, torch.cat([key, value], 2), ranks, *options)


def largest_gathered_scores(query: Tensor, key: Tensor, ranks: int, options: ChunkOptions) -> Tensor:
    """The largest score of each of this rank's queries [batch, queries, heads], before any soft-capping."""
    run = _largest_operator if torch.compiler.is_compiling() else _largest
    return run(query.detach(), key.detach(), ranks, options.starts, options.window, options.scale)
