"""The data-parallel backends and the pipeline. Each backend is a `megalm.contracts.Backend`.

A backend takes a model on the meta device. Its weights are zeros until its `state` is filled and adopted.
"""

from megalm.parallel.base import Recipe
from megalm.parallel.ddp import DDPBackend, ModuleDDPBackend
from megalm.parallel.deepspeed import DeepSpeedBackend, deepspeed_recompute
from megalm.parallel.fsdp import FSDPBackend
from megalm.parallel.groups import process_groups
from megalm.parallel.state import describe_shard
from megalm.parallel.torch_backend import TorchBackend
