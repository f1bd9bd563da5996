"""The router of an MoE layer: which experts each token goes to, and what the balancing losses need to know."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.context import LayerContext
from megalm.nn.dropout import RngStream, token_keys
from megalm.nn.projections import ReplicatedLinear

_SECOND_CHOICE_THRESHOLD = 0.2  # In training, a second choice with a lower weight is dropped at random.
_EVALUATION_CAPACITY_FACTOR = 2.0
_LEAST_CAPACITY = 4


class Routes(NamedTuple):
    """Each token's experts, all as [batch, seq, top_k]. A choice that is not `kept` adds nothing to the output."""

    choices: Tensor
    weights: Tensor
    kept: Tensor | None = None


class Router(ReplicatedLinear):
    """Maps hidden states [batch, seq, hidden] to `Routes`. Its scores are always fp32.

    `megalm.tasks.expert_balance` updates its two buffers after each step. `last_loads` counts each expert's tokens in
    the last step's global batch, and `choice_bias` is added to the scores for choosing the experts.
    """

    last_loads: Tensor
    choice_bias: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.hidden, config.experts, config.expert_bias)
        self.config = config
        self.balance = "sequence" if config.capacity_factor else "global"  # A run sets it to `loss.balance`.
        self.reset_buffers(self.weight.device)

    def reset_buffers(self, device: torch.device | str) -> None:
        zeros = torch.zeros(self.config.experts, dtype=torch.float32, device=device)
        self.register_buffer("last_loads", zeros.long(), persistent=False)
        self.register_buffer("choice_bias", zeros if self.config.balance_bias else None)

    def forward(self, x: Tensor, ctx: LayerContext) -> Routes:  # type: ignore[override]
        config, is_token = self.config, _is_token(x, ctx)
        wide = torch.promote_types(x.dtype, torch.float32)
        logits = mpu.linear(x, self.weight, self.bias, out_dtype=wide)  # [batch, seq, experts]
        scores = logits.softmax(-1) if config.router_scores == "softmax" else logits.sigmoid()
        if config.capacity_factor:
            routes = route_with_capacity(
                scores, ctx, RngStream.ROUTING, config.capacity_factor, self.training
            )
        else:
            choices = self.choose(scores.detach())
            weights = scores.gather(-1, choices)
            if config.normalize_top_k:
                weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
            # Nothing reads the output at the padding, unless it becomes Transformer-XL's memory.
            skips_padding = ctx.routing.is_token is not None and not config.memory
            kept = is_token.unsqueeze(-1).expand_as(choices) if skips_padding else None
            routes = Routes(choices, weights * config.router_scale, kept)
        if ctx.aux is not None:
            self._report(logits, scores, routes, is_token, ctx)
        return routes

    def choose(self, scores: Tensor) -> Tensor:
        """The experts [batch, seq, top_k] that have the best `scores`, with any bias and groups."""
        config = self.config
        if self.choice_bias is not None:
            scores = scores + self.choice_bias
        if config.top_groups < config.expert_groups:
            by_group = scores.unflatten(-1, (config.expert_groups, -1))
            best_groups = by_group.topk(2).values.sum(-1).topk(config.top_groups).indices
            is_left_out = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter(-1, best_groups, False)
            scores = by_group.masked_fill(is_left_out.unsqueeze(-1), -math.inf).flatten(-2)
        return scores.topk(config.top_k).indices

    def _report(
        self, logits: Tensor, scores: Tensor, routes: Routes, is_token: Tensor, ctx: LayerContext
    ) -> None:
        """Report the losses of each sequence [batch], and the statistics that `RouterStatistics` describes."""
        assert ctx.aux is not None
        config, wanted = self.config, ctx.aux.kinds
        probabilities = scores if config.router_scores == "softmax" else scores / scores.sum(-1, keepdim=True)
        loads = _loads(routes.choices, is_token, config.experts)
        if "balance" in wanted and self.balance != "none":
            if config.capacity_factor:
                loss = first_choice_loss(probabilities, routes, ctx)
            elif self.balance == "global":  # Before the first step, the loads count as even.
                loss = _balance_loss(probabilities, self.last_loads + (self.last_loads.sum() == 0), ctx)
            else:
                whole = loads if ctx.sharding.context == 1 else _over_context_ranks(loads)
                loss = _balance_loss(probabilities, whole, ctx)
            ctx.report("balance", "feed_forward", loss)
        if "router_z" in wanted:
            ctx.report("router_z", "feed_forward", _mean_by_row(logits.logsumexp(-1).square(), ctx))
        if "router_statistics" in wanted:
            entropy = (torch.special.entr(probabilities.detach()).sum(-1) * is_token).sum(1)
            dropped = torch.zeros_like(entropy)
            if config.capacity_factor and routes.kept is not None:
                dropped = (~routes.kept & is_token.unsqueeze(-1)).sum((1, 2)).to(entropy.dtype)
            table = torch.cat([loads.to(entropy.dtype), torch.stack([entropy, dropped], 1)], 1)
            ctx.report("router_statistics", "feed_forward", table)


class RouterStatistics(NamedTuple):
    """The columns of the aux output "router_statistics", which are sums over tokens."""

    loads: Tensor
    entropy: Tensor
    dropped: Tensor

    @classmethod
    def of(cls, table: Tensor) -> "RouterStatistics":
        return cls(table[..., :-2], table[..., -2], table[..., -1])


def _is_token(like: Tensor, ctx: LayerContext) -> Tensor:
    """False at the padding of this rank's context shard [batch, seq]."""
    if ctx.routing.is_token is None:
        return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    return ctx.sharding.context_shard(ctx.routing.is_token)


def _loads(choices: Tensor, is_token: Tensor, experts: int) -> Tensor:
    """How many of each sequence's tokens chose each expert, as [batch, experts]."""
    counted = is_token.unsqueeze(-1).expand_as(choices).flatten(1).long()
    return counted.new_zeros(len(choices), experts).scatter_add(1, choices.flatten(1), counted)


@torch.library.custom_op("megalm::sum_over_context_ranks", mutates_args=())
def _over_context_ranks(counts: Tensor) -> Tensor:
    dist.all_reduce(total := counts.clone(), group=mpu.get_context_parallel_group())
    return total


_over_context_ranks.register_fake(lambda counts: torch.empty_like(counts))


def _mean_by_row(values: Tensor, ctx: LayerContext) -> Tensor:
    """This context rank's part of each sequence's mean of `values` [batch, seq], leaving out the padding."""
    if (is_token := ctx.routing.is_token) is None:
        return values.mean(1) / ctx.sharding.context
    return (values * _is_token(values, ctx)).sum(1) / is_token.sum(1).clamp(min=1)


def _balance_loss(probabilities: Tensor, loads: Tensor, ctx: LayerContext) -> Tensor:
    """Switch Transformer's loss for each sequence. It is 1 if the `loads` [batch, experts] or [experts] are even."""
    shares = loads / loads.sum(-1, keepdim=True).clamp(min=1)
    return probabilities.shape[-1] * _mean_by_row((probabilities * shares.unsqueeze(-2)).sum(-1), ctx)


def route_with_capacity(
    probabilities: Tensor, ctx: LayerContext, stream: int, factor: float, training: bool
) -> Routes:
    """GShard's top-2 routing. Each sequence has its own capacity, so the way the batch is split does not matter."""
    (_, length, experts), is_token = probabilities.shape, _is_token(probabilities, ctx)
    weights, choices = probabilities.topk(2)
    weights = weights / weights.sum(-1, keepdim=True)
    wants_second = is_token
    if ctx.keys is not None:
        draws = mpu.keyed_uniform(token_keys(ctx.keys, stream, length))
        wants_second = is_token & (draws < weights[..., 1] / _SECOND_CHOICE_THRESHOLD)
    wanted = torch.stack([is_token, wants_second], -1)
    if ctx.routing.dropless:
        return Routes(choices, weights, wanted)

    # Each expert queues all first choices of a sequence, and then the second choices.
    one_hot = choices.unsqueeze(-1) == torch.arange(experts, device=choices.device)
    claims = one_hot & wanted.unsqueeze(-1)  # [batch, seq, 2, experts]
    queued = claims.transpose(1, 2).flatten(1, 2).cumsum(1).unflatten(1, (2, length)).transpose(1, 2)
    queue_positions = queued.gather(3, choices.unsqueeze(-1)).squeeze(-1) - 1
    factor = factor if training else max(factor, _EVALUATION_CAPACITY_FACTOR)
    capacity = (factor / experts * is_token.sum(1).double() + 1e-6).long().clamp(min=_LEAST_CAPACITY)
    return Routes(choices, weights, wanted & (queue_positions < capacity.view(-1, 1, 1)))


def first_choice_loss(probabilities: Tensor, routes: Routes, ctx: LayerContext) -> Tensor:
    """The balancing loss that goes with `route_with_capacity`, which counts only each token's first choice."""
    loads = _loads(routes.choices[..., :1], _is_token(probabilities, ctx), probabilities.shape[-1])
    return _balance_loss(probabilities, loads, ctx)


def routers(model: nn.Module) -> dict[str, Router]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Router)}
