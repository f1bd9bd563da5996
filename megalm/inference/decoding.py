"""Continuing a batch of prompts, token by token, with a KV cache."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.inference.sampling import Sampling, choose, penalize_repeats_
from megalm.inference.stepper import LAST, Stepper
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import RunFailed

_PREFILL_TOKENS = 2048  # A long prompt is prefilled in chunks, since an attention mask grows quadratically.


@dataclass(eq=False)
class Draft:
    """A text that is being generated. `key` is the RNG key of its samples. Set `done` to end it early."""

    prompt: list[int]
    key: int = 0
    new: list[int] = field(default_factory=list)
    done: bool = False
    forgotten: int = 0  # Leading tokens that have left the model's window.

    @property
    def context(self) -> list[int]:
        return (self.prompt + self.new)[self.forgotten :]


def padded(
    rows: Sequence[Sequence[int]], fill: int | None, device: torch.device, left: bool = False
) -> Tensor:
    """Pad rows of ids to one length. If `fill` is None, each row is padded with its own first element."""
    longest = max(map(len, rows))
    pads = [[row[0] if fill is None else fill] * (longest - len(row)) for row in rows]
    lines = [[*pad, *row] if left else [*row, *pad] for row, pad in zip(rows, pads, strict=True)]
    return torch.tensor(lines, dtype=torch.int64, device=device)


def anyone(flag: bool, group: dist.ProcessGroup | None, device: torch.device) -> bool:
    """Whether `flag` holds here or on another rank of `group`."""
    if group is None:
        return flag
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count, group=group)
    return bool(count)


@torch.no_grad()
def decode_steps(
    model: Any,
    drafts: Sequence[Draft],
    sampling: Sampling,
    device: torch.device,
    *,
    end_ids: Collection[int] = (),
    banned: Sequence[int] = (),
    window: int | None = None,
    in_step_with: dist.ProcessGroup | None = None,
) -> Iterator[list[Draft]]:
    """In each step, add a token to every unfinished draft, and yield those drafts. End tokens are not added.

    A draft that outgrows `window` continues from the last half window of its context. If FSDP or ZeRO-3 shards the
    model, give its process group as `in_step_with`, so that all its ranks run the same number of forward passes.
    """
    live: list[Draft] = []
    stepper, tokens = Stepper(model, device, window, may_capture=in_step_with is None), None
    ban = torch.tensor(banned, dtype=torch.int64, device=device)
    while True:
        before, live = live, [d for d in drafts if not d.done and len(d.new) < sampling.max_new_tokens]
        if not anyone(bool(live), in_step_with, device):
            return
        if not live:
            model(torch.zeros(1, 1, dtype=torch.int64, device=device), select=LAST)
            continue
        if window:
            for draft in live:
                if (length := len(draft.prompt) + len(draft.new)) - draft.forgotten > window:
                    draft.forgotten, tokens = length - max(1, window // 2), None
        kept = None
        if len(live) < len(before):
            kept = torch.tensor([before.index(draft) for draft in live], device=device)
        if tokens is None:
            contexts = [draft.context for draft in live]
            tokens = padded(contexts, 0, device, left=True)
            pad_counts = [tokens.shape[1] - len(context) for context in contexts]
            padding = torch.tensor(pad_counts, device=device) if any(pad_counts) else None
            stepper.restart(KVCache(model.config.layers, padding), kept)
        elif kept is not None:
            stepper.select(kept)
            tokens = tokens[kept]
        if tokens.shape[1] > _PREFILL_TOKENS:
            stepper.prefill(tokens[:, :_PREFILL_TOKENS])
            tokens = tokens[:, _PREFILL_TOKENS:]
            continue
        longest = max(len(draft.prompt) + len(draft.new) - draft.forgotten for draft in live)
        remaining = sampling.max_new_tokens - min(len(draft.new) for draft in live)
        logits = stepper.step(tokens, longest, remaining).float().index_fill_(1, ban, -math.inf)
        if sampling.repetition_penalty != 1:
            seen = padded([draft.prompt + draft.new for draft in live], None, device)
            penalize_repeats_(logits, seen, sampling.repetition_penalty)
        tokens = choose(logits, [mpu.make_key(d.key, len(d.new)) for d in live], sampling).unsqueeze(1)
        if mpu.get_model_parallel_world_size() > 1:  # Ranks that disagreed once would hang or write nonsense.
            dist.broadcast(tokens, mpu.get_model_parallel_src_rank(), group=mpu.get_model_parallel_group())
        for draft, (token,) in zip(live, tokens.tolist(), strict=True):
            if token < 0:
                raise RunFailed("The model's logits are not finite. If it runs in fp16, try bf16 or fp32.")
            draft.done = token in end_ids
            draft.new += [] if draft.done else [token]
        yield live
