"""Time spent in each phase of a step, measured without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.profiler import record_function


class _Stopwatch:
    def __init__(self, timers: "PhaseTimers", name: str) -> None:
        self._timers, self._name, self._running = timers, name, ExitStack()

    def start(self) -> None:
        self._running.enter_context(self._timers.phase(self._name))

    def stop(self) -> None:
        self._running.close()


class PhaseTimers:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []
        self._stopwatches: dict[str, _Stopwatch] = {}

    def __call__(self, name: str) -> _Stopwatch:
        """Return a timer with `start` and `stop`, like Megatron's."""
        return self._stopwatches.setdefault(name, _Stopwatch(self, name))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block, and label it in the trace if the profiler is running."""
        labelled = record_function(name) if torch.autograd._profiler_enabled() else nullcontext()
        with labelled, self._timed(name):
            yield

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        if self._on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((name, start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the phases within the block, which is no part of a step."""
        kept = self._seconds, self._events
        self._seconds, self._events = defaultdict(float), []
        try:
            yield
        finally:
            self._seconds, self._events = kept

    def collect(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last call. Call it between steps."""
        for name, start, end in self._events:
            end.synchronize()
            self._seconds[name] += start.elapsed_time(end) / 1000
        seconds, self._seconds, self._events = dict(self._seconds), defaultdict(float), []
        return seconds
