"""Mixtures of experts, with two for each token. Each sequence is routed on its own, so the batch does not matter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._cache import LayerCache
from megalm.nn._dropout import Site, hidden_dropout
from megalm.nn._feed_forward import activate
from megalm.nn._sublayer import Sublayer
from megalm.nn._view import View

_SURE_SECOND = 0.2
_CAPACITY_FACTORS = {True: 1.25, False: 2.0}  # In training, and else.
_LEAST_CAPACITY = 4


class Routing:
    """Where the tokens of one pass go. `scores` are the router's [batch, seq, experts].

    It notes each sequence's balance loss under `name`.
    """

    def __init__(
        self, scores: Tensor, view: View, keys: Tensor | None, name: str, site: int, training: bool
    ) -> None:
        batch, length, experts = scores.shape
        real = torch.ones_like(scores[..., 0], dtype=torch.bool) if view.real is None else view.real
        probabilities = scores.float().softmax(-1)
        weights, choices = probabilities.topk(2)  # [batch, seq, 2]
        weights = weights / weights.sum(-1, keepdim=True)
        wanted = torch.stack([real, real], -1)
        if keys is not None:
            draws = mpu.keyed_uniform(mpu.index_keys(mpu.fold_keys(keys, site), length))
            wanted = torch.stack([real, real & (draws < weights[..., 1] / _SURE_SECOND)], -1)
        claims = (choices.unsqueeze(-1) == torch.arange(experts, device=scores.device)) & wanted.unsqueeze(-1)
        tokens = real.sum(1).clamp(min=1)
        shares = claims[:, :, 0].sum(1) * (probabilities * real.unsqueeze(-1)).sum(1)
        view.note("balance", name, experts * shares.sum(1) / tokens**2)

        factor = _CAPACITY_FACTORS[training] / experts
        room = length if view.dropless else min(length, max(_LEAST_CAPACITY, int(factor * length + 1e-6)))
        capacity = (factor * tokens.double() + 1e-6).long().clamp(min=_LEAST_CAPACITY).view(-1, 1, 1)
        queue = claims.transpose(1, 2).flatten(1, 2).cumsum(1)  # All first choices, and then the second.
        places = (
            queue.unflatten(1, (2, length)).transpose(1, 2).gather(3, choices.unsqueeze(-1)).squeeze(-1) - 1
        )
        taken = wanted if view.dropless else wanted & (places < capacity)
        slots = (choices * batch + torch.arange(batch, device=scores.device).view(-1, 1, 1)) * room + places
        self._shape = (experts, batch * room)
        self._slots = slots.where(taken, experts * batch * room)  # One more slot takes what is dropped.
        self._weights = weights * taken

    def send(self, x: Tensor) -> Tensor:
        """From [batch, seq, features] to [experts, slots, features]."""
        table = x.new_zeros(self._shape[0] * self._shape[1] + 1, x.shape[-1])
        table = table.index_put((self._slots,), x.unsqueeze(2).expand(-1, -1, 2, -1))
        return table[:-1].unflatten(0, self._shape)

    def fetch(self, results: Tensor) -> Tensor:
        """From [experts, slots, features] to [batch, seq, 2, features]."""
        return F.pad(results.flatten(0, 1), (0, 0, 0, 1))[self._slots]

    def weigh(self, fetched: Tensor) -> Tensor:
        return (fetched * self._weights.unsqueeze(-1).to(fetched.dtype)).sum(2)

    def drop(self, inner: Tensor, rate: float, keys: Tensor | None, site: int, split: bool = False) -> Tensor:
        """Dropout of [experts, slots, features], by the token that is in each slot."""
        if keys is None or not rate:
            return inner
        ones = inner.new_ones(*self._slots.shape[:2], inner.shape[-1])
        return inner * self.send(hidden_dropout(ones, rate, keys, site, split=split))


class Experts(Sublayer):
    """In place of a feed-forward layer. Each rank of a tensor group has a share of every expert."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.count, self.activation, self.rate = config.experts, config.activation, config.activation_rate
        self.router = nn.Linear(config.hidden, config.experts, bias=False)
        self.up = self._matrices(config, ("gate", "up") if config.gated else ("up",))
        self.down = self._matrices(config, ("output",))  # Transposed, so that it splits by rows too.

    @staticmethod
    def _matrices(config: ModelConfig, kinds: tuple[str, ...]) -> mpu.ColumnParallelLinear:
        parts = {f"experts.{n}.{kind}": config.expert_hidden for n in range(config.experts) for kind in kinds}
        return mpu.ColumnParallelLinear(
            config.hidden, sum(parts.values()), False, gather_output=False, parts=parts
        )

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        routing = Routing(self.router(x), view, keys, "feed_forward", Site.ROUTING, self.training)
        up, down = (linear.weight.unflatten(0, (self.count, -1)) for linear in (self.up, self.down))
        inner = activate(
            routing.send(mpu.copy_to_model_parallel_region(x)) @ up.transpose(1, 2), self.activation
        )
        inner = routing.drop(self._plugged(inner, view), self.rate, keys, Site.ACTIVATION, split=True)
        return routing.weigh(mpu.reduce_from_model_parallel_region(routing.fetch(inner @ down)))
