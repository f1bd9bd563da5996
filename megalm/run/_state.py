"""What a run's checkpoint holds beside the loop's own state, and how a job takes it all back."""

import socket

import mpu
from megalm.checkpoint import Checkpoint, load_section, read_tensor
from megalm.config import Config
from megalm.contracts import Backend, Shard, State
from megalm.engine import Loop
from megalm.models import Transformer
from megalm.run._origin import Origin
from megalm.run._setup import Setup
from megalm.world import World

_GENERATORS = "generators"


def run_state(setup: Setup, loop: Loop) -> State:
    state = loop.state()
    prefix = f"rank{loop.world.rank}."
    streams = {f"stream.{name}": value for name, value in mpu.get_rng_tracker().get_states().items()}
    generators = {"torch": mpu.get_rng_state(), **streams}
    shards = [Shard(mpu.Box.whole(prefix + name, value.shape), value) for name, value in generators.items()]
    facts = {"layout": _layout(loop.world), "data": setup.corpora.identity(), "last_step": setup.steps}
    sections = {**state.shards, _GENERATORS: shards}
    kept = {
        name: shards for name, shards in sections.items() if name not in setup.config.checkpoint.skip_saving
    }
    return State(kept, {**state.values, **facts, "usage": setup.usage.model_dump(exclude_defaults=True)})


def _layout(world: World) -> dict[str, int | str]:
    tensor, data = mpu.get_model_parallel_world_size(), mpu.get_data_parallel_world_size()
    return {"tensor": tensor, "data": data, "device": world.device.type}


def seed_generators(seed: int, step: int) -> None:
    """For users' own modules. Replicas draw differently, and the ranks of a tensor group alike."""
    mpu.model_parallel_seed(mpu.make_key(seed, "generators", step, mpu.get_data_parallel_rank()) % 2**62)


def initialize(backend: Backend, model: Transformer, seed: int) -> None:
    for shard in backend.state().shards["model"]:
        model.initialize(shard.tensor, shard.box, seed)
    backend.adopt()


def restore(loop: Loop, origin: Origin, config: Config) -> None:
    checkpoint, world, state = origin.checkpoint, loop.world, loop.backend.state()

    def load() -> None:
        origin.model.load(state.shards["model"], world.tick)
        if checkpoint and origin.takes("optimizer", config):
            load_section(checkpoint, "optimizer", state.shards["optimizer"], world.tick)

    hosts = world.gather(socket.gethostname())
    turns = [hosts[:rank].count(host) * config.checkpoint.load_in_turn for rank, host in enumerate(hosts)]
    for turn in range(max(turns) + 1):
        world.each(load if turn == turns[world.rank] else lambda: None)
    loop.backend.adopt()
    if checkpoint is None:
        loop.progress.step = origin.step
        if "schedule" not in config.checkpoint.skip_loading:
            loop.backend.load_values({**state.values, "schedule": {"position": origin.step + 1}})
        return
    values = checkpoint.manifest.state
    if "schedule" in config.checkpoint.skip_loading:
        values = {**values, "backend": {**values["backend"], "schedule": state.values["schedule"]}}
    loop.load_values(values)
    world.each(lambda: load_section(checkpoint, "task", loop.task.shards()))
    # A stream belongs to a rank, so on another layout the fresh seeds stand.
    if values["layout"] == _layout(world) and origin.takes(_GENERATORS, config):
        _restore_generators(checkpoint, f"rank{world.rank}.")


def _restore_generators(checkpoint: Checkpoint, prefix: str) -> None:
    names = [name for name in checkpoint.manifest.tensors[_GENERATORS] if name.startswith(prefix)]
    saved = {name.removeprefix(prefix): read_tensor(checkpoint, name, _GENERATORS) for name in names}
    mpu.set_rng_state(saved.pop("torch"))
    mpu.get_rng_tracker().set_states({name.removeprefix("stream."): value for name, value in saved.items()})
