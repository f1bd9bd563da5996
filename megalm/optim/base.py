"""The base of megalm's own optimizers, which update a sharded tensor exactly as one process would update all of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megalm.contracts import LocalShard

Group = dict[str, Any]


class ShardAwareOptimizer(torch.optim.Optimizer):
    """Each state value has its parameter's shape, is a scalar, or is a list of one unsharded tensor for each box."""

    def __init__(self, groups: list[Group], local_shards: Sequence[LocalShard], **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self.place(local_shards)

    def place(self, local_shards: Sequence[LocalShard]) -> None:
        """Tell the optimizer which shards of unsharded tensors its parameters are."""
        self._local_shards = {local_shard.tensor: local_shard for local_shard in local_shards}

    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        raise NotImplementedError

    def _update(self) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._update()

    def _trained(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Any], Group]]:
        """Each parameter that has a gradient, with that gradient, its state and its group."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    if not self.state[parameter]:
                        self.state[parameter] = self.first_state(parameter, group)
                    yield parameter, parameter.grad, self.state[parameter], group

    def _sum_over_parts(self, partial_sums: Iterable[tuple[Tensor, Tensor]]) -> None:
        """For each (parameter, tensor), all-reduce the tensor over the ranks that shard the parameter."""
        by_groups = defaultdict(list)
        for parameter, tensor in partial_sums:
            if groups := self._local_shards[parameter].groups:
                by_groups[groups].append(tensor)
        for groups, tensors in by_groups.items():
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            for group in groups:
                dist.all_reduce(flat, group=group)
            for tensor, total in zip(
                tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True
            ):
                tensor.copy_(total.view_as(tensor))

    def _squares(self, parameter: Tensor, values: Tensor) -> Tensor:
        """This rank's sum of squares in each box [boxes]."""
        return torch.stack(
            [box.of_local(values).square().sum() for box in self._local_shards[parameter].boxes]
        )


def adam_state(parameter: Tensor, step_device: torch.device | str = "cpu") -> dict[str, Any]:
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), device=step_device), **moments}


def advance_adam(grad: Tensor, state: dict[str, Any], group: Group) -> None:
    state["step"] += 1
    state["exp_avg"].lerp_(grad, 1 - group["betas"][0])
    state["exp_avg_sq"].lerp_(grad.square(), 1 - group["betas"][1])


def adam_direction(parameter: Tensor, state: dict[str, Any], group: Group) -> Tensor:
    """What AdamW would subtract at a learning rate of 1."""
    first, second = (1 - beta ** state["step"].item() for beta in group["betas"])
    denominator = (state["exp_avg_sq"] / second).sqrt_().add_(group["eps"]).mul_(first)
    return torch.div(state["exp_avg"], denominator, out=denominator).add_(
        parameter, alpha=group["weight_decay"]
    )
