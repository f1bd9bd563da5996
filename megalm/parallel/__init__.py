"""Ways to run a step over the data-parallel ranks. Each is a `megalm.contracts.Backend`.

Each takes a model on the meta device, and holds zeros until its `state` is filled and adopted.
"""

from megalm.parallel.base import Recipe
from megalm.parallel.ddp import DDPBackend, ModuleDDPBackend
from megalm.parallel.deepspeed import DeepSpeedBackend, deepspeed_recompute
from megalm.parallel.fsdp import FSDPBackend
from megalm.parallel.groups import process_groups
from megalm.parallel.state import hold
from megalm.parallel.torch_backend import TorchBackend

__all__ = [
    "DDPBackend",
    "DeepSpeedBackend",
    "FSDPBackend",
    "ModuleDDPBackend",
    "Recipe",
    "TorchBackend",
    "deepspeed_recompute",
    "hold",
    "process_groups",
]
