"""The mixture of experts (MoE): a router, the routed experts, and any shared experts."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.block import LayerSpec
from megalm.nn.context import LayerContext
from megalm.nn.dispatch import RunExperts, through_expert_ranks, through_experts
from megalm.nn.dropout import RngStream, token_keys
from megalm.nn.initializers import ZEROS, ByRole, initialize_with
from megalm.nn.mlp import MLP, activate
from megalm.nn.projections import ReplicatedLinear, ShardedTensor
from megalm.nn.routing import Router
from megalm.nn.sublayer import Sublayer


class Experts(nn.Module):
    """The MLPs of the experts `numbers`, fused into two parameters. Each tensor rank has a shard of every expert.

    They are saved one by one, as N.gate, N.up and N.output. The last is stored transposed, as [inner, hidden].
    """

    def __init__(self, config: ModelConfig, numbers: range) -> None:
        super().__init__()
        self.config, self.dropout_p = config, config.activation_dropout_p
        self.uses_per_token = config.top_k / config.experts

        def fused(matrices: tuple[str, ...], role: ByRole, bias: bool) -> mpu.ColumnParallelLinear:
            parts = {f"{number}.{matrix}": config.expert_hidden for number in numbers for matrix in matrices}
            linear = mpu.ColumnParallelLinear(
                config.hidden, sum(parts.values()), bias, gather_output=False, parts=parts
            )
            return initialize_with(linear, weight=role, bias=ZEROS)

        self.up = fused(("gate", "up") if config.gated else ("up",), ByRole("input"), config.expert_bias)
        self.down = fused(("output",), ByRole("output", transposed=True), False)
        self.down_bias = None
        if config.expert_bias:
            self.down_bias = ShardedTensor(
                {f"{n}.output": config.hidden for n in numbers}, ZEROS, name="bias"
            )

    def forward(
        self,
        rows: Tensor,
        ends: Tensor,
        weights: Tensor,
        keys: Tensor | None,
        *,
        recomputed: Callable[..., Tensor],
        edit_inner: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Run the experts on `rows`, which are sorted by expert. The result still needs a tensor all-reduce."""
        config, tensor_rank = self.config, mpu.get_model_parallel_rank()

        def of_each_row(bias: Tensor) -> Tensor:
            numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
            return F.embedding(torch.searchsorted(ends, numbers, right=True), bias.view(len(ends), -1))

        def activate_and_project(up: Tensor, weights: Tensor) -> Tensor:
            inner = edit_inner(activate(up, config))
            if keys is not None:
                inner = mpu.keyed_dropout(inner, self.dropout_p, keys, tensor_rank * inner.shape[1])
            # Weighting the inner features, and not the wider results, leaves less to save for the backward pass.
            return mpu.grouped_linear(inner * weights, self.down.weight, ends, transposed=True)

        up = mpu.grouped_linear(rows, self.up.weight, ends)
        if self.up.bias is not None:
            up = up + of_each_row(self.up.bias).to(up.dtype)
        results = recomputed(activate_and_project, up, weights)
        if self.down_bias is None:
            return results
        # Each tensor rank adds its own features of the bias.
        bias = of_each_row(self.down_bias()).to(results.dtype) * weights
        before = tensor_rank * bias.shape[1]
        return results + F.pad(bias, (before, config.hidden - before - bias.shape[1]))


class MoE(Sublayer):
    """Takes the place of the MLP. It sorts the tokens by expert, and runs each projection as one grouped matmul."""

    aux_sums = {"balance": "sample", "router_z": "sample"}

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.config, self.dropout_p = config, config.activation_dropout_p
        self.router = Router(config)
        self.experts = Experts(config, range(config.experts))
        self.shared = MLP(config, spec, config.shared_size) if config.shared_experts else None
        self.shared_gate = ReplicatedLinear(config.hidden, 1, False) if config.shared_expert_gate else None
        self._is_expert_parallel = False

    def shard_experts(self) -> None:
        """Keep only this expert rank's experts. The model must still be on the meta device."""
        count = mpu.divide(self.config.experts, mpu.get_expert_parallel_world_size())
        first = mpu.get_expert_parallel_rank() * count
        is_trained = {name: parameter.requires_grad for name, parameter in self.experts.named_parameters()}
        with torch.device("meta"):
            self.experts = Experts(self.config, range(first, first + count))
        for name, trained in is_trained.items():
            self.experts.get_parameter(name).requires_grad_(trained)
            mpu.set_placement(self.experts, name, expert=True)
        self._is_expert_parallel, self.is_traceable = True, False

    def use_fp8(self) -> None:
        """torch has no grouped fp8 matmul with one scale for each tensor, so the routed experts stay in bf16."""
        if self.shared is not None:
            self.shared.use_fp8()

    def run_experts(self, ctx: LayerContext) -> RunExperts:
        """This rank's experts, with the layer's hooks and selective recomputation."""
        return partial(
            self.experts, recomputed=self.recomputed, edit_inner=lambda inner: self._before_output(inner, ctx)
        )

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        routes, keys = self.router(x, ctx), None
        if ctx.keys is not None and self.dropout_p:
            keys = token_keys(ctx.keys, RngStream.ACTIVATION, x.shape[1], ctx.sharding.context_rank)
        # Each tensor rank computes a part of every result, and so a part of the gradients of both inputs.
        routes = routes._replace(weights=mpu.copy_to_model_parallel_region(routes.weights))
        arguments = (
            self.run_experts(ctx),
            mpu.copy_to_model_parallel_region(x),
            routes,
            self.config.experts,
            keys,
        )
        if self._is_expert_parallel:
            y, shared = self._with_expert_ranks(partial(through_expert_ranks, *arguments), x, ctx)
        else:
            y, shared = through_experts(*arguments), None if self.shared is None else self.shared(x, ctx)
        y = mpu.reduce_from_model_parallel_region(y)
        if shared is None:
            return y
        return y + (shared if self.shared_gate is None else shared * self.shared_gate(x).sigmoid())

    def _with_expert_ranks(
        self, route: Callable[[Callable[[], object]], Tensor], x: Tensor, ctx: LayerContext
    ) -> tuple[Tensor, Tensor | None]:
        """Return the outputs of the routed experts and of the shared expert.

        The shared expert's first matmul overlaps the dispatch all-to-all, and its second the combine all-to-all.
        """
        if (shared := self.shared) is None:
            return route(lambda: None), None
        results: list[Tensor] = []
        y = route(lambda: results.append(shared.finish(results.pop(), ctx) if results else shared.up(x)))
        return y, results[0]


def experts_wait_for_host(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the model's grouped matmuls read their sizes on the host, which no CUDA graph can capture."""
    widths = [config.expert_hidden // mpu.get_model_parallel_world_size()] if config.experts else []
    widths += [config.adaptor_hidden] if config.adaptor_experts else []
    return bool(widths) and not mpu.has_grouped_kernel(device, dtype, config.hidden, *widths)
