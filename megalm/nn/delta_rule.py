"""The gated delta rule (Yang et al. 2024), which is the recurrence of Gated DeltaNet.

Each head has a state S [key size, value size]. For each token:

    S = exp(log_decay) * S
    S = S + outer(key, beta * (value - key @ S))
    output = query @ S

All functions take `query` and `key` as [batch, heads, seq, key size], `value` as [batch, heads, seq, value size],
and `log_decay` and `beta` as [batch, heads, seq]. `resets` [batch, seq] is true where the state starts from zero.
"""

import functools
import importlib.util
import math

import torch
import torch.nn.functional as F
from torch import Tensor

import mpu

FLA_KERNELS = mpu.FastPath("flash-linear-attention's kernels")

_CHUNK = 64
_FORGET = -30.0  # A log decay that leaves 1e-13 of the state, and keeps the kernel's running sums small.


@functools.cache
def has_fla(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash-linear-attention is installed and can run here. It takes only half precision."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and mpu.runs_triton(device) and importlib.util.find_spec("fla") is not None


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs in the dtype of `value`, and the last state in fp32. A `state` of None is zeros."""
    arguments = (query, key, value, log_decay, beta, resets, state)
    if query.shape[2] == 1:
        return one_token(*arguments)
    if torch.compiler.is_compiling() or not has_fla(value.device, value.dtype):
        return by_chunks(*arguments)
    return FLA_KERNELS.run(lambda: by_fla(*arguments), lambda: by_chunks(*arguments))


def one_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """One step of the recurrence, for generation."""
    decay = log_decay.exp() if resets is None else log_decay.exp() * ~resets.unsqueeze(1)
    if state is None:
        state = log_decay.new_zeros(*key.shape[:2], key.shape[3], value.shape[3])
    state, key = state * decay.unsqueeze(-1), key.to(state.dtype).mT
    state = state + key * (beta.unsqueeze(-1) * (value - (key * state).sum(2, keepdim=True)))
    return (query.mT * state).sum(2, keepdim=True).to(value.dtype), state


def by_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The PyTorch form. Within a chunk of tokens it is matmuls, and only the state passes from chunk to chunk."""
    length, out_dtype, device = query.shape[2], value.dtype, value.device
    size = min(_CHUNK, length)

    def chunked(x: Tensor) -> Tensor:
        """[batch, heads, chunks, size, features]. The padding has no decay and writes nothing."""
        x = F.pad(x, (0, 0, 0, -length % size)) if length % size else x
        return x.to(log_decay.dtype, memory_format=torch.contiguous_format).unflatten(2, (-1, size))

    query, key, value, beta = chunked(query), chunked(key), chunked(value), chunked(beta.unsqueeze(-1))
    total_decay = chunked(log_decay.unsqueeze(-1)).cumsum(3)
    is_hidden = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)
    from_state = total_decay.exp()  # How much of the chunk's first state reaches each token.
    if resets is not None:
        documents = chunked(resets[:, None, :, None]).cumsum(3)
        is_hidden, from_state = is_hidden | (documents != documents.mT), from_state * (documents == 0)
    # How much of what token j wrote is left at token i.
    decays = (total_decay - total_decay.mT).masked_fill(is_hidden, -math.inf).exp()

    with torch.autocast("cuda" if value.is_cuda else "cpu", enabled=False):
        # What a token writes depends on what the earlier ones wrote, which is a triangular system of equations.
        overlaps = (key @ key.mT) * decays * beta
        identity = torch.eye(size, dtype=key.dtype, device=device)
        inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
        written_by_values, erased_by_state = inverse @ value, (inverse * from_state.mT) @ key
        keys_at_end = key.mT * decays[..., -1:, :]

        if state is None:
            state = key.new_zeros(*key.shape[:2], key.shape[4], value.shape[4])
        first_states, written = [], []
        by_chunk = (x.unbind(2) for x in (written_by_values, erased_by_state, keys_at_end, from_state))
        for by_values, by_state, own_keys, own_decay in zip(*by_chunk, strict=True):
            first_states.append(state)
            written.append(by_values - by_state @ state)
            state = state * own_decay[:, :, -1:] + own_keys @ written[-1]
        outputs = (query @ torch.stack(first_states, 2)) * from_state
        outputs = outputs + ((query @ key.mT) * decays) @ torch.stack(written, 2)
    return outputs.flatten(2, 3)[:, :, :length].to(out_dtype), state


def by_fla(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """A reset is a decay to nothing. Unlike cu_seqlens, that keeps shapes fixed and needs nothing on the host."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if resets is not None:
        log_decay = log_decay.masked_fill(resets.unsqueeze(1), _FORGET)
    query, key, beta = (x.to(value.dtype) for x in (query, key, beta))
    by_token = (x.transpose(1, 2).contiguous() for x in (query, key, value, log_decay, beta))
    outputs, state = chunk_gated_delta_rule(
        *by_token, scale=1.0, initial_state=state, output_final_state=True
    )
    assert state is not None
    return outputs.transpose(1, 2), state
