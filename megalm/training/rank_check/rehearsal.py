"""One micro-batch that all replicas compute alike, and what each rank records of it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.contracts import Batch
from megalm.models import Decoder
from megalm.nn.moe import MoE
from megalm.runtime import generators
from megalm.runtime.timers import PhaseTimers
from megalm.training.loop import Loop
from megalm.training.rank_check.sketches import SKETCH_SIZE, Limits, sketch
from megalm.training.step import loss_factors
from megalm.training.tolerances import NOISE_FLOOR, tolerance_for_one_parameter
from mpu.collectives import start_concatenation

# Once a replica is known to be wrong, a block's output that is off by this share of the tolerance shows where.
_TRACE = 0.1


class Recorded(NamedTuple):
    """A tensor that is compared. Over all pipeline ranks, `order` sorts them as they are computed."""

    description: str
    order: tuple[int, int, int]


class Passes(NamedTuple):
    """What the ranks with this rank's place in their replica have found, in each of some passes."""

    sketches: Tensor  # [replicas, passes, tensors, SKETCH_SIZE]
    seconds: Tensor  # [replicas, passes]

    def extended(self, later: "Passes") -> "Passes":
        return Passes(*(torch.cat(pair, 1) for pair in zip(self, later, strict=True)))


class Rehearsal:
    """Records each block's output and time, and each weight's gradient before the replicas sum it.

    tolerance: the relative error that rounding may cause in the whole gradient.
    watches_blocks: false under CUDA graphs, which would have to be captured again after a pass with hooks. The whole
        pass is timed then.
    """

    def __init__(self, model: Decoder, tolerance: float, *, watches_blocks: bool) -> None:
        context = mpu.get_context_parallel_world_size()
        self.replica, self._context_rank = divmod(mpu.get_data_parallel_rank(), context)
        self.replicas = mpu.get_data_parallel_world_size() // context
        self._model, self._tolerance = model, tolerance
        paths = {module: path for path, module in model.named_modules()}
        blocks = model.all_blocks() if watches_blocks else []
        self._blocks: dict[nn.Module, str] = {block: paths[block] for block in blocks}
        self._recorded: dict[str, Recorded] = {}
        for number, (block, path) in enumerate(self._blocks.items()):
            stage = max(model.first_stages.get(name, 0) for name, _ in block.named_parameters(path))
            self._recorded[path] = Recorded(f"the output of {path}", (0, stage, number))
        experts = [f"{paths[own.experts]}." for own in model.modules() if isinstance(own, MoE)]
        elsewhere = tuple(experts if model.is_expert_parallel else ())  # Other replicas hold other experts.
        for name, parameter in reversed(list(model.named_parameters())):
            if parameter.requires_grad and not name.startswith(elsewhere):
                self._recorded[name] = Recorded(
                    f"the gradient of {name}", (1, -model.first_stages.get(name, 0), 0)
                )
        self._sizes = dict.fromkeys(self._recorded, 0)

    def shared_batch(self, loop: Loop) -> Batch:
        """A copy of the first replica's first micro-batch of the latest step."""
        group, device, shared = mpu.get_data_parallel_group(), loop.world.device, {}
        for name, own in loop.latest_batch.items():
            dist.broadcast(shape := torch.tensor(own.shape, device=device), group=group, group_src=0)
            shared[name] = own.new_empty(shape.tolist())
            if mpu.get_data_parallel_rank() == 0:
                shared[name].copy_(own)
            dist.broadcast(shared[name], group=group, group_src=0)
        return shared

    def run(self, loop: Loop, batch: Batch) -> Passes:
        """Run one pass on all ranks. It leaves no trace in the run."""
        device, timers = loop.world.device, PhaseTimers(loop.world.device)
        sketches: dict[str, Tensor] = {}

        # A block may run again, as under recomputation. Only its first run counts.
        def record(name: str, values: Tensor) -> None:
            if name in self._recorded and name not in sketches and values.numel():
                sketches[name], self._sizes[name] = sketch(values).to(device), values.numel()

        def before_block(block: nn.Module, _: Any) -> None:
            if self._blocks[block] not in sketches:
                timers("blocks").start()

        def after_block(block: nn.Module, _: Any, output: Tensor | Sequence[Tensor]) -> None:
            timers("blocks").stop()
            record(self._blocks[block], output if isinstance(output, Tensor) else output[0])

        # By one rank's tokens, so that fp16 gradients do not underflow on many ranks.
        factors = loss_factors(loop.task, [batch])[1] * self.replicas
        with ExitStack() as stack:
            for block in self._blocks:  # These run inside the backend's hooks, which wait for other replicas.
                stack.enter_context(block.register_forward_pre_hook(before_block))
                stack.enter_context(block.register_forward_hook(after_block, prepend=True))
            if self._model.is_expert_parallel and self._model.recompute is None:
                # All replicas now choose the same experts, so one rank may get more tokens than in any step.
                self._model.recompute = mpu.checkpoint
                stack.callback(setattr, self._model, "recompute", None)
            stack.enter_context(generators.preserved())
            generators.seed_all(0)  # For kernels and users' layers that draw their own random numbers.
            with loop.timers.paused(), timers.phase("pass"):
                loop.backend.rehearse(batch, loop.task.loss_sums, factors, record)
        seconds = timers.collect()
        nothing = torch.zeros(SKETCH_SIZE, device=device)
        own_time = nothing.new_tensor([seconds.get("blocks", seconds["pass"])])
        own = torch.cat([*(sketches.get(name, nothing) for name in self._recorded), own_time])
        of_all = start_concatenation(own[None], 0, mpu.get_data_parallel_group())()
        of_peers = of_all.view(self.replicas, -1, len(own))[:, self._context_rank, None]
        return Passes(of_peers[..., :-1].unflatten(-1, (-1, SKETCH_SIZE)), of_peers[..., -1])

    def limits(self, passes: Passes, *, tracing: bool = False) -> Limits:
        """A gradient that is all rounding is measured against the size of the others."""
        all_norms = passes.sketches[..., -1].flatten(0, 1).nan_to_num(math.nan, math.nan)
        # This is the median. On a GPU, torch refuses `nanmedian` when deterministic algorithms are on.
        norms = all_norms.nanquantile(0.5, dim=0, interpolation="lower")
        is_gradient = torch.arange(len(norms), device=norms.device) >= len(self._blocks)
        sizes = norms.new_tensor(list(self._sizes.values())) * is_gradient
        typical = ((norms.double() * is_gradient).square().nansum() / sizes.sum().clamp(min=1)).sqrt()
        for_outputs = self._tolerance * (_TRACE if tracing else 1)
        relative = torch.where(is_gradient, tolerance_for_one_parameter(self._tolerance), for_outputs)
        return Limits(relative, NOISE_FLOOR * typical * sizes.sqrt())

    def first_of(self, differs: Tensor) -> Recorded | None:
        """The earliest of the tensors that `differs` marks."""
        pairs = zip(self._recorded.values(), differs.tolist(), strict=True)
        return next((recorded for recorded, is_marked in pairs if is_marked), None)
