"""Before its first step, a job compares the gradients of its fast paths with those of plain eager PyTorch."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import mpu
from megalm import generators
from megalm.config import Config
from megalm.contracts import Batch, Shard
from megalm.engine import Loop, loss_factors
from megalm.errors import RunFailed
from megalm.memory import is_out_of_memory
from megalm.models import Decoder

_log = logging.getLogger(__name__)

# The largest relative error of a parameter's gradient. Fused kernels round less often than eager ones, so the two
# differ by the rounding of the precision, summed over the layers. A faulty kernel is off by far more.
_TOLERANCES = {"fp32": 2e-3, "tf32": 0.03, "fp16": 0.05, "bf16": 0.1, "fp8": 0.3}
_WITH_ROUTING = {
    "fp32": 0.05,
    "tf32": 0.1,
    "fp16": 0.15,
    "bf16": 0.3,
    "fp8": 0.5,
}  # Rounding reroutes a few tokens.
# A gradient that is 0 in theory, as that of a key's bias, is all rounding. It is measured against the others' size.
_NOISE_FLOOR = 0.1


def check_fast_paths(loop: Loop, model: Decoder, config: Config) -> None:
    """Turn off, on all ranks, each fast path that fails or gives other gradients. It leaves no trace in the run."""
    if not (candidates := loop.fast_paths):
        return
    _log.info("Checking %s against eager PyTorch.", ", ".join(path.name for path in candidates))
    with loop.world.taking_its_time():
        check = _Comparison(loop, model, config, candidates)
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

    def __init__(self, loop: Loop, model: Decoder, config: Config, paths: Sequence[mpu.FastPath]) -> None:
        self._loop, self._paths = loop, paths
        precision: str = config.train.precision
        precision = "tf32" if precision == "fp32" and config.train.tf32 else precision
        routes = config.model.experts or config.model.adaptor_experts
        self._tolerance = (_WITH_ROUTING if routes else _TOLERANCES)[precision]
        self._batches = [loop.task.micro_batches(loop.progress.step + ahead)[0] for ahead in (1, 2)]
        self._factors = loss_factors(loop.task, self._batches)[1]
        self._use([])
        with _recomputing(model):  # Eager blocks keep more activations than compiled ones.
            shards = self._gradients(self._batches, self._factors)
        self._reference = [shard.tensor.to("cpu", torch.float32, copy=True) for shard in shards]

    def _use(self, wanted: Collection[mpu.FastPath]) -> None:
        for path in self._paths:
            path.enabled = path in wanted
        self._loop.backend.forget_graphs()

    def _gradients(self, batches: Sequence[Batch], factors: Tensor) -> list[Shard]:
        with generators.preserved():  # So that a kernel which draws its own dropout draws the same each time.
            return self._loop.backend.differentiate(
                batches, self._loop.task.loss_sums, factors, training=True
            )

    def _on_any_rank(self, fault: str | None) -> str | None:
        faults = enumerate(self._loop.world.gather(fault))
        return next((f"on rank {rank}, {own}" for rank, own in faults if own is not None), None)

    def known_error(self, path: mpu.FastPath) -> str | None:
        """Why `path` has already failed to compile or to run on some rank."""
        return self._on_any_rank(path.error and f"it failed with {path.error}")

    def fault_of(self, wanted: Collection[mpu.FastPath]) -> str | None:
        """What is wrong on any rank with just these paths turned on. They stay turned on."""
        self._use(wanted)
        first, second = self._batches
        try:
            # These passes compile and capture. Whatever they freeze of the batch or the factors is wrong below.
            self._gradients([second, second], self._factors / 2)
            fault = self._mismatch(self._gradients([first, second], self._factors))
        except Exception as error:
            if is_out_of_memory(error) or not wanted:
                raise
            _log.debug("The fast path failed.", exc_info=True)
            fault = f"it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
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
        for shard, expected, norm in reversed(pairs):
            size = max(norm, _NOISE_FLOOR * typical * math.sqrt(expected.numel()))
            gap = _norm(shard.tensor - expected.to(shard.tensor.device))
            if not gap <= self._tolerance * size:
                return f"the gradient of {shard.box.name} is off by {gap / (size or 1):.1%} of its norm."
        return None


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))


@contextmanager
def _recomputing(model: Decoder) -> Iterator[None]:
    before, model.recompute = model.recompute, model.recompute or mpu.checkpoint
    try:
        yield
    finally:
        model.recompute = before
