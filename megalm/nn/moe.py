"""A top-2 mixture of experts (MoE) with a capacity limit.

Each sequence is routed on its own, so the result does not depend on how the batch is split.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.block import LayerSpec
from megalm.nn.context import LayerContext
from megalm.nn.dropout import RngStream, hidden_dropout
from megalm.nn.initializers import ByRole, initialize_with
from megalm.nn.mlp import activate
from megalm.nn.sublayer import Sublayer

_SECOND_CHOICE_THRESHOLD = 0.2  # In training, a second choice with a lower weight is dropped at random.
_TRAINING_CAPACITY_FACTOR = 1.25
_EVALUATION_CAPACITY_FACTOR = 2.0
_LEAST_CAPACITY = 4


def _capacity_per_token(experts: int, training: bool) -> float:
    return (_TRAINING_CAPACITY_FACTOR if training else _EVALUATION_CAPACITY_FACTOR) / experts


def expert_capacity(length: int, experts: int, training: bool) -> int:
    """The most tokens that one expert takes from a sequence of that length."""
    return min(length, max(_LEAST_CAPACITY, int(_capacity_per_token(experts, training) * length + 1e-6)))


class Routing:
    """Assigns each token of a pass to slots in its two experts, from the router's `logits` [batch, seq, experts].

    It reports each sequence's load-balancing loss as the aux output "balance", under `name`.
    """

    def __init__(self, logits: Tensor, ctx: LayerContext, name: str, stream: int, training: bool) -> None:
        batch, length, experts = logits.shape
        is_token, dropless, padded_shape = ctx.routing
        if is_token is None:
            is_token = torch.ones_like(logits[..., 0], dtype=torch.bool)
        probabilities = logits.float().softmax(-1)
        weights, choices = probabilities.topk(2)  # [batch, seq, 2]
        weights = weights / weights.sum(-1, keepdim=True)
        wants_second = is_token
        if ctx.keys is not None:
            draws = mpu.keyed_uniform(mpu.index_keys(mpu.fold_keys(ctx.keys, stream), length))
            wants_second = is_token & (draws < weights[..., 1] / _SECOND_CHOICE_THRESHOLD)
        wanted = torch.stack([is_token, wants_second], -1)
        one_hot = choices.unsqueeze(-1) == torch.arange(experts, device=logits.device)
        claims = one_hot & wanted.unsqueeze(-1)  # [batch, seq, 2, experts]

        tokens = is_token.sum(1).clamp(min=1)
        load, importance = claims[:, :, 0].sum(1), (probabilities * is_token.unsqueeze(-1)).sum(1)
        ctx.report("balance", name, experts * (load * importance).sum(1) / tokens**2)

        # Each expert queues all first choices of a sequence, and then the second choices.
        queued = claims.transpose(1, 2).flatten(1, 2).cumsum(1).unflatten(1, (2, length)).transpose(1, 2)
        queue_positions = queued.gather(3, choices.unsqueeze(-1)).squeeze(-1) - 1
        capacity = (_capacity_per_token(experts, training) * tokens.double() + 1e-6).long()
        capacity = capacity.clamp(min=_LEAST_CAPACITY).view(-1, 1, 1)
        accepted = wanted if dropless else wanted & (queue_positions < capacity)

        rows, longest = padded_shape or (batch, length)
        slots_per_row = longest if dropless else expert_capacity(longest, experts, training)
        row_numbers = torch.arange(batch, device=logits.device).view(-1, 1, 1)
        slots = (choices * rows + row_numbers) * slots_per_row + queue_positions
        self._shape = (experts, rows * slots_per_row)
        # A last slot takes the dropped tokens.
        self._slots = slots.where(accepted, experts * rows * slots_per_row)
        self._weights = weights * accepted

    def dispatch(self, x: Tensor) -> Tensor:
        """From tokens [batch, seq, features] to [experts, slots, features]."""
        table = x.new_zeros(self._shape[0] * self._shape[1] + 1, x.shape[-1])
        table = table.index_put((self._slots,), x.unsqueeze(2).expand(-1, -1, 2, -1))
        return table[:-1].unflatten(0, self._shape)

    def collect(self, results: Tensor) -> Tensor:
        """From [experts, slots, features] to each token's two results, [batch, seq, 2, features]."""
        return F.pad(results.flatten(0, 1), (0, 0, 0, 1))[self._slots]

    def combine(self, collected: Tensor) -> Tensor:
        return (collected * self._weights.unsqueeze(-1).to(collected.dtype)).sum(2)

    def dropout_factors(
        self, like: Tensor, p: float, keys: Tensor, stream: int, split: bool = False
    ) -> Tensor:
        """The dropout multipliers [experts, slots, features], keyed by the token that is in each slot."""
        ones = like.new_ones(*self._slots.shape[:2], like.shape[-1])
        return self.dispatch(hidden_dropout(ones, p, keys, stream, split=split))


class MoE(Sublayer):
    """Takes the place of the MLP. Each tensor rank has a shard of every expert that its expert rank holds."""

    aux_sums = {"balance": "sample"}

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.config, self.activation, self.dropout_p = config, config.activation, config.activation_dropout_p
        self.router = initialize_with(
            nn.Linear(config.hidden, config.experts, bias=False), weight=ByRole("input")
        )
        self._build_experts(range(config.experts))

    def _build_experts(self, numbers: range) -> None:
        config = self.config

        def fused(matrices: tuple[str, ...], role: ByRole) -> mpu.ColumnParallelLinear:
            parts = {f"experts.{n}.{matrix}": config.expert_hidden for n in numbers for matrix in matrices}
            linear = mpu.ColumnParallelLinear(
                config.hidden, sum(parts.values()), False, gather_output=False, parts=parts
            )
            vars(linear)["uses_per_token"] = 2 / config.experts
            return initialize_with(linear, weight=role)

        self.local_experts = len(numbers)
        self.up = fused(("gate", "up") if config.gated else ("up",), ByRole("input"))
        # So that it is sharded by rows too.
        self.down = fused(("output",), ByRole("output", transposed=True))

    def shard_experts(self) -> None:
        """Keep only this expert rank's experts. The model must still be on the meta device."""
        count = mpu.divide(self.config.experts, mpu.get_expert_parallel_world_size())
        first = mpu.get_expert_parallel_rank() * count
        is_trained = {name: getattr(self, name).weight.requires_grad for name in ("up", "down")}
        with torch.device("meta"):
            self._build_experts(range(first, first + count))
        for name, trained in is_trained.items():
            getattr(self, name).requires_grad_(trained)
            mpu.set_placement(self, f"{name}.weight", expert=True)

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        routing = Routing(self.router(x), ctx, "feed_forward", RngStream.ROUTING, self.training)
        up_weight, down_weight = (
            linear.weight.to(x.dtype).unflatten(0, (self.local_experts, -1))
            for linear in (self.up, self.down)
        )
        dispatched = self._to_experts(routing.dispatch(mpu.copy_to_model_parallel_region(x)))
        up, factors = self._batched_matmul(dispatched, up_weight), None
        if ctx.keys is not None and self.dropout_p:
            like_inner = up[..., : down_weight.shape[1]]
            factors = routing.dropout_factors(
                like_inner, self.dropout_p, ctx.keys, RngStream.ACTIVATION, True
            )
            factors = self._to_experts(factors)

        def activate_and_project(up: Tensor) -> Tensor:
            inner = self._before_output(activate(up, self.activation), ctx)
            return self._batched_matmul(
                inner if factors is None else inner * factors, down_weight.transpose(1, 2)
            )

        results = self._from_experts(self.recomputed(activate_and_project, up))
        return routing.combine(mpu.reduce_from_model_parallel_region(routing.collect(results)))

    def _batched_matmul(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each expert's tokens [experts, slots, inputs] times its weight [experts, outputs, inputs]."""
        if not (self.up.fp8 and self.training):
            return x @ weights.transpose(1, 2)
        return torch.stack(
            [mpu.linear(own, weight, fp8=True) for own, weight in zip(x, weights, strict=True)]
        )

    def _to_experts(self, table: Tensor) -> Tensor:
        """The all-to-all from [experts, slots, features] to [local experts, all ranks' slots, features]."""
        if self.local_experts == self.config.experts:
            return table
        return (
            mpu.expert_all_to_all(table.unflatten(0, (-1, self.local_experts))).transpose(0, 1).flatten(1, 2)
        )

    def _from_experts(self, table: Tensor) -> Tensor:
        if self.local_experts == self.config.experts:
            return table
        ranks = self.config.experts // self.local_experts
        return mpu.expert_all_to_all(table.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)
