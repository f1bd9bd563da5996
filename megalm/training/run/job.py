"""One job of a run: lock the run folder, load the right checkpoint, run the loop, and roll back if it diverges."""

import gc
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import mpu
from data_utils.hub import pinned_snapshots
from megalm.checkpoint import bytes_to_write
from megalm.config import Config, Segment
from megalm.contracts import RunModel, State
from megalm.corpora import check_files
from megalm.models import Decoder
from megalm.models.wrapped import WrappedModel
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors
from megalm.runtime.hardware import default_device, working_dtype
from megalm.runtime.memory import BatchLimits
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import default_micro_batch, make_task
from megalm.training import Callback, Diverged, Loop, evaluate
from megalm.training.builder import RunResult
from megalm.training.rank_check import BadRanks, RankCheck
from megalm.training.run.auto_layout import Devices, Settings, choose_layouts, layouts_of_job
from megalm.training.run.build import (
    JobOptions,
    build_backend,
    build_evaluator,
    build_loop,
    build_model,
    check_model,
    introduce,
)
from megalm.training.run.course import Course
from megalm.training.run.disk import check_disk
from megalm.training.run.fast_path import choose_fast_paths, describe_setting, gpu_settings
from megalm.training.run.folder import RunFolder
from megalm.training.run.hub import fetch_from_hub
from megalm.training.run.optimizer_check import fit_optimizer
from megalm.training.run.origin import Origin, open_origin
from megalm.training.run.phases import config_of_phase
from megalm.training.run.process import process_groups
from megalm.training.run.remote import RemoteRun
from megalm.training.run.rollbacks import Rollbacks
from megalm.training.run.self_check import check_fast_paths
from megalm.training.run.setup import Setup, resolve, resolve_model
from megalm.training.run.state import load_state, seed_generators
from megalm.training.run.wrapped import try_wrapped_model

_log = logging.getLogger(__name__)


def check_run(
    config: Config, ranks: int, *, prepare: bool = True, layouts: Sequence[Settings] | None = None
) -> list[dict[str, Any]]:
    """Raise the errors that a job on `ranks` would raise before its first step, and prepare its data.

    It starts no rank. Without `prepare`, it writes nothing to the run folder, and unless the config has phases, it
    finds only the mistakes that need no data. Returns the plan of any phases, as JSON data. `layouts` are those
    that `parallel: auto` is expected to choose.
    """
    layouts = layouts or choose_layouts(config, Devices.expected(ranks))
    world, course = World(alone=True), Course(config, ranks, layouts)
    if not (prepare or config.phases):
        return []
    lock = RunFolder(config).held(world) if prepare and course.trains else nullcontext()
    with lock, pinned_snapshots():
        return course.look_ahead(world, progress=True)[1]


def set_up_afresh(config: Config) -> Setup:
    """Resolve the config as if the run were new, whatever its folder holds. It prepares the data."""
    config = config_of_phase(config)
    check_files(config.data, config.run.dir)
    with open_origin(config, World(alone=True), quick=True, resume=False) as origin:
        return resolve(config, origin, progress=True)


def with_whole_shape(config: Config) -> Config:
    """Fill in the model's sizes that come from a stored model, the tokenizer and the sequence length."""
    config = config_of_phase(config)
    with open_origin(config, World(alone=True), quick=True, resume=False) as origin:
        return resolve_model(config, origin)


def preview(config: Config, count: int = 6) -> dict[str, Any]:
    """The first examples of a run as text, and facts about its data, fit for JSON. It prepares the data."""
    setup = set_up_afresh(config)
    if not setup.config.data.trains:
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
    look_ahead: bool = True,
) -> RunResult:
    """Train or resume the run that `config` describes, in this process alone or as one of torch.distributed's ranks.

    `callbacks` run after validation and before saving. `run.time_limit` counts from the time `started`. Without
    `console`, no progress is shown. Without `look_ahead`, a later phase is checked only when the run reaches it.
    """
    if not isinstance(config, Config):
        raise UserError("train takes a Config. Make one with load_config(path) or config_from_dict(values).")
    with ExitStack() as stack:
        stack.enter_context(pinned_snapshots())
        job = world or stack.enter_context(closing(World(default_device())))
        layouts = layouts_of_job(config, job)
        course = job.each(lambda: Course(config, job.size, layouts))
        if not course.trains:
            # Scoring keeps no activations, so the other axes would only be in the way.
            config = course.config.replace("parallel", sequence=False, pipeline=1, context=1, expert=1)
            with process_groups(config, job):
                return _score_only(config, job)
        folder = RunFolder(config)
        stack.enter_context(folder.held(job))
        stack.enter_context(disk_errors(RunFailed, f"The run in {folder.path} failed"))
        deadline = config.run.time_limit and (started or time.time()) + config.run.time_limit
        remote = RemoteRun(config, folder, job) if config.checkpoint.remote else None
        if remote is not None:
            stack.callback(remote.stop_uploading)
            remote.fetch()
        if started and config.checkpoint.skip_loading and job.first(lambda: folder.was_saved_since(started)):
            course.stop_skipping_state()  # The launcher has restarted the job, with the same arguments.
        if look_ahead:
            course.check_later_phases(job)
        result = _run_to_the_end(course, job, folder, JobOptions(callbacks, deadline, console, remote))
        if remote is not None:
            remote.finish(required=result.status != "interrupted")
        return result


class _OtherSegment(Exception):
    """The newest checkpoint has turned out to be damaged, and the one before it is followed by another segment."""

    def __init__(self, segment: Segment | None) -> None:
        self.segment = segment


def _run_to_the_end(course: Course, world: World, folder: RunFolder, options: JobOptions) -> RunResult:
    """Each attempt starts from the newest checkpoint. Another follows a divergence, and the end of a phase."""
    rollbacks, found = Rollbacks(world, folder), world.first(folder.checkpoints.steps)
    limits, instead = BatchLimits(world), None
    while True:
        segment, instead = instead or course.next_segment(world), None
        config = segment.config if segment else course.config
        attempt = partial(
            _attempt, world=world, folder=folder, options=options, course=course, segment=segment
        )
        try:
            with process_groups(config, world):
                if course.halves_micro_batch(segment):
                    result = _within_memory(
                        config, limits, attempt, f" in {segment.phase}" if segment else ""
                    )
                else:
                    result = attempt(config)
            reached_border = segment is not None and (result.status, result.step) == ("stopped", segment.stop)
            if not reached_border or result.step >= (config.train.stop_at or math.inf):
                return result
            course.stop_skipping_state()
            if options.remote is not None:
                options.remote.before_next_attempt(None)
        except _OtherSegment as other:
            instead = other.segment
        except BadRanks as bad:
            back_to = rollbacks.undo_unchecked_steps(config, bad, options.remote)
            if bad.stop_is_wanted:
                return RunResult("interrupted", back_to)
            saved_by_this_job = set(world.first(folder.checkpoints.steps)) - set(found)
            if back_to and back_to in saved_by_this_job:
                course.stop_skipping_state()
        except Diverged as diverged:
            world.first(folder.lock.check)  # The checkpoints at that path may be another run's by now.
            if options.remote is not None:
                options.remote.before_next_attempt(None)
            with open_origin(config, world, quick=True) as origin:
                back_to = origin.step if origin else 0
                if origin and origin.kind == "resume" and back_to not in found:  # This job saved it.
                    course.stop_skipping_state()
            course.skip(rollbacks.plan(config, diverged, back_to).train.skip_steps)
            if (
                options.remote is not None
                and back_to
                and back_to not in world.first(folder.checkpoints.steps)
            ):
                options.remote.before_next_attempt(back_to)
        gc.collect()  # The next attempt needs the memory of this one's model.


def _within_memory(
    config: Config, limits: BatchLimits, attempt: Callable[[Config], RunResult], where: str
) -> RunResult:
    key, batch, least = "micro_batch", config.global_batch, 1
    if config.batch_varies:
        key, batch, least = "micro_tokens", config.train.global_tokens or 0, config.data.seq_len
    replicas = mpu.get_data_parallel_world_size() // config.parallel.context
    share = max(least, default_micro_batch(batch, replicas, config.parallel.pipeline))
    return limits.fit(
        f"train.{key}{where}",
        getattr(config.train, key) or share,  # A DeepSpeed file may have given one.
        lambda size: attempt(config.replace("train", **{"micro_batch": None, key: size})),
        smallest=least,
    )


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
    sizes = loop.world.sum({"all": bytes_to_write(state), "frozen": bytes_to_write(frozen)})
    has_frozen = origin and origin.kind == "resume" and origin.checkpoint and origin.checkpoint.frozen
    return sizes["all"] - sizes["frozen"], 0 if has_frozen else sizes["frozen"]


def _attempt(
    config: Config,
    world: World,
    folder: RunFolder,
    options: JobOptions,
    course: Course,
    segment: Segment | None,
) -> RunResult:
    with ExitStack() as stack:
        with open_origin(config, world) as origin:
            if (actual := course.segment_after(origin)) != segment:
                raise _OtherSegment(actual)
            with world.taking_its_time():
                fetch_from_hub(config, origin, world)
                setup = world.each(
                    lambda: resolve(
                        config, origin, progress=world.rank == 0, device=world.device, segment=segment
                    )
                )
            setup = replace(setup, tried_memory=course.tried_memory)
            config, step = setup.config, origin.step if origin else 0
            if step >= min(setup.steps, config.train.stop_at or setup.steps):
                key = "the run's length" if step >= setup.steps else "train.stop_at"
                _log.info("%s is at step %d already. To go on, raise %s.", folder.path, step, key)
                if options.remote is not None:
                    options.remote.claim(step)  # The last job may have ended before its upload did.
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
        if isinstance(model, WrappedModel):
            try_wrapped_model(loop, model, config)
        check_fast_paths(loop, model, config, fast)
        timers.collect()  # What came before is no part of the first step.

        resumed = origin is not None and origin.kind == "resume"
        each_save, once = _checkpoint_bytes(loop, model, origin)
        steps = range(step + 1, loop.final_step + 1)
        world.first(lambda: check_disk(folder, config, steps, each_save, once, ranks=world.size))
        if options.remote is not None:
            options.remote.claim(step)
        world.each(lambda: folder.clear_later_steps(step, resumed))
        world.first(lambda: folder.begin(setup, step, describe_setting(config, fast, world.device)))
        if segment is not None:
            _log.info("The phase %s runs to step %d.", segment.phase, segment.stop)
        introduce(setup, model, task, world, fast)
        if config.is_changed("guard.check_every") and config.guard.check_every and world.size == 1:
            _log.warning("guard.check_every has no effect, since the job has only one rank.")
        for notice in setup.notices:
            _log.warning(notice)
        try:
            loop.run()
        except BadRanks:
            raise
        except Diverged as diverged:
            for callback in loop.callbacks:  # If a rank is to blame, the batches are not.
                if isinstance(callback, RankCheck):
                    callback.check(loop, diverged.result, after_spike=True)
            if not loop.stop_is_wanted():
                raise
            _log.warning("%s Stopping as asked, with no save. The next job will roll back.", diverged)
            return RunResult("interrupted", loop.progress.step)
        # A request to stop that arrives while a phase's last checkpoint is written must not be lost.
        if segment is not None and loop.progress.step not in (loop.last_step, config.train.stop_at):
            return replace(RunResult.of(loop), status="interrupted" if loop.stop_is_wanted() else "stopped")
    return RunResult.of(loop)
