"""The section of a checkpoint that holds each rank's random generators."""

from collections.abc import Mapping

from torch import Tensor

import mpu
from megalm.checkpoint.loading import read_tensor
from megalm.checkpoint.manifest import Checkpoint
from megalm.contracts import Shard
from megalm.runtime.generators import set_states
from megalm.runtime.world import World

GENERATORS = "generators"


def describe_layout(world: World) -> dict[str, int | str]:
    """The sizes of the parallel axes, which the manifest keeps under "layout"."""
    context = mpu.get_context_parallel_world_size()
    sizes = {
        "tensor": mpu.get_model_parallel_world_size(),
        "data": mpu.get_data_parallel_world_size() // context,
    }
    further = {
        "pipeline": mpu.get_pipeline_parallel_world_size(),
        "context": context,
        "expert": mpu.get_expert_parallel_world_size(),
    }
    return {
        **sizes,
        **{axis: size for axis, size in further.items() if size > 1},
        "device": world.device.type,
    }


def generator_shards(states: Mapping[str, Tensor], world: World) -> list[Shard]:
    return [Shard(mpu.Box.whole(f"rank{world.rank}.{name}", v.shape), v) for name, v in states.items()]


def restore_generators(checkpoint: Checkpoint, world: World) -> bool:
    """Restore this rank's generators, and return True. On another layout it returns False and changes nothing."""
    if checkpoint.manifest.state["layout"] != describe_layout(world):
        return False
    prefix = f"rank{world.rank}."
    names = [name for name in checkpoint.entries(GENERATORS) if name.startswith(prefix)]
    set_states({name.removeprefix(prefix): read_tensor(checkpoint, name, GENERATORS) for name in names})
    return True
