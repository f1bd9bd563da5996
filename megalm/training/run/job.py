"""One job of a run: lock the run folder, load the right checkpoint, run the loop, and roll back if it diverges."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import torch

import mpu
from data_utils.hub import pinned_snapshots
from megalm.checkpoint import bytes_to_write
from megalm.config import Config
from megalm.contracts import RunModel, State
from megalm.corpora import check_files
from megalm.models import Decoder
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors
from megalm.runtime.hardware import default_device, working_dtype
from megalm.runtime.memory import BatchLimits
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import default_micro_batch, make_task
from megalm.training import Callback, Diverged, Loop, evaluate
from megalm.training.builder import RunResult
from megalm.training.run.build import (
    JobOptions,
    build_backend,
    build_evaluator,
    build_loop,
    build_model,
    check_model,
    introduce,
)
from megalm.training.run.deploy import check_deploy
from megalm.training.run.disk import check_disk
from megalm.training.run.fast_path import choose_fast_paths, gpu_settings
from megalm.training.run.folder import RunFolder
from megalm.training.run.hub import fetch_from_hub
from megalm.training.run.layout import fit_layout
from megalm.training.run.optimizer_check import fit_optimizer
from megalm.training.run.origin import Origin, open_origin
from megalm.training.run.process import process_groups
from megalm.training.run.rollbacks import Rollbacks
from megalm.training.run.self_check import check_fast_paths
from megalm.training.run.setup import Setup, resolve, resolve_model
from megalm.training.run.state import load_state, seed_generators

_log = logging.getLogger(__name__)


def check_run(config: Config, ranks: int, *, prepare: bool = True) -> None:
    """Raise the errors that a job on `ranks` would raise before its first step, and prepare its data.

    It starts no rank. Without `prepare`, it writes nothing and finds only the mistakes that need no data.
    """
    world, config = World(alone=True), _check_quickly(config, ranks)
    if prepare:
        folder = RunFolder(config.run)
        lock = folder.held(world) if config.data.trains else nullcontext()
        with lock, pinned_snapshots(), open_origin(config, world, quick=True) as origin:
            fetch_from_hub(config, origin, world)
            resolve(config, origin, progress=True)


def set_up_afresh(config: Config) -> Setup:
    """Resolve the config as if the run were new, whatever its folder holds. It prepares the data."""
    check_files(config.data, config.run.dir)
    with open_origin(config, World(alone=True), quick=True, resume=False) as origin:
        return resolve(config, origin, progress=True)


def with_whole_shape(config: Config) -> Config:
    """Fill in the model's sizes that come from a stored model, the tokenizer and the sequence length."""
    with open_origin(config, World(alone=True), quick=True, resume=False) as origin:
        return resolve_model(config, origin)


def preview(config: Config, count: int = 6) -> dict[str, Any]:
    """The first examples of a run as text, and facts about its data, fit for JSON. It prepares the data."""
    setup = set_up_afresh(config)
    if not config.data.trains:
        raise UserError("The config has no training data to show.")
    with closing(make_task(setup.config, setup.corpora, torch.device("cpu"))) as task:
        return {"kind": "config", "data": task.describe(setup.steps), "examples": task.preview(count)}


def train(
    config: Config,
    world: World | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    started: float | None = None,
    console: bool = True,
) -> RunResult:
    """Train or resume the run that `config` describes, in this process alone or as one of torch.distributed's ranks.

    `callbacks` run after validation and before saving. `run.time_limit` counts from the time `started`. Without
    `console`, no progress is shown.
    """
    if not isinstance(config, Config):
        raise UserError("train takes a Config. Make one with load_config(path) or config_from_dict(values).")
    with ExitStack() as stack:
        stack.enter_context(pinned_snapshots())
        job = world or stack.enter_context(closing(World(default_device())))
        halves = config.train.micro_batch == "auto"
        config = job.each(lambda: _check_quickly(config, job.size))
        if not config.data.trains:
            # Scoring keeps no activations, so the other axes would only be in the way.
            config = config.replace("parallel", sequence=False, pipeline=1, context=1, expert=1)
            with process_groups(config, job):
                return _score_only(config, job)
        folder = RunFolder(config.run)
        stack.enter_context(folder.held(job))
        stack.enter_context(disk_errors(RunFailed, f"The run in {folder.path} failed"))
        stack.enter_context(process_groups(config, job))
        deadline = config.run.time_limit and (started or time.time()) + config.run.time_limit
        rollbacks, found = Rollbacks(job, folder), job.first(folder.checkpoints.steps)
        attempt = partial(
            _attempt, world=job, folder=folder, options=JobOptions(callbacks, deadline, console)
        )
        limits = BatchLimits(job)
        while True:
            try:
                return _within_memory(config, limits, attempt) if halves else attempt(config)
            except Diverged as diverged:
                job.first(folder.lock.check)  # The checkpoints at that path may be another run's by now.
                with open_origin(config, job, quick=True) as origin:
                    back_to = origin.step if origin else 0
                    if origin and origin.kind == "resume" and back_to not in found:  # This job saved it.
                        config = config.replace("checkpoint", skip_loading=[])
                config = rollbacks.plan(config, diverged, back_to)
            gc.collect()  # The next attempt needs the memory of this one's model.


def _within_memory(config: Config, limits: BatchLimits, attempt: Callable[[Config], RunResult]) -> RunResult:
    key, batch, least = "micro_batch", config.global_batch, 1
    if config.batch_varies:
        key, batch, least = "micro_tokens", config.train.global_tokens or 0, config.data.seq_len
    replicas = mpu.get_data_parallel_world_size() // config.parallel.context
    share = max(least, default_micro_batch(batch, replicas, config.parallel.pipeline))
    return limits.fit(
        f"train.{key}",
        getattr(config.train, key) or share,  # A DeepSpeed file may have given one.
        lambda size: attempt(config.replace("train", **{"micro_batch": None, key: size})),
        smallest=least,
    )


def _check_quickly(config: Config, ranks: int) -> Config:
    if config.train.micro_batch == "auto":
        config = config.replace("train", micro_batch=None)
    config = fit_layout(config, ranks)
    if config.run.resume_from and config.model.init_from:
        raise UserError("run.resume_from and model.init_from each give the weights. Set one of them to null.")
    check_files(config.data, config.run.dir)
    check_deploy(config)
    return config


def _score_only(config: Config, world: World) -> RunResult:
    """Evaluate a model on the test data. With no training data there is no optimizer, and nothing is written."""
    with open_origin(config, world) as origin, world.taking_its_time():
        assert origin is not None
        fetch_from_hub(config, origin, world)
        setup = world.each(lambda: resolve(config, origin, progress=world.rank == 0, device=world.device))
        _log.info("Scoring %s.", origin.model.path)
        dtype = working_dtype(setup.config.train.precision)
        model = world.each(lambda: origin.model.build(world.device, dtype, setup.config.model))
    task = make_task(setup.config, setup.corpora, world.device)
    evaluator = build_evaluator(setup, world)
    run: RunModel = lambda batch, function: function(model, batch)  # noqa: E731
    with torch.no_grad():
        metrics = evaluate(task, run, world, "test") | (evaluator.scores(run) if evaluator else {})
    return RunResult("finished", origin.step, metrics)


def _checkpoint_bytes(loop: Loop, model: Decoder, origin: Origin | None) -> tuple[int, int]:
    """The size of one checkpoint, and that of the frozen weights if they are yet to be saved."""
    state = loop.state()
    frozen = State({"model": [shard for shard in state.shards["model"] if shard.box.name in model.frozen]})
    sizes = loop.world.gather([bytes_to_write(state), bytes_to_write(frozen)])
    all_bytes, frozen_bytes = (sum(column) for column in zip(*sizes, strict=True))
    has_frozen = origin and origin.kind == "resume" and origin.checkpoint and origin.checkpoint.frozen
    return all_bytes - frozen_bytes, 0 if has_frozen else frozen_bytes


def _attempt(config: Config, world: World, folder: RunFolder, options: JobOptions) -> RunResult:
    with ExitStack() as stack:
        with open_origin(config, world) as origin:
            with world.taking_its_time():
                fetch_from_hub(config, origin, world)
                setup = world.each(
                    lambda: resolve(config, origin, progress=world.rank == 0, device=world.device)
                )
            config, step = setup.config, origin.step if origin else 0
            if step >= min(setup.steps, config.train.stop_at or setup.steps):
                key = "the run's length" if step >= setup.steps else "train.stop_at"
                _log.info("%s is at step %d already. To go on, raise %s.", folder.path, step, key)
                return RunResult("finished" if step >= setup.steps else "stopped", step)

            world.each(lambda: stack.enter_context(gpu_settings(config, world.device)))
            seed_generators(config.run.seed, step)
            timers = PhaseTimers(world.device)
            with world.taking_its_time():
                config = world.each(lambda: fit_optimizer(setup.config, world.device))
                task = stack.enter_context(closing(make_task(config, setup.corpora, world.device, timers)))
                model = build_model(config, world.device, task.objective.losses)
                world.each(lambda: check_model(config, model, world.device))
                mpu.warm_up_groups(world.device)  # The model has added groups for weights that stages share.
                fast = choose_fast_paths(config, model, setup.steps, world, origin)
                backend = stack.enter_context(
                    closing(build_backend(config, model, setup.steps, world.device, timers, fast))
                )
                loop = build_loop(setup, backend, model, task, world, timers, folder, options, origin, fast)
            load_state(loop, model, task.objective.losses, setup, origin)
        check_fast_paths(loop, model, config, fast)
        timers.collect()  # What came before is no part of the first step.

        resumed = origin is not None and origin.kind == "resume"
        each_save, once = _checkpoint_bytes(loop, model, origin)
        world.first(lambda: check_disk(folder, config, range(step + 1, loop.final_step + 1), each_save, once))
        world.first(lambda: folder.begin(setup, step, resumed))
        introduce(setup, model, task, world, fast)
        for notice in setup.notices:
            _log.warning(notice)
        try:
            loop.run()
        except Diverged as diverged:
            if not loop.stop_is_wanted():
                raise
            _log.warning("%s Stopping as asked, with no save. The next job will roll back.", diverged)
            return RunResult("interrupted", loop.progress.step)
    return RunResult.of(loop)
