"""What a run's checkpoint holds beside the loop's own state, and how a job takes it all back."""

import re
import socket

import torch
import torch.distributed as dist

import mpu
from megalm.checkpoint import GENERATORS, describe_layout, generator_shards, load_section, restore_generators
from megalm.contracts import Backend, State
from megalm.models import Transformer
from megalm.runtime.generators import torch_states
from megalm.training import Best, Loop
from megalm.training.run.fast_path import FastPaths
from megalm.training.run.frozen_store import FrozenWeights
from megalm.training.run.hub import hub_state
from megalm.training.run.origin import Origin
from megalm.training.run.setup import Setup

_TABLE = "embedding.tokens.weight"


def run_state(setup: Setup, frozen: FrozenWeights, fast: FastPaths, loop: Loop) -> State:
    state = frozen.set_aside(loop, loop.state())
    facts = {
        "layout": describe_layout(loop.world),
        "data": setup.corpora.identity(),
        "last_step": setup.steps,
        "hub": hub_state(),
        "validation": setup.validation.state_dict(),
        "fast_path": fast.state_dict(),
    }
    sections = {**state.shards, GENERATORS: generator_shards(torch_states(), loop.world)}
    kept = {
        name: shards for name, shards in sections.items() if name not in setup.config.checkpoint.skip_saving
    }
    return State(kept, {**state.values, **facts, "usage": setup.usage.model_dump(exclude_defaults=True)})


def seed_generators(seed: int, step: int) -> None:
    """For users' own modules. Replicas draw differently, and the ranks of a tensor group alike."""
    group = mpu.get_model_parallel_src_rank() // mpu.get_model_parallel_world_size()
    mpu.model_parallel_seed(mpu.make_key(seed, "generators", step, group) % 2**62)


def initialize(backend: Backend, model: Transformer, setup: Setup) -> None:
    """The weights that no stored model gives."""
    pad = setup.corpora.tokenizer.pad_id
    zero_row = model.config.has_encoder and pad != setup.corpora.tokenizer.eod_id
    for shard in backend.state().shards["model"]:
        if setup.transplant is None or not setup.transplant.fills(shard.box.name):
            model.initialize(shard.tensor, shard.box, setup.config.run.seed)
            if zero_row and shard.box.name == _TABLE and 0 <= pad - shard.box.offset[0] < shard.box.size[0]:
                shard.tensor[pad - shard.box.offset[0]] = 0
    backend.adopt()


def start_prompts_from_vocabulary(loop: Loop, model: Transformer, setup: Setup) -> None:
    """Those that no stored model gave."""
    shards, config = loop.backend.state().shards["model"], setup.config
    for name, shape in model.shapes.items():
        if not re.search(r"prompt_params\..*\.table$", name) or (
            setup.transplant and setup.transplant.fills(name)
        ):
            continue
        ids = [
            mpu.make_key(config.run.seed, name, row) % setup.corpora.tokenizer.vocab_size
            for row in range(shape[0])
        ]
        whole = torch.zeros(shape, device="cpu")
        for box, values in ((s.box, s.tensor) for s in shards if s.box.name == _TABLE and s.copy == 0):
            for row, token in zip(whole, ids, strict=True):
                if 0 <= token - box.offset[0] < box.size[0]:
                    row[box.offset[1] :][: box.size[1]] = values[token - box.offset[0]]
        if loop.world.size > 1:
            dist.all_reduce(whole, group=loop.world.group)
        for shard in shards:
            if shard.box.name == name:
                shard.tensor.copy_(shard.box.of_whole(whole))
    loop.backend.adopt()


def restore(loop: Loop, origin: Origin, setup: Setup) -> None:
    checkpoint, world, state, config = origin.checkpoint, loop.world, loop.backend.state(), setup.config

    def load() -> None:
        (setup.transplant or origin.model).load(state.shards["model"], world.tick)
        if checkpoint and origin.takes("optimizer", config):
            saved = checkpoint.entries("optimizer")  # A weight that was frozen has none.
            thawed = checkpoint.frozen is not None
            moments = [shard for shard in state.shards["optimizer"] if not thawed or shard.box.name in saved]
            load_section(checkpoint, "optimizer", moments, world.tick)

    hosts = world.gather(socket.gethostname())
    turns = [hosts[:rank].count(host) * config.checkpoint.load_in_turn for rank, host in enumerate(hosts)]
    for turn in range(max(turns) + 1):
        world.each(load if turn == turns[world.rank] else lambda: None)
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
    loop.load_values(values)
    kept = [shard for shard in loop.task.shards() if shard.box.name in checkpoint.entries("task")]
    world.each(lambda: load_section(checkpoint, "task", kept))
    if origin.takes(GENERATORS, config):
        restore_generators(checkpoint, world)
