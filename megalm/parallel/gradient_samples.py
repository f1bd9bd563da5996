"""Sampling the gradients on their way into DeepSpeed's engine, which shards them at once."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import Shard
from megalm.runtime.errors import RunFailed

_SAMPLES = 2**14
# This allows for communication in half precision. A dropped or doubled term is off by far more.
_TOLERANCE = 0.05


class GradientSamples:
    """Sums evenly spaced elements of each parameter's local gradient over the backward passes, until `stop`."""

    def __init__(self, parameters: Mapping[str, Any], sizes: Mapping[str, int], device: torch.device) -> None:
        self._parameters, self._sizes = parameters, sizes
        # An odd stride visits every column of a matrix whose width is a power of two.
        self._strides = {name: math.ceil(size / _SAMPLES) | 1 for name, size in sizes.items()}
        counts = [math.ceil(sizes[name] / self._strides[name]) for name in parameters]
        self._flat = torch.zeros(2, sum(counts), device=device)  # The sums, and the sums of the magnitudes.
        self._sums = dict(zip(parameters, self._flat.split(counts, 1), strict=True))
        self._hooks = [own.register_hook(partial(self._add, name)) for name, own in parameters.items()]

    def _add(self, name: str, grad: Tensor | None) -> None:
        if grad is not None:
            sample = grad.detach().reshape(-1)[:: self._strides[name]].float()
            self._sums[name].add_(torch.stack([sample, sample.abs()]))

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def shards(self) -> list[Shard]:
        return [Shard(mpu.Box.whole(name, sums[0].shape), sums[0]) for name, sums in self._sums.items()]

    def check_zero_3(self) -> bool:
        """Between the last backward pass and the update: compare ZeRO-3's reduced gradients with a plain sum.

        Every rank must call it, and all raise if any differs. It returns False if an overflow left nothing to compare.
        """
        from deepspeed.utils import safe_get_local_grad

        self.stop()
        dist.all_reduce(self._flat, group=mpu.get_data_parallel_group())
        self._flat /= mpu.get_data_parallel_world_size()  # The engine averages.
        errors = self._flat.new_zeros(len(self._parameters))
        for number, (name, parameter) in enumerate(self._parameters.items()):
            length, stride = parameter.partition_numel(), self._strides[name]
            start = mpu.get_data_parallel_rank() * length
            partition = safe_get_local_grad(parameter)[: max(0, self._sizes[name] - start)]
            reduced = partition[-start % stride :: stride].to(errors.device)
            if len(reduced):
                expected, magnitudes = self._sums[name][:, math.ceil(start / stride) :][:, : len(reduced)]
                errors[number] = (reduced - expected).abs().max() / magnitudes.max().clamp(min=1e-30)
        errors = errors.nan_to_num(math.inf, math.inf)
        overflowed = (~self._flat.isfinite().all()).float().view(1)
        dist.all_reduce(verdict := torch.cat([errors, overflowed]), dist.ReduceOp.MAX)
        *worst, overflow = verdict.tolist()
        if overflow or math.inf in worst:
            return False
        if (error := max(worst)) > _TOLERANCE:
            raise RunFailed(
                f"ZeRO-3's gradient of {list(self._parameters)[worst.index(error)]} is off by {error:.0%} from a plain "
                "sum over the ranks, so nothing was updated. Use parallel.backend=fsdp, or parallel.zero=2."
            )
        return True
