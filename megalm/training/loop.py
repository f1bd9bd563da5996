"""The training loop. Everything that is not a step is a callback."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from megalm.contracts import Backend, Batch, State, Task
from megalm.runtime.errors import RunFailed
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.training.step import Request, StepResult, launch_step, read_step, share
from mpu import FastPath


class Histogram(NamedTuple):
    """A histogram in TensorBoard's form: `counts[i]` values lie between `limits[i - 1]` and `limits[i]`."""

    limits: Sequence[float]
    counts: Sequence[float]
    total: float
    squares: float


class Callback:
    """The base class of hooks into the training loop. Every rank calls its callbacks in the order of their list."""

    def start(self, loop: "Loop") -> None:
        """Called before the first step. On a resume, `loop.progress.step` is the checkpoint's step."""

    def requests(self) -> set[Request]:
        """Return `Request.SAVE` or `Request.STOP` to have all ranks save or stop after the current step."""
        return set()

    def after_step(self, loop: "Loop", result: StepResult) -> None:
        """Called after each step, whose number is `loop.progress.step`."""

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        """Called with each row of metrics that any callback passes to `loop.record`."""

    def on_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """Called with the histograms of the weights and gradients by name, every `train.histogram_every` steps."""

    def before_save(self) -> None:
        """Called before a checkpoint is saved. Flush here whatever a resume from this step will not write again."""

    def after_save(self, step: int) -> None:
        """Called on rank 0 once the checkpoint of `step` is committed. It may run in the saving thread."""

    def close(self) -> None:
        """Called after the last step, or after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON data to keep in checkpoints. It must be the same on all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. It is not called if that was empty."""


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0


@dataclass
class Loop:
    """Runs steps from `progress.step` until `last_step` or `stop_at`, or until some rank requests a stop."""

    task: Task
    backend: Backend
    world: World
    timers: PhaseTimers
    last_step: int
    callbacks: Sequence[Callback] = ()
    stop_at: int | None = None
    skip_steps: Collection[int] = ()
    phase_end: int | None = None  # Whatever is due at an interval is due at this step too.
    fast_paths: Sequence[FastPath] = ()  # One that the job has had to drop has an `error`.
    progress: Progress = field(default_factory=Progress)
    step_seconds: float = 0.0
    step_metrics: dict[str, Any] = field(default_factory=dict)
    stopping: bool = False
    new_best: bool = False  # The present step's validation is the best so far, and worth a checkpoint.
    latest_batch: Batch = field(default_factory=dict)  # This rank's first micro-batch of the latest step.
    _told_to_stop: bool = False

    @property
    def final_step(self) -> int:
        """The last step of this job, which may stop before the run's `last_step`."""
        return min(self.last_step, self.stop_at or self.last_step)

    def run(self) -> None:
        with ExitStack() as started:
            for callback in self.callbacks:
                callback.start(self)
                started.callback(callback.close)
            self.stopping = self.progress.step >= self.final_step
            while not self.stopping:
                began = time.perf_counter()
                result = self._step(self.progress.step + 1)
                self.task.finish_step(ran=result.skipped in (None, "overflow"))
                if result.skipped is None:
                    self.task.after_update()
                self.step_seconds, self.step_metrics = time.perf_counter() - began, {}
                self.progress.step += 1
                self.progress.tokens += result.tokens
                self.progress.skipped_steps += result.skipped is not None
                self._told_to_stop = Request.STOP in result.requests
                self.stopping = self.progress.step >= self.final_step or self._told_to_stop
                self.world.tick()
                for callback in self.callbacks:
                    callback.after_step(self, result)

    def _step(self, step: int) -> StepResult:
        if step in self.skip_steps:
            _, requests = share(torch.zeros(0, device=self.world.device), self._requests())
            return StepResult(requests, skipped="skip_steps")
        with self.timers.phase("data"):
            batches = self.task.micro_batches(step)
        self.latest_batch = batches[0]
        launched = launch_step(self.task, self.backend, batches)
        return read_step(self.task, self.backend, launched, self._requests())

    def _requests(self) -> set[Request]:
        return {request for callback in self.callbacks for request in callback.requests()}

    def stop_is_wanted(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must call it."""
        return self.world.any(self._told_to_stop or Request.STOP in self._requests())

    def end_early(self) -> None:
        """Make the current step the run's last."""
        self.last_step, self.stopping = self.progress.step, True

    def is_due(self, every: int) -> bool:
        """Whether the current step is a multiple of `every`, or the last of its phase or run. 0 is never due."""
        step = self.progress.step
        return every > 0 and (step % every == 0 or step in (self.last_step, self.phase_end))

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Pass a row of metrics for the current step to every callback."""
        row = {"step": self.progress.step, **metrics}
        self.step_metrics.update(row)
        for callback in self.callbacks:
            callback.on_metrics(row)

    def state(self) -> State:
        """Everything that the next step depends on, for a checkpoint."""
        backend = self.backend.state()
        callbacks = {
            name: state
            for name, callback in self._named_callbacks().items()
            if (state := callback.state_dict())
        }
        values = {
            "progress": asdict(self.progress),
            "task": self.task.state_dict(self.progress.step),
            "backend": backend.values,
            "callbacks": callbacks,
        }
        return State({**backend.shards, "task": self.task.shards()}, values)

    def load_values(self, values: Mapping[str, Any]) -> None:
        """Restore `state().values`, after its tensors."""
        self.progress = Progress(**values["progress"])
        self.task.load_state_dict(values["task"])
        self.backend.load_values(values["backend"])
        for name, callback in self._named_callbacks().items():
            if state := values["callbacks"].get(name):
                callback.load_state_dict(state)

    def _named_callbacks(self) -> dict[str, Callback]:
        """The callbacks by class name, as in "Best". A second one of that name is "Best#2"."""
        named, seen = {}, Counter[str]()
        for callback in self.callbacks:
            seen[kind := type(callback).__name__] += 1
            named[kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"] = callback
        return named

    def check_something_was_trained(self, unit: str = "steps") -> None:
        """Raise RunFailed if a finished run skipped every step."""
        if self.progress.step == self.progress.skipped_steps == self.last_step:
            raise RunFailed(
                f"All {self.last_step} {unit} were skipped, so nothing was trained. The log above has the causes."
            )
