"""Elastic weight consolidation (Kirkpatrick et al. 2017). It works on the backend's shards, outside the passes."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megalm.contracts import Batch, LocalShard, LossTerm, Shard
from megalm.losses.base import Outcome, Terms, passes


class Consolidation(Terms):
    """The sum of F (w - w0)^2. `watch` the trained weights, and then `estimate` F or load `shards`."""

    def __init__(self, weight: float) -> None:
        self.terms = [LossTerm("ewc", weight)]
        self._held: list[tuple[LocalShard, Tensor, Tensor]] = []  # With F and w0.

    def watch(self, local_shards: Sequence[LocalShard]) -> None:
        self._held = [
            (held, torch.zeros_like(held.tensor), torch.zeros_like(held.tensor)) for held in local_shards
        ]

    def estimate(self, examples: Iterable[int]) -> None:
        """As each count of `examples` is drawn, the holdings have their batch's gradient."""
        total = 0
        for count in examples:
            total += count
            for held, fisher, _ in self._held:
                if held.tensor.grad is not None:
                    fisher.addcmul_(held.tensor.grad, held.tensor.grad)
        for held, fisher, start in self._held:
            fisher.div_(max(total, 1))
            start.copy_(held.tensor.detach())

    def shards(self) -> list[Shard]:
        return [
            s
            for held, fisher, start in self._held
            for s in held.shards(fisher, ".fisher") + held.shards(start, ".start")
        ]

    @torch.no_grad()
    def measure(self, device: torch.device, applies: bool = True) -> None:
        """Before each step, on every rank."""
        self._applies = applies
        own = torch.zeros(
            2, device=self._held[0][0].tensor.device
        )  # The penalty, and the learned temperature less 1.
        for held, fisher, start in self._held:
            if held.copy == 0:
                own[0] += (fisher * (held.tensor - start).square()).sum()
                own[1] += (held.tensor - 1).sum() if held.name == "embedding.temperature" else 0
        own = own.to(device)
        if dist.is_initialized():
            dist.all_reduce(own)
        self._penalty, self._temperature = own[0], own[1] + 1

    @torch.no_grad()
    def add_gradients(self, loss_scale: float) -> None:
        factor = (2 * self._applies * self.terms[0].weight * loss_scale * self._temperature).to(
            self._held[0][0].tensor.device
        )
        for held, fisher, start in self._held:
            if held.tensor.grad is not None:
                held.tensor.grad.addcmul_(fisher * factor, held.tensor - start)

    def counts(self, batch: Batch) -> list[Tensor]:
        return [passes(batch)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        return [outcome.calibrated(self._penalty)]
