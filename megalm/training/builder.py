"""The one job builder. `megalm train`, Trainer and the experiment runtime each describe their job to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

import mpu
from megalm.config import Config, DeepSpeedJson, Fp16Config, FsdpConfig, GuardConfig, ScriptConfig
from megalm.contracts import Backend, LocalShard, Task
from megalm.optim import AdamKernel
from megalm.parallel import DDPBackend, DeepSpeedBackend, FSDPBackend, ModuleDDPBackend, Recipe
from megalm.runtime.locks import Lock
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.training.callbacks.console import Console
from megalm.training.callbacks.controls import Controls
from megalm.training.callbacks.guard import Guard
from megalm.training.loop import Callback, Loop


@dataclass(frozen=True)
class BackendSpec:
    """How a job's model is trained over the data-parallel ranks.

    engine: DeepSpeed's settings.
    owns_weights: the model is on the meta device, and the backend gives it weights in the job's precision. Otherwise
        it is a script's own module, whose weights stay fp32 and run under autocast.
    find_unused: allow a script's module to leave some parameters unused in a step.
    """

    name: str
    precision: str
    fp16: Fp16Config
    clip_grad: float
    engine: Mapping[str, Any]
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    adam: AdamKernel = "torch"
    owns_weights: bool = False
    shard_optimizer: bool = False
    find_unused: bool = False

    @classmethod
    def of(cls, config: Config | ScriptConfig, **changes: Any) -> "BackendSpec":
        train, name, engine = config.train, config.parallel.backend, {}
        adam: AdamKernel = "apex" if "adam" in train.apex else "torch"
        if name == "deepspeed":
            replicas = mpu.get_data_parallel_world_size() // config.parallel.context
            engine = DeepSpeedJson(config).engine_settings(config, replicas)
            adam = "deepspeed_cpu" if config.offloads and not config.deepspeed.torch_adam else adam
        spec = cls(name, train.precision, config.fp16, train.clip_grad, engine, config.fsdp, adam)
        return replace(spec, **changes)

    def build(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        optimizer: Callable[[Sequence[LocalShard]], torch.optim.Optimizer],
        schedule: Callable[[torch.optim.Optimizer], Any],
        device: torch.device,
        timers: PhaseTimers,
        **for_ddp: Any,
    ) -> Backend:
        """`blocks` are the units whose weights are gathered together. `for_ddp` goes to `DDPBackend`."""
        recipe = Recipe(optimizer, schedule, self.precision, self.fp16, self.clip_grad)
        if self.name == "fsdp":
            return FSDPBackend(model, blocks, self.fsdp, recipe, device, timers, casts=self.owns_weights)
        if self.name == "deepspeed":
            return DeepSpeedBackend(model, blocks, self.engine, recipe, device, timers)
        if not self.owns_weights:
            return ModuleDDPBackend(model, recipe, device, timers, find_unused=self.find_unused)
        return DDPBackend(
            model, recipe, device, timers, blocks=blocks, shard_optimizer=self.shard_optimizer, **for_ddp
        )


@dataclass(frozen=True)
class LoopSpec:
    """What happens around a job's steps. The callbacks run in the order of these fields, and None is left out.

    Logging comes before saving, so that a resume never misses a row, and validation comes before the choice of the
    best checkpoint, which comes before the save that keeps it.
    """

    steps: int
    guard: GuardConfig | None = None  # Raises Diverged.
    bookkeeping: Sequence[Callback] = ()
    console: Console | None = None  # This and the next run on rank 0 alone.
    trackers: Sequence[Callback | None] = ()
    report: Callback | None = None
    folder: Path | None = None  # Signals, the deadline and control files in this folder can stop the job.
    lock: Lock | None = None
    deadline: float | None = None
    validation: Callback | None = None
    average: Callback | None = None
    evals: Callback | None = None
    best: Callback | None = None
    callbacks: Sequence[Callback | None] = ()
    save: Callback | None = None
    after_save: Sequence[Callback | None] = ()
    stop_at: int | None = None
    skip_steps: Collection[int] = ()
    phase_end: int | None = None
    fast_paths: Sequence[mpu.FastPath] = ()

    def build(self, task: Task, backend: Backend, world: World, timers: PhaseTimers) -> Loop:
        callbacks = [
            Guard(self.guard) if self.guard else None,
            *self.bookkeeping,
            *([self.console, *self.trackers] if world.rank == 0 else []),
            self.report,
            Controls(self.folder, self.deadline, self.lock) if self.folder else None,
            self.validation,
            self.average,
            self.evals,
            self.best,
            *self.callbacks,
            self.evals,  # Again, since a callback may just have made this step the last.
            self.save,
            *self.after_save,
        ]
        present = [callback for callback in callbacks if callback is not None]
        return Loop(
            task,
            backend,
            world,
            timers,
            self.steps,
            present,
            self.stop_at,
            self.skip_steps,
            self.phase_end,
            self.fast_paths,
        )


@dataclass(frozen=True)
class RunResult:
    """How a job ended."""

    status: Literal["finished", "stopped", "interrupted"]
    """It is "stopped" at `train.stop_at`, and "interrupted" after a signal, a control file or the time limit."""
    step: int
    """The last step that is done."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The metrics of that step, with any validation and test losses."""
    skipped_steps: int = 0
    """How many steps of the whole run did not update the weights."""

    @classmethod
    def of(cls, loop: Loop, unit: str = "steps") -> "RunResult":
        """The result of a loop that has run. It raises RunFailed if every step was skipped."""
        loop.check_something_was_trained(unit)
        step = loop.progress.step
        early = "stopped" if step == loop.stop_at else "interrupted"
        status: Any = "finished" if step == loop.last_step else early
        return cls(status, step, loop.step_metrics, loop.progress.skipped_steps)
