"""An exponential moving average (EMA) of the weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from megalm.contracts import Backend, Shard
from megalm.training.callbacks.evaluation import evaluate
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult


class WeightAverage(Callback):
    """Averages this rank's shards of the fp32 master weights, except the `frozen` ones.

    Until 1 / (1 - decay) updates have been made it is their plain mean, so the initial weights leave no trace.
    """

    def __init__(self, backend: Backend, decay: float, frozen: Collection[str], eval_every: int) -> None:
        self._backend, self._decay, self._eval_every = backend, decay, eval_every
        self._weights = [shard for shard in backend.state().shards["model"] if shard.box.name not in frozen]
        self.shards = [replace(shard, tensor=torch.empty_like(shard.tensor)) for shard in self._weights]
        self._updates = 0

    def restart(self) -> None:
        """Set the average to the present weights."""
        torch._foreach_copy_(_tensors(self.shards), _tensors(self._weights))

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if result.skipped is None:
            self._updates += 1
            share = max(1 - self._decay, 1 / self._updates)
            torch._foreach_lerp_(_tensors(self.shards), _tensors(self._weights), share)
        if loop.is_due(self._eval_every) and "valid_loss" in loop.step_metrics:
            self._swap()
            try:
                losses = evaluate(loop.task, self._backend.evaluate, loop.world, "valid", with_scores=False)
            finally:
                self._swap()
            loop.record({"valid_loss_ema": losses["valid_loss"]})

    @torch.no_grad()
    def _swap(self) -> None:
        self._backend.state()  # It waits until no collective is writing to the weights.
        for weight, average in zip(_tensors(self._weights), _tensors(self.shards), strict=True):
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)
        self._backend.adopt()

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = state["updates"]


def _tensors(shards: list[Shard]) -> list[torch.Tensor]:
    return [shard.tensor for shard in shards]
