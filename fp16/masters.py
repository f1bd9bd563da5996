"""fp32 copies of half weights, in which small updates and long sums are not rounded away."""

import torch
import torch.distributed as dist
from torch import Tensor

import mpu


@torch.no_grad()
def follow_edits(master: Tensor, half: Tensor) -> None:
    """Where `half` is no longer `master` rounded, someone has changed it, and `master` takes its value."""
    torch.where(master.to(half.dtype) == half, master, half, out=master)


class Masters:
    """Puts an fp32 master in the place of each half parameter of an optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self._holds_local_sums = False
        for group in optimizer.param_groups:
            for index, half in enumerate(group["params"]):
                if half.requires_grad and half.dtype in (torch.float16, torch.bfloat16):
                    master = half.detach().float().requires_grad_()
                    vars(master).update(vars(half))  # Such as `model_parallel`.
                    group["params"][index] = master
                    if half in optimizer.state:
                        optimizer.state[master] = optimizer.state.pop(half)
                    self.pairs.append((half, master))

    def take_gradients(self, last: bool) -> None:
        """Add the half gradients to the masters', and clear them. `last` says that no micro-batch follows."""
        if last and self._holds_local_sums:
            self._average_over_replicas()
        for half, master in self.pairs:
            if half.grad is not None:
                master.grad = half.grad.float() if master.grad is None else master.grad.add_(half.grad)
                half.grad = None
                self._holds_local_sums = True
        self._holds_local_sums &= not last

    def _average_over_replicas(self) -> None:
        # DDP under no_sync, or a caller that reduces by hand, sees only the last micro-batch's gradients.
        if not dist.is_initialized():
            return
        group = mpu.get_data_parallel_group() if mpu.model_parallel_is_initialized() else None
        for _, master in self.pairs:
            if master.grad is not None and dist.get_world_size(group) > 1:
                dist.all_reduce(master.grad.div_(dist.get_world_size(group)), group=group)

    def clear_gradients(self) -> None:
        self._holds_local_sums = False
        for half, master in self.pairs:
            half.grad = master.grad = None

    @torch.no_grad()
    def follow_model(self) -> None:
        """Adopt weights that were changed behind the optimizer's back, as by loading weights alone."""
        for half, master in self.pairs:
            follow_edits(master, half)

    @torch.no_grad()
    def update_model(self) -> None:
        for half, master in self.pairs:
            half.copy_(master)
