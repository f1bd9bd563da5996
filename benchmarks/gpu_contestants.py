"""What runs in each process of the GPU benchmark: a rehearsal, the timed steps, and one step under the profiler."""

import gc
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import loops
import titan
import torch
from gpu_shapes import Shape
from racing import Stepped, device
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from megalm.config import Config
from megalm.training import Callback, Loop
from mpu import FastPath

LOOPS: dict[str, Callable[..., None]] = {
    "megalm": loops.megalm,
    "torchtitan": titan.torchtitan,
    "transformers": loops.transformers_by_block,
}
# A kernel is of the first kind whose pattern its name holds. Inductor names a kernel after the operators near it,
# attention and matmuls among them, so its kernels come before those.
KINDS = {
    "Loss": r"cross_entropy|log_softmax|nll_loss|softmaxforward|softmaxbackward",
    "Fused": r"^triton_(poi|red|per|for|mix|unk)",
    "Attention": r"flash|fmha|sdpa|attention|cudnn",
    "Matmul": r"gemm|gemv|nvjet|cutlass|cublas|^triton_tem|^aten::(add|b|_scaled_|_grouped_)?mm",
    "Optimizer": r"adam|multi_tensor|foreach|lpnorm",
    "Other": r"",
}
_REHEARSAL_VOCABULARY, _KERNELS_KEPT = 512, 30


class Contestant(NamedTuple):
    model: str
    framework: str
    precision: str
    shape: Shape
    compiled: bool = True

    def __str__(self) -> str:
        return f"{self.model}, {self.framework}, {self.precision}"

    def config(self) -> Config:
        return self.shape.config(precision=self.precision, compile=self.compiled, cuda_graphs=self.compiled)


def kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.lower()))


class _Enough(Exception):
    """It ends a loop that would step for ever."""


def _rehearse(contestant: Contestant) -> None:
    """One step of one block with a small vocabulary. It fills the compiler's caches, and needs little memory."""

    def stop(tokens: float) -> None:
        raise _Enough

    shape = contestant.shape._replace(layers=1, vocab=_REHEARSAL_VOCABULARY, micro_batches=2)
    config = contestant._replace(shape=shape).config().replace("run", dir=mkdtemp(dir="."))
    with suppress(_Enough):
        LOOPS[contestant.framework](stop, config)
    gc.collect()
    if device().type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _kernel_times(profiler: profile) -> Counter[str]:
    """Milliseconds by the name of the kernel, or on the CPU by that of the operator."""
    times: Counter[str] = Counter()
    for event in profiler.events():
        if event.is_user_annotation:
            continue
        if device().type == "cpu":
            times[event.name] += event.self_cpu_time_total / 1000
        elif event.device_type == DeviceType.CUDA:
            times[event.name] += event.time_range.elapsed_us() / 1000
    return times


class _FastPaths(Callback):
    paths: Sequence[FastPath] | None = None  # It stays None for a peer.

    def start(self, loop: Loop) -> None:
        self.paths = loop.fast_paths


def _details(profiler: profile, fast_paths: Sequence[FastPath] | None) -> dict[str, Any]:
    times = _kernel_times(profiler)
    details: dict[str, Any] = {
        "kinds_ms": {kind: sum(ms for name, ms in times.items() if kind_of(name) == kind) for kind in KINDS},
        "kernels_ms": [(name[:200], kind_of(name), ms) for name, ms in times.most_common(_KERNELS_KEPT)],
    }
    if fast_paths is not None:
        details["on"] = [path.name for path in fast_paths if path.enabled and not path.error]
        details["off"] = [f"{path.name} ({path.error})" for path in fast_paths if path.error]
    return details


def contend(stepped: Stepped, contestant: Contestant, rehearses: bool, steps: int, report: Path) -> None:
    """The rehearsal counts as a step. After `steps` more, it profiles one and writes what it found to `report`."""
    if rehearses:
        _rehearse(contestant)
        stepped(0)
    on_gpu, done, watcher = device().type == "cuda", 0, _FastPaths()
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])

    def after_step(tokens: float) -> None:
        nonlocal done
        done += 1
        if done == steps + 1:
            profiler.stop()  # It waits for the device.
            report.write_text(json.dumps(_details(profiler, watcher.paths)))
        stepped(tokens)
        if done == steps:
            profiler.start()

    callbacks = [watcher] if contestant.framework == "megalm" else []
    LOOPS[contestant.framework](after_step, contestant.config(), *callbacks)
