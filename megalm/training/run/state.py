"""What a run's checkpoint holds beside the loop's own state, and how a job initializes or restores all of it."""

import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mpu
from megalm.checkpoint import (
    EMA,
    GENERATORS,
    describe_layout,
    generator_shards,
    load_section,
    restore_generators,
)
from megalm.config import Config
from megalm.contracts import Backend, State
from megalm.models import Decoder, active_converters
from megalm.runtime.generators import torch_states
from megalm.tasks.losses import Loss
from megalm.training import Best, Loop
from megalm.training.callbacks.averaging import WeightAverage
from megalm.training.callbacks.guard import Guard
from megalm.training.run.fast_path import FastPaths
from megalm.training.run.frozen_store import FrozenWeights
from megalm.training.run.hub import hub_state
from megalm.training.run.origin import Origin
from megalm.training.run.setup import Setup

_log = logging.getLogger(__name__)

_ORIGIN_VERBS = {"resume": "Resuming from", "branch": "Branching from", "weights": "Taking the weights of"}
_TABLE = "embedding.tokens.weight"


def run_state(setup: Setup, model: Decoder, frozen: FrozenWeights, fast: FastPaths, loop: Loop) -> State:
    state = frozen.set_aside(loop, loop.state())
    state.shards["model"] += model.buffer_shards(loop.world.rank, loop.world.size)
    facts: dict[str, Any] = {
        "layout": describe_layout(loop.world),
        "data": setup.corpora.identity(),
        "last_step": setup.steps,
        "hub": hub_state(),
        "validation": setup.validation.state_dict(),
        "fast_path": fast.state_dict(),
    }
    if setup.segment is not None:
        facts["phase"] = setup.segment.state_dict(loop.progress.step) | {"tried_memory": setup.tried_memory}
    sections = {**state.shards, GENERATORS: generator_shards(torch_states(), loop.world)}
    for average in _averages(loop):
        sections[EMA] = average.shards
    kept = {
        name: shards for name, shards in sections.items() if name not in setup.config.checkpoint.skip_saving
    }
    return State(kept, {**state.values, **facts, "usage": setup.usage.model_dump(exclude_defaults=True)})


def _averages(loop: Loop) -> list[WeightAverage]:
    return [callback for callback in loop.callbacks if isinstance(callback, WeightAverage)]


def seed_generators(seed: int, step: int) -> None:
    """Seed torch's generators, differently for each data-parallel replica and alike within a tensor group."""
    group = mpu.get_model_parallel_src_rank() // mpu.get_model_parallel_world_size()
    mpu.model_parallel_seed(mpu.make_key(seed, "generators", step, group) % 2**62)


@dataclass(frozen=True)
class StartingJob:
    """A job before its first step, as converters and loss terms see it. `saved_config` is that of its checkpoint."""

    loop: Loop
    model: Decoder
    setup: Setup
    saved_config: Config | None


def load_state(
    loop: Loop, model: Decoder, losses: Sequence[Loss], setup: Setup, origin: Origin | None
) -> None:
    """Give the model, the optimizer and the task their state before the job's first step."""
    job = StartingJob(loop, model, setup, origin.config if origin else None)
    with loop.world.taking_its_time():
        model.initialize_buffers(loop.world.device, setup.config.run.seed)
        if job.saved_config is None:
            _initialize(loop.backend, model, setup)
    for loss in losses:
        loss.before_loading(job)
    if origin is not None:
        _log.info("%s %s.", _ORIGIN_VERBS[origin.kind], origin.model.path)
        _restore(loop, model, origin, setup)
    if job.saved_config is None:
        for converter in active_converters(model.config):
            converter.finish_initializing(job)
    for loss in losses:
        loss.after_loading(job)
    for average in _averages(loop):
        average.restart()
        if origin is not None and (checkpoint := origin.checkpoint) is not None:
            saved = [shard for shard in average.shards if shard.box.name in checkpoint.entries(EMA)]
            loop.world.each(partial(load_section, checkpoint, EMA, saved, loop.world.tick))


def _initialize(backend: Backend, model: Decoder, setup: Setup) -> None:
    """Initialize the weights that no stored model gives."""
    transplant, tokenizer = setup.transplant, setup.corpora.tokenizer
    shards = [
        shard
        for shard in backend.state().shards["model"]
        if not (transplant and transplant.fills(shard.box.name))
    ]
    model.initialize(shards, setup.config.run.seed)
    if model.config.has_encoder and tokenizer.pad_id != tokenizer.eod_id:  # The padding token starts at zero.
        for shard in shards:
            if shard.box.name == _TABLE and 0 <= tokenizer.pad_id - shard.box.offset[0] < shard.box.size[0]:
                shard.tensor[tokenizer.pad_id - shard.box.offset[0]] = 0
    backend.adopt()


def _restore(loop: Loop, model: Decoder, origin: Origin, setup: Setup) -> None:
    checkpoint, world, config = origin.checkpoint, loop.world, setup.config
    if checkpoint and config.optim.is_registered and origin.takes("optimizer", config):
        loop.backend.make_optimizer_state(
            {name.rpartition(".")[0] for name in checkpoint.entries("optimizer")}
        )
    state = loop.backend.state()

    def load() -> None:
        (setup.transplant or origin.model).load(state.shards["model"] + model.buffer_shards(), world.tick)
        if checkpoint and origin.takes("optimizer", config):
            saved = checkpoint.entries("optimizer")  # A weight that was frozen has none.
            thawed = checkpoint.frozen is not None
            moments = [shard for shard in state.shards["optimizer"] if not thawed or shard.box.name in saved]
            load_section(checkpoint, "optimizer", moments, world.tick)

    if config.checkpoint.load_in_turn:  # The ranks of each host load one after another.
        place = world.place_among(socket.gethostname())
        for turn in range(place.largest_size):
            world.each(load if turn == place.position else lambda: None)
    else:
        world.each(load)
    loop.backend.adopt()
    if checkpoint is None:
        loop.progress.step = origin.step
        if "schedule" not in config.checkpoint.skip_loading:
            position = state.values["schedule"]["position"] + origin.step
            loop.backend.load_values({**state.values, "schedule": {"position": position}})
        return
    values = checkpoint.manifest.state
    if "schedule" in config.checkpoint.skip_loading:
        values = {**values, "backend": {**values["backend"], "schedule": state.values["schedule"]}}
    if setup.validation.changed:  # The best metric so far, and the patience used up, belong to the old data.
        callbacks = {name: kept for name, kept in values["callbacks"].items() if name != Best.__name__}
        values = {**values, "callbacks": callbacks}
    if (
        setup.segment is not None and setup.segment.start == origin.step
    ):  # Its loss may jump, which is no spike.
        callbacks = {name: kept for name, kept in values["callbacks"].items() if name != Guard.__name__}
        values = {**values, "callbacks": callbacks}
    loop.load_values(values)
    kept = [shard for shard in loop.task.shards() if shard.box.name in checkpoint.entries("task")]
    world.each(lambda: load_section(checkpoint, "task", kept))
    if origin.takes(GENERATORS, config):
        restore_generators(checkpoint, world)
