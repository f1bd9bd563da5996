"""Noticing ranks that train different parameters, whose gradients FSDP and ZeRO would add to each other."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.runtime.errors import UserError
from megalm.runtime.world import World


class UsageCheck:
    """`units` are the modules around whose passes a backend may put other tensors in the parameters' places."""

    def __init__(self, model: nn.Module, units: Sequence[nn.Module], world: World) -> None:
        self._world = world
        self._names: dict[int, str] = {}
        paths = {module: path for path, module in model.named_modules()}

        def note(unit: nn.Module, *_: Any) -> None:
            self._names.update(
                (id(parameter), name) for name, parameter in unit.named_parameters(paths[unit])
            )

        for unit in units:
            unit.register_forward_hook(note, prepend=True)

    def _used(self, loss: Tensor) -> list[str]:
        seen, pending, names = set[Any](), [loss.grad_fn], []
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                names.append(self._names.get(id(getattr(node, "variable", None))))
                pending += [following for following, _ in node.next_functions]
        return sorted(filter(None, names))

    def check(self, loss: Tensor) -> None:
        """Every rank must call it, before the backward pass."""
        used = self._used(loss)
        self._names.clear()
        mark = zlib.crc32(" ".join(used).encode())
        extremes = torch.tensor([mark, -mark], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._world.group)
        if extremes.sum():
            of_each = list(map(set, self._world.gather(used)[:: mpu.get_model_parallel_world_size()]))
            raise UserError(
                f"{min(set.union(*of_each) - set.intersection(*of_each), default='A parameter')} takes part in the "
                "loss of only some ranks, which FSDP and DeepSpeed cannot sum. Use DDP, or use it in every pass."
            )
