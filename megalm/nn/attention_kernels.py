"""Choosing among torch's fused attention kernels. Each is given the whole mask, and declines what it cannot honour."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpu import FastPath

CUDNN_ATTENTION = FastPath("cuDNN's attention")
FLASH_BY_DOCUMENT = FastPath("flash attention by document")


def cudnn_is_fastest(device: torch.device) -> bool:
    """From the H100 on, cuDNN's attention is faster than torch's FlashAttention 2."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    prefer_cudnn: bool,
) -> Tensor:
    """Attention over [batch, heads, seq, head size], with GQA if `key` has fewer heads. No mask means causal.

    The order of the kernels follows a rule and no timing, so that a resumed run gets the same ones.
    """
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    group = query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu and (mask is not None or query.dtype == torch.float32):
        # Only the memory-efficient kernel takes a mask or fp32, and it has no GQA.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1

    def attend() -> Tensor:
        causal = mask is None and query.shape[2] > 1
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal, scale=scale, enable_gqa=group > 1
        )

    if query.is_cpu and not prefer_cudnn:
        return attend()
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    # With dropout, cuDNN draws another mask than the other kernels, so nothing could check it.
    if prefer_cudnn and CUDNN_ATTENTION.enabled and mask is None and not dropout:
        kernels.insert(0, SDPBackend.CUDNN_ATTENTION)
    with sdpa_kernel(kernels, set_priority=True):
        return attend()
