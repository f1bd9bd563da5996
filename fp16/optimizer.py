"""An optimizer wrapper that scales the loss, and skips a step on all ranks if any rank overflowed."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from fp16.buckets import GradientBuckets
from fp16.masters import Masters
from fp16.scalers import DynamicLossScaler, LossScaler

_log = logging.getLogger(__name__)


class FP16_Optimizer:
    """Wraps `init_optimizer`. Half parameters get fp32 masters; fp32 ones, under autocast, need none.

    A step is `zero_grad`, `backward` for each micro-batch, and then either

    - `clip_master_grads` and `step`, which wait for the device to learn of an overflow, or
    - `clip_and_step`, which does not, and `update_scale` once its result has been read.

    Given `masters`, the optimizer must hold their master weights, and gradients add up in their buckets.
    """

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = False,
        *,
        masters: GradientBuckets | None = None,
    ) -> None:
        if dynamic_loss_args and not dynamic_loss_scale:
            raise ValueError("dynamic_loss_args has no effect without dynamic_loss_scale=True")
        self.optimizer = init_optimizer
        self.dynamic_loss_scale = dynamic_loss_scale
        scaling = dynamic_loss_args or {}
        self.loss_scaler = (
            DynamicLossScaler(**scaling) if dynamic_loss_scale else LossScaler(static_loss_scale)
        )
        self.verbose = verbose
        self.overflow = False
        self._masters = masters or Masters(init_optimizer)
        self._unscaled = False

    @property
    def loss_scale(self) -> float:
        """The current loss scale."""
        return self.loss_scaler.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        """The current loss scale."""
        self.loss_scaler.loss_scale = float(scale)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's parameter groups, which hold the fp32 master weights."""
        return self.optimizer.param_groups

    @property
    def state(self) -> Mapping[Tensor, Any]:
        """The wrapped optimizer's state."""
        return self.optimizer.state

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of the model and of the master weights."""
        if set_to_none:  # Not by the inner `zero_grad`: that of apex's optimizers takes no argument.
            for parameter in self._parameters():
                parameter.grad = None
        elif grads := self._grads():
            torch._foreach_zero_(grads)
        self._masters.clear_gradients()
        self._unscaled = False

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Add the gradients of `loss`. Across calls they add up in fp32."""
        if self._unscaled:
            self._multiply_grads(self.loss_scale)
            self._unscaled = False
        self._masters.take_gradients(last=False)
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Unscale the gradients and set `overflow`. Every rank must call it."""
        if self._unscaled:
            return
        self._masters.take_gradients(last=True)
        self._multiply_grads(1 / self.loss_scale)
        self._unscaled = True
        finite = [grad.isfinite().all() for grad in self._grads()]
        self.overflow = bool(self._on_any_rank(~torch.stack(finite).all() if finite else self._flag(False)))

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Clip the gradients and return their norm, or -1 after an overflow."""
        self.update_master_grads()
        return -1 if self.overflow else float(mpu.clip_grad_norm(self._parameters(), max_norm, norm_type))

    def step(self) -> None:
        """Update the weights, unless `overflow` is set: a schedule should then stand still too."""
        self.update_master_grads()
        if not self.overflow:
            self._update()
        self.update_scale(self.overflow)

    def clip_and_step(self, max_norm: float = 0.0, skip: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Unscale, clip (unless `max_norm` is 0) and update. Returns the gradient norm and the overflow flag.

        Nothing is updated after an overflow, or if the flag `skip` is true. With one of torch's fused
        optimizers, all this is one pass over the gradients and is decided on the device.
        """
        self._masters.take_gradients(last=True)
        scale = 1.0 if self._unscaled else self.loss_scale
        norm = mpu.grad_norm(self._parameters()) / scale
        overflow = self._on_any_rank(~norm.isfinite())
        skip = overflow if skip is None else overflow | skip
        divisor = scale * (((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else torch.ones_like(norm))
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # The attributes through which torch's GradScaler drives a fused optimizer.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=skip.float())
            try:
                self._update()
            finally:
                del vars(self.optimizer)["grad_scale"], vars(self.optimizer)["found_inf"]
        elif not skip:
            self._multiply_grads(1 / divisor)
            self._update()
        return norm, overflow

    def update_scale(self, overflow: bool) -> None:
        """End a step, telling the loss scaler how it went."""
        before = self.loss_scale
        self.overflow = overflow
        self.loss_scaler.update_scale(overflow)
        self._masters.clear_gradients()
        self._unscaled = False
        if self.verbose and overflow:
            _log.warning("Overflow at loss scale %g: step skipped, scale now %g", before, self.loss_scale)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data only, so that `torch.load(weights_only=True)` reads it."""
        self._masters.follow_model()
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [master.detach() for _, master in self._masters.pairs],
            "loss_scaler": self.loss_scaler.state_dict(),
            "overflow": self.overflow,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the optimizer, the master weights and the loss scale from a `state_dict`."""
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
        for (_, master), saved in zip(self._masters.pairs, state["fp32_from_fp16"], strict=True):
            master.detach().copy_(saved)
        self._masters.update_model()
        self.loss_scaler.load_state_dict(state["loss_scaler"])
        self.overflow = state["overflow"]

    def _update(self) -> None:
        self._masters.follow_model()
        self.optimizer.step()
        self._masters.update_model()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters() if parameter.grad is not None]

    def _multiply_grads(self, factor: Any) -> None:
        if grads := self._grads():
            torch._foreach_mul_(grads, factor)

    def _flag(self, value: bool) -> Tensor:
        return self._parameters()[0].new_full((), value, dtype=torch.bool)

    @staticmethod
    def _on_any_rank(flag: Tensor) -> Tensor:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return flag
        count = flag.float()
        dist.all_reduce(count)
        return count > 0
