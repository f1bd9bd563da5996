"""Before its first step, a job compares the gradients of its fast paths with those of plain eager PyTorch."""

import logging
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

import mpu
from megalm.config import Config
from megalm.contracts import Batch, Shard
from megalm.models import Decoder
from megalm.runtime import generators
from megalm.runtime.errors import RunFailed
from megalm.runtime.memory import is_out_of_memory
from megalm.training import Loop, loss_factors
from megalm.training.run.fast_path import FastPaths
from megalm.training.tolerances import NOISE_FLOOR, gradient_tolerance, tolerance_for_one_parameter

_log = logging.getLogger(__name__)


def check_fast_paths(loop: Loop, model: Decoder, config: Config, paths: FastPaths) -> None:
    """Turn off, on all ranks, each fast path that fails or gives other gradients. It leaves no trace in the run."""
    if not (candidates := paths.in_use()):
        return
    _log.info("Checking %s against eager PyTorch.", ", ".join(path.name for path in candidates))
    with loop.world.taking_its_time():
        check = _Comparison(loop, model, config, paths)
        if check.fault_of(candidates) is None:
            return
        # Add them one at a time, to find those that are to blame.
        kept: list[mpu.FastPath] = []
        for path in candidates:
            if (fault := check.known_error(path) or check.fault_of([*kept, path])) is None:
                kept.append(path)
            else:
                path.error = path.error or fault
                _log.warning("All ranks go on without %s: %s", path.name, fault)
        if (fault := check.fault_of(kept)) is not None:
            raise RunFailed(
                f"The same passes gave other gradients when run again: {fault} Suspect the hardware."
            )


class _Comparison:
    """Two different micro-batches of the run, and their gradients on the reference path."""

    def __init__(self, loop: Loop, model: Decoder, config: Config, paths: FastPaths) -> None:
        self._loop, self._model, self._paths, self._candidates = loop, model, paths, paths.in_use()
        self._tolerance = gradient_tolerance(config, routes_tokens=model.routes_tokens)
        first, second = (loop.task.micro_batches(loop.progress.step + ahead) for ahead in (1, 2))
        # A step's last micro-batch may be shorter than the others, and then has kernels of its own.
        self._batches, self._other_batches = [first[0], second[-1]], [second[0], first[-1]]
        # By one rank's tokens, so that fp16 gradients do not underflow on many ranks.
        self._factors = loss_factors(loop.task, self._batches)[1] * mpu.get_data_parallel_world_size()
        self._use([])
        shards = self._gradients(self._batches, self._factors)
        self._reference = [shard.tensor.to("cpu", torch.float32, copy=True) for shard in shards]

    def _use(self, wanted: Collection[mpu.FastPath]) -> None:
        for path in self._candidates:
            path.enabled = path in wanted
        self._loop.backend.forget_graphs()

    def _gradients(self, batches: Sequence[Batch], factors: Tensor) -> list[Shard]:
        model, recompute = self._model, self._model.recompute
        if not (self._paths.compile.enabled or self._paths.cuda_graphs.enabled):
            # Eager blocks keep more activations than compiled ones, and must fit all the same.
            model.recompute = recompute or mpu.checkpoint
        backend, task = self._loop.backend, self._loop.task
        try:
            # With the generators restored, a kernel that draws its own dropout draws the same each time.
            with generators.preserved():
                return backend.differentiate(batches, task.loss_sums, factors, training=True)
        finally:
            model.recompute = recompute

    def _on_any_rank(self, fault: str | None) -> str | None:
        world = self._loop.world
        return world.find(None if fault is None else f"on rank {world.rank}, {fault}")

    def known_error(self, path: mpu.FastPath) -> str | None:
        """Why `path` has already failed to compile or to run on some rank."""
        return self._on_any_rank(path.error and f"it failed with {path.error}")

    def fault_of(self, wanted: Collection[mpu.FastPath]) -> str | None:
        """What is wrong on any rank with just these paths turned on. They stay turned on."""
        self._use(wanted)
        try:
            # These passes compile and capture. Whatever they freeze of the batch or the factors is wrong below.
            self._gradients(self._other_batches * (1 + self._paths.cuda_graphs.enabled), self._factors / 2)
            fault = self._mismatch(self._gradients(self._batches, self._factors))
        except Exception as error:
            # Failures to compile or capture never get here. After any other, the peers wait in a collective.
            if is_out_of_memory(error) or not wanted or self._loop.world.size > 1:
                names = ", ".join(path.name for path in wanted) or "the reference"
                error.add_note(f"It was raised while checking {names}.")
                raise
            first_line = str(error).strip().partition("\n")[0]
            fault = f"it failed with {type(error).__name__}: {first_line}"
        errors = (f"{path.name} failed with {path.error}" for path in wanted if path.error)
        return self._on_any_rank(next(errors, fault))

    def _mismatch(self, shards: Sequence[Shard]) -> str | None:
        """The parameter nearest to the loss whose gradient differs. One that overflowed in the reference cannot."""
        pairs = [
            (shard, expected, norm)
            for shard, expected in zip(shards, self._reference, strict=True)
            if expected.numel() and math.isfinite(norm := _norm(expected))
        ]
        elements = sum(expected.numel() for _, expected, _ in pairs)
        typical = math.sqrt(sum(norm**2 for *_, norm in pairs) / max(1, elements))
        gaps = [_norm(shard.tensor - expected.to(shard.tensor.device)) for shard, expected, _ in pairs]
        for (shard, expected, norm), gap in reversed(list(zip(pairs, gaps, strict=True))):
            size = max(norm, NOISE_FLOOR * typical * math.sqrt(expected.numel()))
            if not gap <= tolerance_for_one_parameter(self._tolerance) * size:
                return f"the gradient of {shard.box.name} is off by {gap / (size or 1):.1%} of its norm."
        if (gap := math.hypot(*gaps)) > self._tolerance * (size := typical * math.sqrt(elements)):
            return f"the whole gradient is off by {gap / size:.1%} of its norm."
        return None


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))
