"""Mixtures of experts, with two for each token. Each sequence is routed on its own, so the batch does not matter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.dropout import Site, hidden_dropout
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View
from megalm.nn.mlp import activate
from megalm.nn.sublayer import Sublayer

_SURE_SECOND = 0.2
_CAPACITY_FACTORS = {True: 1.25, False: 2.0}  # In training, and else.
_LEAST_CAPACITY = 4


def expert_room(length: int, experts: int, training: bool) -> int:
    """The most tokens that one expert takes of a sequence."""
    return min(length, max(_LEAST_CAPACITY, int(_CAPACITY_FACTORS[training] / experts * length + 1e-6)))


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
        rows, longest = view.expert_shape or (batch, length)
        room = longest if view.dropless else expert_room(longest, experts, training)
        capacity = (factor * tokens.double() + 1e-6).long().clamp(min=_LEAST_CAPACITY).view(-1, 1, 1)
        queue = claims.transpose(1, 2).flatten(1, 2).cumsum(1)  # All first choices, and then the second.
        places = (
            queue.unflatten(1, (2, length)).transpose(1, 2).gather(3, choices.unsqueeze(-1)).squeeze(-1) - 1
        )
        taken = wanted if view.dropless else wanted & (places < capacity)
        slots = (choices * rows + torch.arange(batch, device=scores.device).view(-1, 1, 1)) * room + places
        self._shape = (experts, rows * room)
        self._slots = slots.where(taken, experts * rows * room)  # One more slot takes what is dropped.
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

    def kept(self, inner: Tensor, rate: float, keys: Tensor, site: int, split: bool = False) -> Tensor:
        """The factors [experts, slots, features] of a dropout of `inner`, by the token that is in each slot."""
        ones = inner.new_ones(*self._slots.shape[:2], inner.shape[-1])
        return self.send(hidden_dropout(ones, rate, keys, site, split=split))


class Experts(Sublayer):
    """In place of a feed-forward layer. Each rank of a tensor group has a share of every expert that it holds."""

    takes_stretches = False  # Routing ranks the tokens of a whole sequence.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.activation, self.rate = config, config.activation, config.activation_rate
        self.router = nn.Linear(config.hidden, config.experts, bias=False)
        self._hold(range(config.experts))

    def _hold(self, numbers: range) -> None:
        def matrices(*kinds: str) -> mpu.ColumnParallelLinear:
            parts = {f"experts.{n}.{kind}": self.config.expert_hidden for n in numbers for kind in kinds}
            return mpu.ColumnParallelLinear(
                self.config.hidden, sum(parts.values()), False, gather_output=False, parts=parts
            )

        self.count = len(numbers)
        self.up = matrices("gate", "up") if self.config.gated else matrices("up")
        self.down = matrices("output")  # Transposed, so that it splits by rows too.

    def keep_own(self) -> None:
        """Leave the others to the rest of the expert group. It is for a model on the meta device."""
        count = mpu.divide(self.config.experts, mpu.get_expert_parallel_world_size())
        trained = {name: getattr(self, name).weight.requires_grad for name in ("up", "down")}
        with torch.device("meta"):
            self._hold(range(first := mpu.get_expert_parallel_rank() * count, first + count))
        for name, wanted in trained.items():
            getattr(self, name).requires_grad_(wanted)
            mpu.set_placement(self, f"{name}.weight", expert=True)

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        routing = Routing(self.router(x), view, keys, "feed_forward", Site.ROUTING, self.training)
        up, down = (
            linear.weight.to(x.dtype).unflatten(0, (self.count, -1)) for linear in (self.up, self.down)
        )
        sent = self._to_owners(routing.send(mpu.copy_to_model_parallel_region(x)))
        raised, kept = self._multiply(sent, up), None
        if keys is not None and self.rate:
            like = raised[..., : down.shape[1]]
            kept = self._to_owners(routing.kept(like, self.rate, keys, Site.ACTIVATION, split=True))

        def finish(raised: Tensor) -> Tensor:
            inner = self._plugged(activate(raised, self.activation), view)
            return self._multiply(inner if kept is None else inner * kept, down.transpose(1, 2))

        results = self._to_senders(self._redone(finish, raised))
        return routing.weigh(mpu.reduce_from_model_parallel_region(routing.fetch(results)))

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each expert's tokens [experts, slots, inputs] through its weight [experts, outputs, inputs]."""
        if not (self.up.fp8 and self.training):
            return x @ weights.transpose(1, 2)
        return torch.stack(
            [mpu.linear(own, weight, fp8=True) for own, weight in zip(x, weights, strict=True)]
        )

    def _to_owners(self, table: Tensor) -> Tensor:
        """From [experts, slots, features] to [own experts, all ranks' slots, features]."""
        if self.count == self.config.experts:
            return table
        return mpu.expert_all_to_all(table.unflatten(0, (-1, self.count))).transpose(0, 1).flatten(1, 2)

    def _to_senders(self, table: Tensor) -> Tensor:
        if self.count == self.config.experts:
            return table
        ranks = self.config.experts // self.count
        return mpu.expert_all_to_all(table.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)
