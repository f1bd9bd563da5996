"""A trace of a few steps, to see where their time goes."""

import logging
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult

_log = logging.getLogger(__name__)

_WARM_UP_STEPS = 3  # These compile, choose kernels and fill the allocator.
_TABLE_ROWS = 40


class Profile(Callback):
    """Each rank writes a Chrome trace of `steps` steps into `folder`, and a table of its costliest operators."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder = folder
        self._steps = steps
        self._profiler: profile | None = None

    def start(self, loop: Loop) -> None:
        self._last = min(loop.final_step, loop.progress.step + _WARM_UP_STEPS + self._steps)
        self._first = max(loop.progress.step, self._last - self._steps) + 1
        self._begin_if_due(loop)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._profiler is not None and (loop.progress.step == self._last or loop.stopping):
            with loop.world.taking_its_time():
                self._write(self._profiler, loop)
        self._begin_if_due(loop)

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None

    def _begin_if_due(self, loop: Loop) -> None:
        if loop.progress.step + 1 == self._first:
            on_gpu = loop.world.device.type == "cuda"
            self._profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
            self._profiler.start()

    def _write(self, profiler: profile, loop: Loop) -> None:
        self.close()
        self._folder.mkdir(exist_ok=True)
        stem = self._folder / f"rank_{loop.world.rank}"
        profiler.export_chrome_trace(f"{stem}.json")
        cost = "self_device_time_total" if loop.world.device.type == "cuda" else "self_cpu_time_total"
        stem.with_suffix(".txt").write_text(profiler.key_averages().table(cost, _TABLE_ROWS))
        _log.info("The profile of steps %d to %d is in %s.", self._first, loop.progress.step, self._folder)
