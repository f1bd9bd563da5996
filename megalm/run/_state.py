"""What a run's checkpoint holds beside the loop's own state, and how a job takes it all back."""

import socket

import mpu
from megalm.checkpoint import Checkpoint, load_section, read_tensor
from megalm.contracts import Shard, State
from megalm.engine import Loop
from megalm.run._setup import Origin, Setup
from megalm.world import World

_GENERATORS = "generators"


def run_state(setup: Setup, loop: Loop) -> State:
    state = loop.state()
    prefix = f"rank{loop.world.rank}."
    streams = {f"stream.{name}": value for name, value in mpu.get_rng_tracker().get_states().items()}
    generators = {"torch": mpu.get_rng_state(), **streams}
    shards = [Shard(mpu.Box.whole(prefix + name, value.shape), value) for name, value in generators.items()]
    facts = {"layout": _layout(loop.world), "data": setup.corpora.identity(), "last_step": setup.steps}
    return State({**state.shards, _GENERATORS: shards}, {**state.values, **facts})


def _layout(world: World) -> dict[str, int | str]:
    tensor, data = mpu.get_model_parallel_world_size(), mpu.get_data_parallel_world_size()
    return {"tensor": tensor, "data": data, "device": world.device.type}


def seed_generators(seed: int, step: int) -> None:
    """For users' own modules. Replicas draw differently, and the ranks of a tensor group alike."""
    mpu.model_parallel_seed(mpu.make_key(seed, "generators", step, mpu.get_data_parallel_rank()) % 2**62)


def restore(loop: Loop, origin: Origin, in_turn: bool) -> None:
    checkpoint, world = origin.checkpoint, loop.world
    shards = loop.backend.state().shards

    def load() -> None:
        for section in ["model"] if origin.kind == "weights" else shards:
            load_section(checkpoint, section, shards[section], world.tick)

    hosts = world.gather(socket.gethostname())
    turns = [hosts[:rank].count(host) if in_turn else 0 for rank, host in enumerate(hosts)]
    for turn in range(max(turns) + 1):
        world.each(load if turn == turns[world.rank] else lambda: None)
    if origin.kind != "weights":
        loop.load_values(checkpoint.manifest.state)
        # A stream belongs to a rank, so on another layout the fresh seeds stand.
        if checkpoint.manifest.state["layout"] == _layout(world):
            _restore_generators(checkpoint, f"rank{world.rank}.")


def _restore_generators(checkpoint: Checkpoint, prefix: str) -> None:
    names = [name for name in checkpoint.manifest.tensors[_GENERATORS] if name.startswith(prefix)]
    saved = {name.removeprefix(prefix): read_tensor(checkpoint, name, _GENERATORS) for name in names}
    mpu.set_rng_state(saved.pop("torch"))
    mpu.get_rng_tracker().set_states({name.removeprefix("stream."): value for name, value in saved.items()})
