"""Small tensor helpers that involve no other rank."""

import torch
from torch import Tensor


def divide(numerator: int, denominator: int) -> int:
    """Return the quotient, and raise ValueError if there is a remainder."""
    if numerator % denominator:
        raise ValueError(f"{numerator} is not divisible by {denominator}")
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    """Split the last axis into equal parts. They are views unless `contiguous_split_chunks` is set."""
    parts = tensor.split(divide(tensor.shape[-1], num_partitions), dim=-1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else parts


def matmul_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which a matmul of `operand` runs. Autocast does not reach into a custom backward pass."""
    kind = operand.device.type
    if kind != "meta" and operand.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return operand.dtype


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which sums over `tensor` are accumulated, which is at least fp32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def _can_read(tensor: Tensor) -> bool:
    """Whether Python can look at a tensor's values without waiting for a device or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def check_token_ids(ids: Tensor, vocab_size: int, ignore_index: int | None = None) -> None:
    """Refuse ids outside the vocabulary. A shard alone cannot tell them from another shard's."""
    valid = ids.clamp(0, vocab_size - 1) == ids
    if ignore_index is not None:
        valid |= ids == ignore_index
    if not _can_read(ids):
        # Naming the id would make the host wait for the device.
        torch._assert_async(valid.all(), f"A token id is outside the vocabulary of {vocab_size} tokens")
    elif not valid.all():
        raise IndexError(f"Token id {int(ids[~valid][0])} is outside the vocabulary of {vocab_size} tokens")
