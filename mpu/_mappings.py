"""The four ways into and out of a model-parallel region. Each one's backward is another's forward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpu._groups import get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size
from mpu._tensors import split_tensor_along_last_dim

# Set on gathered tensors, so that the sharded loss can refuse them.
GATHERED = "_mpu_gathered"

# torch 2.13 deprecates the older name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def stack_ranks(local: Tensor) -> Tensor:
    """Every model rank's tensor, along a new first axis."""
    size = get_model_parallel_world_size()
    if size == 1:
        return local.unsqueeze(0)
    stacked = local.new_empty(size * local.numel())
    _all_gather(stacked, local.contiguous().view(-1), group=get_model_parallel_group())
    return stacked.view(size, *local.shape)


def _sum(partial: Tensor) -> Tensor:
    # A copy: the caller, or another branch of the graph, may still hold the input.
    total = partial.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=get_model_parallel_group())
    return total


def _split(whole: Tensor) -> Tensor:
    parts = split_tensor_along_last_dim(whole, get_model_parallel_world_size())
    return parts[get_model_parallel_rank()].clone(memory_format=torch.contiguous_format)


def _gather(part: Tensor) -> Tensor:
    return torch.cat(stack_ranks(part).unbind(0), dim=-1)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _sum(grad)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _sum(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _split(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _gather(grad)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _split(grad)


# For torch.compile. It gives wrong gradients for the classes above in torch 2.11, and cannot look into these.
@torch.library.custom_op("mpu::copy", mutates_args=())
def _compiled_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("mpu::reduce", mutates_args=())
def _compiled_reduce(x: Tensor) -> Tensor:
    return _sum(x)


_compiled_copy.register_fake(lambda x: x.new_empty(x.shape))
_compiled_reduce.register_fake(lambda x: x.new_empty(x.shape))
_compiled_copy.register_autograd(lambda _, grad: _compiled_reduce(grad))
_compiled_reduce.register_autograd(lambda _, grad: grad)


def copy_to_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: the identity. Backward: the sum over the model group."""
    if get_model_parallel_world_size() == 1:
        return x
    return _compiled_copy(x) if torch.compiler.is_compiling() else _Copy.apply(x)


def reduce_from_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: the sum over the model group. Backward: the identity."""
    if get_model_parallel_world_size() == 1:
        return x
    return _compiled_reduce(x) if torch.compiler.is_compiling() else _Reduce.apply(x)


def scatter_to_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: this rank's part of the last axis. Backward: all parts, joined."""
    return x if get_model_parallel_world_size() == 1 else _Scatter.apply(x)


def gather_from_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: all ranks' parts, joined along the last axis. Backward: this rank's part."""
    if get_model_parallel_world_size() == 1:
        return x
    whole = _Gather.apply(x)
    if not torch.compiler.is_compiling():
        vars(whole)[GATHERED] = True
    return whole
