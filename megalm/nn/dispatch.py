"""Sorting tokens by expert, and sending them to the ranks that hold their experts.

Both passes only gather rows and never scatter them, so every sum has a fixed order and repeats bit for bit.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mpu
from megalm.nn.routing import Routes

# Gets the rows [rows, hidden] sorted by expert, the row at which each expert ends, each row's routing weight
# [rows, 1], and each row's RNG key or None. It returns the weighted results [rows, hidden].
RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _take(x: Tensor, index: Tensor) -> Tensor:
    """The rows that `index` [n] names or, for an `index` [n, k], the sum of each k rows."""
    if index.dim() == 1 or index.shape[1] == 1:
        return x.index_select(0, index.flatten())
    return F.embedding_bag(index, x.contiguous(), mode="sum")


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, way_back: Tensor) -> Tensor:
        ctx.save_for_backward(way_back)
        return _take(x.detach(), index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _take(grad, *ctx.saved_tensors), None, None


class _SortedByExpert:
    """One row for each of the `choices` [tokens, k], in the order of their experts."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        sorted_choices, self._order = choices.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=choices.device)
        self.ends = torch.searchsorted(sorted_choices, numbers, right=True, out_int32=True)
        self._token_of_row = self._order // choices.shape[1]
        rows = torch.arange(choices.numel(), device=choices.device)
        self._rows_of_token = torch.empty_like(rows).scatter(0, self._order, rows).view(choices.shape)

    def spread(self, x: Tensor) -> Tensor:
        """From [tokens, features] to [rows, features]."""
        return _Take.apply(x, self._token_of_row, self._rows_of_token)

    def spread_keys(self, keys: Tensor | None) -> Tensor | None:
        return None if keys is None else keys[self._token_of_row]

    def sort(self, by_choice: Tensor) -> Tensor:
        """From a value for each choice to [rows, 1]."""
        return _Take.apply(by_choice.reshape(-1, 1), self._order, self._rows_of_token.flatten())

    def sum_by_token(self, rows: Tensor) -> Tensor:
        return _Take.apply(rows, self._rows_of_token, self._token_of_row)


def through_experts(run: RunExperts, x: Tensor, routes: Routes, experts: int, keys: Tensor | None) -> Tensor:
    """The weighted sum of the experts' results for `x` [batch, seq, hidden], with all experts on this rank.

    All shapes are fixed, and the host waits for nothing. A choice that is not kept is computed with the weight 0.
    """
    weights = routes.weights if routes.kept is None else routes.weights * routes.kept
    by_expert = _SortedByExpert(routes.choices.flatten(0, 1), experts)
    rows, row_keys = (
        by_expert.spread(x.flatten(0, 1)),
        by_expert.spread_keys(keys if keys is None else keys.flatten()),
    )
    results = run(rows, by_expert.ends, by_expert.sort(weights.to(x.dtype)), row_keys)
    return by_expert.sum_by_token(results).view(x.shape)


def through_expert_ranks(
    run: RunExperts,
    x: Tensor,
    routes: Routes,
    experts: int,
    keys: Tensor | None,
    meanwhile: Callable[[], object],
) -> Tensor:
    """The same under expert parallelism. Only the choices that are kept travel, so the host waits for their counts.

    `meanwhile` is called twice: while the rows travel to their experts, and while the results travel back.
    """
    ranks = mpu.get_expert_parallel_world_size()
    # The choices that are not kept are sorted to the end, and cut off.
    choices = routes.choices if routes.kept is None else routes.choices.where(routes.kept, experts)
    outgoing = _SortedByExpert(choices.flatten(0, 1), experts)
    counts = outgoing.ends.diff(prepend=outgoing.ends.new_zeros(1)).view(ranks, -1)  # [ranks, local experts]
    incoming_counts = mpu.expert_all_to_all(counts)
    sent, received = torch.stack([counts.sum(1), incoming_counts.sum(1)]).tolist()

    def send(rows: Tensor) -> Tensor:
        return mpu.expert_exchange(rows[: sum(sent)], sent, received)

    weights = send(outgoing.sort(routes.weights.to(x.dtype)))
    keys = outgoing.spread_keys(keys if keys is None else keys.flatten())
    keys = keys if keys is None else send(keys)
    arriving = mpu.start_expert_exchange(outgoing.spread(x.flatten(0, 1))[: sum(sent)], sent, received)
    meanwhile()

    # The rows arrive sorted by their sender first, and are sorted again by expert alone.
    local_experts = torch.arange(experts // ranks, device=x.device).repeat(ranks)
    arrived = local_experts.repeat_interleave(incoming_counts.flatten(), output_size=sum(received))
    incoming = _SortedByExpert(arrived.unsqueeze(1), experts // ranks)
    weights, keys = incoming.sort(weights), incoming.spread_keys(keys)
    results = run(incoming.spread(arriving()), incoming.ends, weights, keys)
    returning = mpu.start_expert_exchange(incoming.sum_by_token(results), received, sent)
    meanwhile()
    results = returning()
    if left_out := choices.numel() - len(results):
        results = F.pad(results, (0, 0, 0, left_out))
    return outgoing.sum_by_token(results).view(x.shape)
