"""Choosing the next token from its logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mpu
from megalm.runtime.errors import UserError

# The numeric settings, which a generation_config.json may also hold: each one's type, maximum and description.
_RANGES: dict[str, tuple[Any, float, str]] = {
    "max_new_tokens": (int, math.inf, "a whole number from 0"),
    "top_k": (int, math.inf, "a whole number from 0"),
    "temperature": (int | float, 1e30, "a number from 0"),
    "top_p": (int | float, 1, "a number from 0 to 1"),
    "repetition_penalty": (int | float, 1e30, "a number from 0"),
}


@dataclass(frozen=True)
class Sampling:
    """The settings for generating text. They are applied in the same order as in transformers.

    repetition_penalty: divides the positive logits of tokens already in the text, and multiplies the negative ones.
    temperature: divides all logits. 0 means `greedy`.
    top_k: keep this many of the likeliest tokens. 0 keeps all.
    top_p: keep the fewest tokens that hold this much probability (nucleus sampling). 0 and 1 keep all.
    seed: with a prompt's index, it fixes the samples for any batch size and layout. None picks a new seed.
    stop: the text ends before the first of these strings.
    """

    max_new_tokens: int = 100
    greedy: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name, (kind, largest, wanted) in _RANGES.items():
            if not isinstance(value := getattr(self, name), kind) or not 0 <= value <= largest:
                raise UserError(f"{name} is {value!r}, but it must be {wanted}.")
        if not self.repetition_penalty:
            raise UserError("repetition_penalty is 0, but it must be above 0. 1 turns it off.")
        if not all(self.stop):
            raise UserError("A stop string is empty, which would end every text before it began.")

    @property
    def draws(self) -> bool:
        return not self.greedy and self.temperature > 0


def resolve_sampling(settings: Mapping[str, Any], generation: Mapping[str, Any]) -> Sampling:
    """Apply `settings` over a generation_config.json. Its `do_sample: false` holds unless they ask for sampling."""
    published = {name: generation[name] for name in _RANGES if generation.get(name) is not None}
    asks_for_sampling = {"temperature", "top_k", "top_p"} & settings.keys()
    greedy = generation.get("do_sample") is False and not asks_for_sampling
    return Sampling(**{"greedy": greedy, **published, **settings})


def penalize_repeats_(logits: Tensor, seen: Tensor, penalty: float) -> None:
    """Apply the repetition penalty in place. `seen` [rows, any] holds token ids, which may repeat."""
    old = logits.gather(1, seen)
    logits.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))


def choose(logits: Tensor, keys: Sequence[int], sampling: Sampling) -> Tensor:
    """Pick a token for each row of `logits` [rows, vocab], using that row's RNG key. Non-finite rows give -1."""
    if sampling.draws:
        scaled = (logits - logits.amax(1, keepdim=True)) / max(sampling.temperature, 1e-30)
        logits = _truncated(scaled, sampling)
        # The Gumbel-max trick: a rounding difference between layouts almost never changes its winner.
        draws = mpu.keyed_uniform(mpu.index_keys(torch.tensor(keys, device=logits.device), logits.shape[1]))
        logits = logits - (-draws.log()).log()
    best, tokens = logits.max(1)
    return tokens.where(best.isfinite(), -1)


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply top-k and then top-p, by setting the other logits to -inf."""
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if 0 < sampling.top_p < 1:
        ordered, order = logits.softmax(1).sort(dim=1, descending=True, stable=True)
        beyond = ordered.cumsum(1) - ordered >= max(sampling.top_p, 1e-30)
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
    return logits
