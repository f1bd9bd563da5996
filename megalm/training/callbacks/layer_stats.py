"""The norms of each layer's weights, gradients and updates, and its largest attention logit."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from megalm.contracts import Shard
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult

# In a model that transformers runs, the first number in a name is that of the block.
_BLOCK = re.compile(r"(?:(encoder\.)?blocks|transformers\..*?)\.(\d+)\.")


class LogitProbe(Protocol):
    is_watching: bool

    def largest_by_layer(self) -> dict[str, float]:
        """Those of the step that was watched. Every rank must call it."""


class LayerStats(Callback):
    """Logs a row every few steps. The other steps do no extra work."""

    def __init__(self, every: int, probe: LogitProbe) -> None:
        self._every, self._probe = every, probe
        self._before: list[Tensor] | None = None  # The weights before a step that is due.
        self._hook: Any = None

    def start(self, loop: Loop) -> None:
        self._prepare_next_step(loop)

    def _prepare_next_step(self, loop: Loop) -> None:
        self._probe.is_watching = (loop.progress.step + 1) % self._every == 0 and not loop.stopping
        if self._probe.is_watching:
            self._before = [shard.tensor.to("cpu", copy=True) for shard in _own(_weights(loop))]
            # A CUDA graph would replay the passes without the probe. It is not used while a module has a hook.
            self._hook = loop.backend.model.register_forward_pre_hook(lambda *_: None)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._before is not None and result.skipped is None:
            loop.record(self._row(loop, result, self._before))
        self.close()
        self._prepare_next_step(loop)

    def _row(self, loop: Loop, result: StepResult, before: list[Tensor]) -> dict[str, float]:
        weights = _own(_weights(loop))
        changes = (
            shard.tensor - old.to(shard.tensor.device) for shard, old in zip(weights, before, strict=True)
        )
        norms = {
            "weight_norm": _norms(loop, weights, (shard.tensor for shard in weights)),
            "gradient_norm": gradient_norms(loop, result.grad_norm),
            "update_norm": _norms(loop, weights, changes),
        }
        norms["largest_attention_logit"] = self._probe.largest_by_layer()
        return {f"{kind}/{layer}": value for kind, values in norms.items() for layer, value in values.items()}

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._before = self._hook = None


def gradient_norms(loop: Loop, unclipped_norm: float | None = None) -> dict[str, float]:
    """The norm of each layer's last gradient, if the backend keeps it. Every rank must call it.

    A step has clipped all its gradients by the same factor, which its `unclipped_norm` undoes.
    """
    gradients = _own(loop.backend.gradients())
    norms = _norms(loop, gradients, (shard.tensor for shard in gradients))
    total = math.hypot(*norms.values())
    if unclipped_norm is None or not 0 < total < math.inf:
        return norms
    return {layer: norm * (unclipped_norm / total) for layer, norm in norms.items()}


def _weights(loop: Loop) -> list[Shard]:
    return loop.backend.state().shards["model"]


def _own(shards: Iterable[Shard]) -> list[Shard]:
    """Of the ranks that hold copies of a shard, the first counts it."""
    return [shard for shard in shards if shard.copy == 0]


def layer_of(name: str) -> str:
    """How the metrics name the layer of a tensor or a module."""
    if block := _BLOCK.match(name):
        return f"{'encoder_' * bool(block[1])}layer_{int(block[2]) + 1}"
    return "embedding" if "embedding." in name else "other"


def _norms(loop: Loop, shards: list[Shard], values: Iterable[Tensor]) -> dict[str, float]:
    squares: dict[str, Any] = defaultdict(float)
    for shard, own in zip(shards, values, strict=True):
        squares[layer_of(shard.box.name)] += torch.linalg.vector_norm(own, dtype=torch.float64) ** 2
    totals = loop.world.sum({layer: float(square) for layer, square in squares.items()})
    return {layer: math.sqrt(totals[layer]) for layer in sorted(totals)}
