"""Ways to run a step over the data-parallel ranks. Each is a `megalm.contracts.Backend`.

Each takes a model on the meta device, and holds zeros until its `state` is filled and adopted.
"""

from megalm.backends._base import Recipe
from megalm.backends._ddp import DDPBackend, ModuleDDPBackend
from megalm.backends._deepspeed import DeepSpeedBackend, deepspeed_recompute
from megalm.backends._fsdp import FSDPBackend
from megalm.backends._groups import process_groups
from megalm.backends._state import hold
from megalm.backends._torch import TorchBackend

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
