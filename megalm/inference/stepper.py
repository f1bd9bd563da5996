"""The forward pass of a decoding step: eager on a dynamic KV cache, or a CUDA graph on a static one."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import mpu
from megalm.models import Decoder
from megalm.nn.kv_cache import KVCache
from megalm.nn.moe import experts_wait_for_host
from megalm.runtime import cuda_graphs

LAST = (slice(None), -1)

_EAGER_STEPS = 8  # Many texts meet a stop string at once, however many tokens they are allowed.
_STEPS_TO_PAY = 32  # A capture takes as long as many eager steps, so this many must remain.
_CAPACITY_MULTIPLE = 256
_MASK_ALIGNMENT = 16  # The memory-efficient attention kernel pads a mask of any other width in each layer.
# The warm-up and two replays. A value that the capture froze is still right in the first replay.
_CHECKED_STEPS = 3
# The two steps use different attention kernels, so they differ by rounding. fp32's tolerance allows for TF32.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FP32_TOLERANCE = 0.005


@dataclass
class _Verdict:
    """Whether a model's CUDA graphs have been checked, or have failed. It is kept from one batch to the next."""

    switch: mpu.FastPath = field(default_factory=lambda: mpu.FastPath("CUDA graphs for decoding"))
    checked: bool = False


_verdicts: WeakKeyDictionary[Decoder, _Verdict] = WeakKeyDictionary()


def _is_capturable(model: Any, device: torch.device) -> bool:
    """Whether the forward pass launches the same kernels in each step, and no collectives."""
    return (
        cuda_graphs.can_capture(device)
        and isinstance(model, Decoder)
        and not model.training
        and mpu.get_model_parallel_world_size() == 1
        and len(model.stages) == 1
        and not model.is_expert_parallel
        and not experts_wait_for_host(model.config, device, next(model.parameters()).dtype)
        # Autocast frees its copies of the weights when its context ends, which may be between two steps.
        and not torch.is_autocast_enabled(device.type)
        # A replay runs no hook. FSDP and ZeRO-3 gather their parameters in hooks.
        and not cuda_graphs.count_hooks(model)
    )


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _capacity(needed_now: int, needed_at_most: int) -> int:
    """Size a static cache at 1.5 times the present need, or at the final need if another capture would not pay."""
    capacity = _round_up(needed_now * 3 // 2, _CAPACITY_MULTIPLE)
    nearly_enough = needed_at_most < capacity + _STEPS_TO_PAY
    return _round_up(needed_at_most, _MASK_ALIGNMENT) if nearly_enough else capacity


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any row. Rows are centred first, since softmax ignores a shift."""
    error = (logits.float() - expected.float()).std(1) / expected.float().std(1).clamp(min=1e-6)
    return float(error.nan_to_num(math.inf, math.inf).max())


class _GraphedStep:
    """A static cache and the graph of a step on it. `rows` are the cache's rows that are still live."""

    def __init__(self, model: Decoder, cache: KVCache, tokens: Tensor, switch: mpu.FastPath) -> None:
        self.cache, self.calls = cache, 0
        self.rows = torch.arange(len(tokens), device=tokens.device)
        self._tokens = torch.zeros_like(tokens)
        self._function = cuda_graphs.GraphedFunction(
            lambda inputs: model(inputs["tokens"], cache=cache, select=LAST), switch
        )

    def __call__(self, tokens: Tensor) -> Tensor:
        self.calls += 1
        with torch.cuda.device_of(tokens):  # A graph is captured on the current device.
            if len(tokens) == len(self._tokens):
                return self._function({"tokens": tokens})
            return self._function({"tokens": self._tokens.index_copy_(0, self.rows, tokens)})[self.rows]


class Stepper:
    """Runs the model on the next tokens of one batch, and holds its KV cache.

    Prompts and the first steps run eagerly on a dynamic cache. Where a CUDA graph pays, the cache then becomes
    static. From there on, only a cache that is full needs another capture: a finished row stays as a dead row,
    and a context that is read again is copied into the same buffers.
    """

    def __init__(self, model: Any, device: torch.device, window: int | None, may_capture: bool) -> None:
        self._model = model
        self._dynamic: KVCache | None = None
        self._graphed: _GraphedStep | None = None
        self._restarted = False  # Whether the dynamic cache has a context that the static one lacks.
        self._steps = 0
        self._verdict: _Verdict | None = None  # None where every step is eager.
        if may_capture and _is_capturable(model, device):
            self._verdict = _verdicts.setdefault(model, _Verdict())
            self._most_keys = min(window or math.inf, model.config.attention_span or math.inf)

    def restart(self, cache: KVCache, kept: Tensor | None) -> None:
        """Switch to this empty cache. If rows have finished since the last step, `kept` indexes the remaining ones."""
        self._dynamic, self._restarted = cache, True
        if self._graphed is not None and kept is not None:
            self._graphed.rows = self._graphed.rows[kept]

    def select(self, kept: Tensor) -> None:
        """Keep only these rows of the last step. The indices must be in ascending order."""
        if self._dynamic is not None:
            self._dynamic.select(kept)
        if self._graphed is not None:
            self._graphed.rows = self._graphed.rows[kept]
            self._graphed.cache.retire_all_but(self._graphed.rows)

    def prefill(self, tokens: Tensor) -> Tensor:
        """Run `tokens` [rows, any] eagerly, and return the last one's logits [rows, vocab]."""
        assert self._dynamic is not None
        return self._model(tokens, cache=self._dynamic, select=LAST)

    def step(self, tokens: Tensor, longest: int, remaining: int) -> Tensor:
        """Return the logits [rows, vocab] that follow `tokens` [rows, any].

        longest: the length of the longest row's context, with `tokens`.
        remaining: the most steps that are still to run, this one included.
        """
        verdict = self._verdict
        if verdict is None or tokens.shape[1] > 1 or (self._dynamic is not None and not self._dynamic.length):
            return self.prefill(tokens)
        self._steps += 1
        worth_capturing = self._steps > _EAGER_STEPS and remaining >= _STEPS_TO_PAY
        if self._graphed is None and (not worth_capturing or verdict.switch.error is not None):
            return self.prefill(tokens)
        graphed = self._prepare(tokens, longest, remaining, verdict)
        if graphed is None:
            return self.prefill(tokens)
        if self._dynamic is None:
            return graphed(tokens)
        return self._checked_step(graphed, tokens, verdict)

    def _prepare(
        self, tokens: Tensor, longest: int, remaining: int, verdict: _Verdict
    ) -> _GraphedStep | None:
        """Update the static cache, with room for this step. The dynamic one is kept until the graph is checked."""
        graphed, source = self._graphed, self._dynamic
        needed = int(min(longest, self._most_keys))
        if graphed is None or graphed.cache.length < needed:
            if source is None:
                assert graphed is not None
                source = graphed.cache
                source.select(graphed.rows)  # A capture is due anyway, so the dead rows can go.
            graphed = self._graphed = None
            capacity = _capacity(needed, int(min(longest + remaining - 1, self._most_keys)))
            keep = source is self._dynamic and not verdict.checked
            try:
                static = source.to_static(capacity, keep=keep)
            except torch.OutOfMemoryError:
                if not keep:
                    raise
                self._verdict = None  # The check needs both caches, so it waits for a smaller batch.
                return None
            graphed = self._graphed = _GraphedStep(self._model, static, tokens, verdict.switch)
        elif self._restarted:
            assert source is not None
            graphed.cache.load(source, graphed.rows)
        self._restarted = False
        if verdict.checked:
            self._dynamic = None
        return graphed

    def _checked_step(self, graphed: _GraphedStep, tokens: Tensor, verdict: _Verdict) -> Tensor:
        """Run the step on both caches, and give up the graph if they disagree. The eager logits are returned."""
        expected = self.prefill(tokens)
        error = _relative_error(graphed(tokens), expected)
        if not expected.isfinite().all():  # The graph is not to blame.
            return expected
        if error > _TOLERANCES.get(next(self._model.parameters()).dtype, _FP32_TOLERANCE):
            verdict.switch.fail(f"its logits differ from the eager step's by {error:.1%}")
        if verdict.switch.error is not None:
            self._graphed = None
        elif graphed.calls >= _CHECKED_STEPS:
            verdict.checked = True
        return expected
