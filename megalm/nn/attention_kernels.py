"""The attention kernels and the choice among them. A kernel honours the whole mask, or it is not chosen."""

import functools
import inspect
import logging

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from megalm.nn.masks import AttentionMask, Documents
from megalm.nn.score_kernels import Softmax, attention_with_softmax, can_use_flex
from mpu import FastPath

_log = logging.getLogger(__name__)

CUDNN_ATTENTION = FastPath("cuDNN's attention")
FLASH_BY_DOCUMENT = FastPath("flash attention by document")

LARGEST_FLASH_HEAD = (
    128  # Beyond it, some GPUs have flash attention's forward kernel and not its backward one.
)
_SMALLEST_BLOCK = 128  # Of the queries that attend together under a sliding window.
# torch 2.11 takes GQA without being told, and later versions need the flag.
_GQA_OPTION = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    dropout_p: float,
    scale: float,
    prefer_cudnn: bool = False,
    softmax: Softmax = Softmax(),  # noqa: B008
) -> Tensor:
    """Attention over [batch, heads, seq, head size] by the fastest kernel that honours all of `mask`.

    `key` and `value` may have fewer heads (GQA). The kernel draws any dropout from torch's generator. It is chosen by
    a rule and not by timing, so that a resumed run gets the same one. `softmax` holds any soft-capping and sinks.
    """
    if not softmax.is_plain:
        return attention_with_softmax(query, key, value, mask, dropout_p, scale, softmax)
    documents = mask.documents
    if documents is not None and documents.cu_seqlens is not None and mask.uses_only("documents", "window"):
        return flash_by_document(query, key, value, documents.cu_seqlens, dropout_p, scale, mask.window)
    if mask.window and query.shape[2] == key.shape[2] > max(mask.window, _SMALLEST_BLOCK):
        return _windowed_by_blocks(query, key, value, mask, mask.window, dropout_p, scale)
    dense = mask.to_dense(query.shape[2], key.shape[2], query.device)
    group = query.shape[1] // key.shape[1]
    if group > 1 and query.shape[2] == 1 and dense is not None and not dropout_p:
        # In a GQA decoding step, a group's heads become one head's queries, so the KV cache is not repeated.
        if dense.dim() == 4 and dense.shape[1] > 1:
            dense = dense.unflatten(1, (-1, group)).squeeze(3)
        grouped = query.unflatten(1, (-1, group)).squeeze(3)
        return _sdpa(grouped, key, value, dense, 0.0, scale, False).reshape(query.shape)
    return _sdpa(query, key, value, dense, dropout_p, scale, prefer_cudnn)


def _windowed_by_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    window: int,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """Each block of queries attends to its own keys and the `window` before them, so the cost is linear in length."""
    size, length = max(window, _SMALLEST_BLOCK), query.shape[2]
    dense = mask._replace(window=None).to_dense(length, length, query.device)
    band = AttentionMask(window=window).apply(query.new_zeros(size, window + size))
    queries, keys, values = (x.split(size, 2) for x in (query, key, value))
    results = []
    for number, block in enumerate(queries):
        start, rows = number * size, block.shape[2]
        own_keys, own_values = (
            torch.cat([blocks[number - 1][:, :, -window:], blocks[number]], 2) if number else blocks[0]
            for blocks in (keys, values)
        )
        columns = own_keys.shape[2]
        if dense is not None:
            whole = dense.expand(*dense.shape[:-2], length, length)
            own = AttentionMask(
                whole[..., start : start + rows, start + rows - columns : start + rows], None, window
            )
        else:
            own = AttentionMask(band[:rows, :columns]) if number else AttentionMask(window=window)
        visible = own.to_dense(rows, columns, query.device)
        results.append(_sdpa(block, own_keys, own_values, visible, dropout_p, scale, False).transpose(1, 2))
    return torch.cat(results, 1).transpose(1, 2)  # In the memory order that the output projection reads.


def cudnn_is_fastest(device: torch.device) -> bool:
    """From the H100 on, cuDNN's attention is faster than torch's FlashAttention 2."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dense: Tensor | None,
    dropout_p: float,
    scale: float,
    prefer_cudnn: bool,
) -> Tensor:
    if dense is not None and dense.is_floating_point():
        dense = dense.to(query.dtype)
    group = query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu and (dense is not None or query.dtype == torch.float32):
        # Only the memory-efficient kernel takes a mask or fp32, and it has no GQA.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1

    def attend() -> Tensor:
        causal = dense is None and query.shape[2] > 1
        return F.scaled_dot_product_attention(
            query, key, value, dense, dropout_p, is_causal=causal, scale=scale, enable_gqa=group > 1
        )

    if query.is_cpu and not prefer_cudnn:
        return attend()
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    # With dropout, cuDNN draws another mask than the other kernels, so nothing could check it.
    if prefer_cudnn and CUDNN_ATTENTION.enabled and dense is None and not dropout_p:
        kernels.insert(0, SDPBackend.CUDNN_ATTENTION)
    with sdpa_kernel(kernels, set_priority=True):
        return attend()


def flash_by_document(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    dropout_p: float,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Causal flash attention over [batch, heads, seq, head size] that does no work across documents."""
    batch, _, length, _ = query.shape
    query, key, value = (part.transpose(1, 2).flatten(0, 1).to(value.dtype) for part in (query, key, value))
    arguments = (query, key, value, cu_seqlens, cu_seqlens, length, length)
    keys_before = -1 if window is None else window - 1
    if dropout_p:  # varlen_attn has no dropout, so this calls the operator under it.
        attended = torch.ops.aten._flash_attention_forward(
            *arguments, dropout_p, True, False, scale=scale, window_size_left=keys_before, window_size_right=0
        )[0]
    else:
        attended = varlen_attn(*arguments, scale=scale, window_size=(keys_before, 0), **_GQA_OPTION)  # type: ignore[arg-type]
    return attended.unflatten(0, (batch, length)).transpose(1, 2)


def mask_for_documents(
    documents: Documents, x: Tensor, head_size: int, plain_softmax: bool = True
) -> AttentionMask:
    """The mask of packed documents in its fastest form for hidden states like `x`. All layers of a pass share it."""
    if not plain_softmax and can_use_flex(x, head_size):
        return AttentionMask(documents=documents)
    if _can_use_flash(x, head_size):
        return AttentionMask(documents=documents.with_cu_seqlens())
    return AttentionMask(documents.to_dense())


def rows_as_documents(x: Tensor, length: int, head_size: int) -> Documents | None:
    """One document for each row of `x`, if flash attention can run. It takes a sliding window only in that form."""
    if not _can_use_flash(x, head_size):
        return None
    return Documents(x.new_zeros(len(x), 1, dtype=torch.int64), length).with_cu_seqlens()


def _can_use_flash(x: Tensor, head_size: int) -> bool:
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if autocast else x.dtype
    return FLASH_BY_DOCUMENT.enabled and has_flash_by_document(x.device, dtype, head_size)


@functools.cache
def has_flash_by_document(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the device has that kernel, and it gives the results and gradients of a dense mask on a small case."""
    if device.type == "meta" or head_size > LARGEST_FLASH_HEAD:
        return False
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        documents = Documents(torch.tensor([[0, 5, 24], [0, 1, 17]], device=device), 24).with_cu_seqlens()
        noise = torch.arange(2 * 8 * 24 * head_size, device=device).square().remainder(1009).sin()
        qkv = noise.view(2, 8, 24, head_size).to(dtype).requires_grad_()

        def result_and_gradient(mask: AttentionMask, dtype: torch.dtype) -> Tensor:
            query, key, value = qkv.to(dtype).split([4, 2, 2], 1)
            attended = fused_attention(query, key, value, mask, 0.0, head_size**-0.5).float()
            (grad,) = torch.autograd.grad(attended.square().sum(), qkv)
            return torch.cat([attended, grad.float()], 1)

        for window in (None, 3):
            try:
                found = result_and_gradient(AttentionMask(None, documents, window), dtype)
            except RuntimeError:  # A CPU, an old GPU, fp32, or a head size that the kernel does not take.
                return False
            expected = result_and_gradient(AttentionMask(documents.to_dense(), None, window), torch.float32)
            if not (found - expected).norm() < 0.03 * expected.norm():
                _log.warning("Flash attention by document gives wrong results here, so a dense mask is used.")
                return False
    return True
