"""What a run's checkpoint holds beside the loop's own state, and how a job takes it all back."""

import socket

import mpu
from megalm.checkpoint import Checkpoint, load_section, read_tensor
from megalm.config import Config
from megalm.contracts import Backend, Shard, State
from megalm.engine import Loop
from megalm.models import Decoder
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


def initialize(backend: Backend, model: Decoder, seed: int) -> None:
    for shard in backend.state().shards["model"]:
        model.initialize(shard.tensor, shard.box, seed)
    backend.adopt()


def restore(loop: Loop, origin: Origin, config: Config) -> None:
    checkpoint, world, in_turn = origin.checkpoint, loop.world, config.checkpoint.load_in_turn
    shards = loop.backend.state().shards

    def load() -> None:
        for section in shards if origin.fits_optimizer(config) else ["model"]:
            load_section(checkpoint, section, shards[section], world.tick)

    hosts = world.gather(socket.gethostname())
    turns = [hosts[:rank].count(host) if in_turn else 0 for rank, host in enumerate(hosts)]
    for turn in range(max(turns) + 1):
        world.each(load if turn == turns[world.rank] else lambda: None)
    loop.backend.adopt()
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
