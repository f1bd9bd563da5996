"""The model of a running job, as inference code can call it on any layout."""

from typing import Any

import torch

import mpu
from megalm.config import ModelConfig
from megalm.inference import LAST, anyone
from megalm.runtime.world import World


class LiveModule:
    """Stands for the `model` that `Backend.evaluate` lends, which may be a pipeline or a DeepSpeed engine.

    Under FSDP, ZeRO and expert parallelism, a forward pass has collectives over the data-parallel ranks. So each
    pass is announced to them, and a rank that has run out of work must call `keep_in_step`.
    """

    def __init__(self, model: Any, config: ModelConfig, world: World) -> None:
        self.config = config
        self._model, self._world = model, world
        self._peers = mpu.get_data_parallel_group() if mpu.get_data_parallel_world_size() > 1 else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        anyone(True, self._peers, self._world.device)
        self._world.tick()
        return self._model(*args, **kwargs)

    def keep_in_step(self) -> None:
        """Run a pass on one token for each pass that another rank still runs."""
        device = self._world.device
        while anyone(False, self._peers, device):
            self._model(torch.zeros(1, 1, dtype=torch.int64, device=device), select=LAST)
