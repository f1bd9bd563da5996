"""Choosing the next token from its logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mpu
from megalm.runtime.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """How to continue a prompt. The steps come in transformers' order.

    repetition_penalty: divides the positive logits of tokens that the text has, and multiplies the negative.
    temperature: divides all logits. 0 is `greedy`.
    top_k: keep so many of the likeliest tokens. 0 keeps all.
    top_p: keep the fewest that hold this much of the probability. 0 and 1 keep all.
    seed: with a prompt's number, it decides the draws, whatever the batch and the layout. None is a new one.
    stop: the text ends before the first of these.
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
        for name, kind, most in (
            ("max_new_tokens", int, math.inf),
            ("top_k", int, math.inf),
            ("temperature", int | float, 1e30),
            ("top_p", int | float, 1),
            ("repetition_penalty", int | float, 1e30),
        ):
            if not isinstance(value := getattr(self, name), kind) or not 0 <= value <= most:
                wanted = "a whole number from 0" if kind is int else f"a number from 0{' to 1' * (most == 1)}"
                raise UserError(f"{name} is {value!r}, but it must be {wanted}.")
        if not self.repetition_penalty:
            raise UserError("repetition_penalty is 0, but it must be above 0. 1 turns it off.")
        if not all(self.stop):
            raise UserError("A stop string is empty, which would end every text before it began.")

    @property
    def draws(self) -> bool:
        return not self.greedy and self.temperature > 0


def published_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Sampling` that a generation_config.json sets."""
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty")
    return {name: generation[name] for name in names if generation.get(name) is not None}


def resolve_sampling(settings: Mapping[str, Any], generation: Mapping[str, Any]) -> Sampling:
    """`settings` over a generation config's. Its `do_sample: false` holds unless they ask for sampling."""
    asks_for_sampling = {"temperature", "top_k", "top_p"} & settings.keys()
    greedy = generation.get("do_sample") is False and not asks_for_sampling
    return Sampling(**{"greedy": greedy, **published_settings(generation), **settings})


def penalize_repeats_(logits: Tensor, seen: Tensor, penalty: float) -> None:
    """`seen` [rows, any] are ids, which may repeat."""
    old = logits.gather(1, seen)
    logits.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))


def choose(logits: Tensor, keys: Sequence[int], sampling: Sampling) -> Tensor:
    """A token for each row of `logits` [rows, vocab], drawn by that row's key. -1 where they are not finite."""
    if sampling.draws:
        logits = _truncated(
            (logits - logits.amax(1, keepdim=True)) / max(sampling.temperature, 1e-30), sampling
        )
        # Gumbel's trick: a last-digit difference between layouts almost never changes its winner.
        draws = mpu.keyed_uniform(mpu.index_keys(torch.tensor(keys, device=logits.device), logits.shape[1]))
        logits = logits - (-draws.log()).log()
    best, tokens = logits.max(1)
    return tokens.where(best.isfinite(), -1)


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if 0 < sampling.top_p < 1:
        ordered, order = logits.softmax(1).sort(dim=1, descending=True, stable=True)
        beyond = ordered.cumsum(1) - ordered >= max(sampling.top_p, 1e-30)
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
    return logits
