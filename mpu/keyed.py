"""Counter-based randomness: each value is a hash of a key, and there is no generator to advance.

What a rank draws then depends only on which element it is drawing, and never on what it drew before or on the layout.
Changing any constant here changes every run.
"""

import functools
import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpu.shards import Box

# A whole tensor is drawn in blocks of rows with about this many elements, each from its own key.
_BLOCK_ELEMENTS = 1 << 18
_KEPT_INDICES = 1 << 16


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


# The multipliers of SplitMix64 and of MurmurHash3's finaliser.
_STEP, _MIX_A, _MIX_B = (_signed(c, 64) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_FAST_A, _FAST_B = (_signed(c, 32) for c in (0x85EBCA6B, 0xC2B2AE35))


def make_key(*parts: int | str) -> int:
    """Hash some numbers and names, such as (seed, "dropout", step), to a signed 64-bit RNG key."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)  # torch's shift of a signed type drags the sign along.


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _MIX_A
    x = (x ^ _shift(x, 27)) * _MIX_B
    return x ^ _shift(x, 31)


def _uncompiled(
    function: Callable[..., Tensor], empty_result: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Hide a hash from torch.compile. Its C++ and its algebra of indices assume that integers never overflow."""
    operator = torch.library.custom_op(f"mpu::{function.__name__.lstrip('_')}", function, mutates_args=())
    operator.register_fake(empty_result)
    return lambda *arguments: (operator if torch.compiler.is_compiling() else function)(*arguments)


def _fused_on_gpu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Triton's integers do wrap around, so on a GPU the compiler may fuse a hash into the kernel that uses it."""
    on_cpu = _uncompiled(function, function)
    return lambda keys, *arguments: (on_cpu if keys.is_cpu else function)(keys, *arguments)


def _hashed_indices(count: int, start: int, device: torch.device, of_features: bool) -> Tensor:
    mixed = _mix(torch.arange(start, start + count, device=device) + _STEP)
    return (_mix(mixed) >> 32).int() if of_features else mixed


@functools.cache
def _index_table(device: torch.device, of_features: bool) -> Tensor:
    """The hashes of the first indices, which every dropout needs. It is never freed, so a CUDA graph may read it."""
    return _hashed_indices(_KEPT_INDICES, 0, device, of_features)


def _index_words(keys: Tensor, count: int, start: int, of_features: bool) -> Tensor:
    if start < 0 or start + count > _KEPT_INDICES:
        return _hashed_indices(count, start, keys.device, of_features)
    # A copy, because compiled code may write into an operator's result.
    return _index_table(keys.device, of_features)[start : start + count].clone()


_words = _uncompiled(
    _index_words,
    lambda keys, count, start, of_features: keys.new_empty(
        count, dtype=torch.int32 if of_features else torch.int64
    ),
)


@_fused_on_gpu
def _folded(keys: Tensor, site: int) -> Tensor:
    return _mix(keys ^ _signed((-1 - site) * _STEP, 64))


@_fused_on_gpu
def _indexed(keys: Tensor, indices: Tensor) -> Tensor:
    return _mix(keys.unsqueeze(-1) + indices)


@_fused_on_gpu
def _kept(keys: Tensor, features: Tensor, p: float) -> Tensor:
    """The dropout mask as bytes of 1 or 0. On a CPU, torch is several times slower with bools."""
    # Both sides are well mixed already, so the work on every element can be short and in 32 bits.
    bits = (keys >> 32).int().unsqueeze(-1) ^ features
    bits *= _FAST_A
    bits ^= bits >> 15
    bits *= _FAST_B
    bits &= 0x7FFFFFFF
    return bits.ge_(int(p * 2**31)).to(torch.uint8)


def fold_keys(keys: Tensor, site: int) -> Tensor:
    """Derive independent int64 keys for the RNG stream with the number `site`, such as a layer's."""
    return _folded(keys, site)


def index_keys(keys: Tensor, count: int, start: int = 0) -> Tensor:
    """Derive keys [..., count] for a new axis of samples, heads or positions.

    `start` is the global index of this rank's first one.
    """
    return _indexed(keys, _words(keys, count, start, False))


def keyed_uniform(keys: Tensor) -> Tensor:
    """A uniform fp32 number strictly between 0 and 1 for each key from `fold_keys` or `index_keys`."""
    return ((keys >> 41) + (2**22 + 0.5)) / 2**23


def keyed_dropout(x: Tensor, p: float, keys: Tensor, first_feature: int = 0) -> Tensor:
    """Dropout whose mask is a function of each row's key and each element's index in the row.

    `keys` is int64, of shape `x.shape[:-1]`. If the last axis is sharded, `first_feature` is the global index of this
    rank's first element.
    """
    if not 0 <= p < 1:
        raise ValueError(f"The dropout rate is {p}; it must be at least 0 and below 1")
    if keys.shape != x.shape[:-1]:
        raise ValueError(f"Keys of shape {tuple(keys.shape)} do not fit the rows of {tuple(x.shape)}")
    if p == 0:
        return x
    kept = _kept(keys, _words(keys, x.shape[-1], first_feature, True), p)
    return (x * kept).mul_(1 / (1 - p))


@torch.no_grad()
def keyed_normal_(local: Tensor, box: Box, seed: int, std: float = 1.0) -> None:
    """Fill `box` of `local` with its part of a normal tensor that depends only on the seed and the box's name.

    The numbers are drawn on the CPU, so they are the same on any device.
    """
    if local.is_meta or 0 in box.size:
        return
    if not box.shape:
        keyed_normal_(local.view(1), Box.whole(box.name, (1,)), seed, std)
        return
    target = box.of_local(local)
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(box.shape[1:]))
    first, last = box.offset[0], box.offset[0] + box.size[0]
    across = [slice(start, start + size) for start, size in zip(box.offset[1:], box.size[1:], strict=True)]
    for block in range(first // block_rows, (last - 1) // block_rows + 1):
        top = block * block_rows
        start, stop = max(first, top), min(last, top + block_rows)
        generator = np.random.Generator(np.random.PCG64(make_key(seed, box.name, block) % 2**64))
        values = generator.standard_normal((stop - top, *box.shape[1:]), dtype=np.float32)
        target[start - first : stop - first] = torch.from_numpy(
            values[start - top :, *across] * np.float32(std)
        )
