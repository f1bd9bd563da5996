"""Trying a user's optimizer on one matrix, to learn whether it can be sharded and whether its state is saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

import mpu
from megalm.config import Config, OptimConfig
from megalm.config.registry import explaining_errors
from megalm.contracts import LocalShard
from megalm.optim import build_optimizer
from megalm.parallel.state import NamedState, Stored
from megalm.runtime import generators
from megalm.runtime.errors import UserError

_STEPS = 4
_SHAPE = (256, 320)  # Optimizers often factor or quantize their state only above some size.


class _Trial:
    """The optimizer on one tensor, with gradients that are given in advance."""

    def __init__(self, config: OptimConfig, weight: Tensor, gradients: Sequence[Tensor]) -> None:
        self.weight, self._gradients = weight.clone().requires_grad_(), gradients
        shard = LocalShard("weight", self.weight, (mpu.Box.whole("weight", weight.shape),))
        groups = [{"params": [self.weight], "weight_decay": config.weight_decay}]
        self.optimizer = build_optimizer([shard], config.model_copy(update={"lr": 0.1}), groups=groups)
        self.state = NamedState(self.optimizer, [Stored(shard, self.weight, self.optimizer.param_groups[0])])

    def run(self, steps: range) -> Tensor:
        for step in steps:
            self.weight.grad = self._gradients[step].clone()
            with explaining_errors(type(self.optimizer), "fails on a trial step"):
                self.optimizer.step()
        return self.weight.detach()


def fit_optimizer(config: Config, device: torch.device) -> Config:
    """Refuse a registered optimizer that the layout would change, or turn off sharding where that is `auto`."""
    optim, parallel = config.optim, config.parallel
    if not optim.is_registered:
        return config
    with generators.preserved():
        generators.seed_host(0)
        weight, *gradients = (torch.randn(_STEPS + 1, *_SHAPE) * torch.linspace(1, 6, _SHAPE[1])).to(device)
        unbroken = _Trial(optim, weight, gradients)
        expected = unbroken.run(range(_STEPS))
        if not _after_a_resume(optim, weight, gradients).allclose(expected, atol=1e-6):
            raise UserError(
                f"The optimizer {optim.name} would not resume exactly. Keep all that changes from step to step as "
                "tensors or numbers in self.state[parameter], and draw no random numbers."
            )
        if _is_elementwise(optim, weight, gradients, unbroken):
            return config
    in_the_way = [
        f"parallel.{axis}" for axis in ("tensor", "pipeline", "expert") if getattr(parallel, axis) > 1
    ]
    in_the_way += [f"parallel.backend={parallel.backend}"] if parallel.backend != "ddp" else []
    in_the_way += ["parallel.shard_optimizer=true"] if parallel.shard_optimizer is True else []
    if in_the_way:
        raise UserError(
            f"The optimizer {optim.name} cannot be used with {in_the_way[0]}. It does not treat each element on its "
            "own, with state in the parameter's shape and dtype, so sharding would change the run."
        )
    return config.replace("parallel", shard_optimizer=False)


def _after_a_resume(optim: OptimConfig, weight: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    saved, resumed = _Trial(optim, weight, gradients), _Trial(optim, weight, gradients)
    saved.run(range(_STEPS // 2))
    for name, value in saved.optimizer.state[saved.weight].items():
        if not isinstance(value, Tensor | int | float | None):
            raise UserError(f"The optimizer {optim.name} has the state {name}, which is no tensor or number.")
    resumed.state.make_missing({"weight"})
    for sources, targets in zip(saved.state.shards().values(), resumed.state.shards().values(), strict=True):
        by_name = {shard.box.name: shard.tensor for shard in sources}
        for shard in targets:
            shard.tensor.copy_(by_name[shard.box.name])
    resumed.state.adopt()
    return resumed.run(range(_STEPS // 2, _STEPS))


def _is_elementwise(
    optim: OptimConfig, weight: Tensor, gradients: Sequence[Tensor], unbroken: _Trial
) -> bool:
    """Whether a block of the matrix, and a flat slice as ZeRO would cut it, get the updates of the whole."""
    state = unbroken.optimizer.state[unbroken.weight].values()
    tensors = [value for value in state if isinstance(value, Tensor) and value.dim()]
    if any((tensor.shape, tensor.dtype) != (weight.shape, weight.dtype) for tensor in tensors):
        return False
    for cut in (lambda x: x[:2, :3], lambda x: x.flatten()[3:10]):
        try:
            found = _Trial(optim, cut(weight), [cut(gradient) for gradient in gradients]).run(range(_STEPS))
        except UserError:  # It takes only matrices.
            return False
        if not found.allclose(cut(unbroken.weight.detach()), atol=1e-5):
            return False
    return True
