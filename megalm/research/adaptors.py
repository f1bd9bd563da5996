"""Adaptors (Houlsby et al. 2019): small bottleneck networks on a sublayer's output. No tensor rank shards them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models import Converter, Decoder, Stack, StackHook
from megalm.models.stack import shared_numbers
from megalm.nn import LayerContext, RngStream, hidden_dropout
from megalm.nn.dispatch import through_experts
from megalm.nn.dropout import token_keys
from megalm.nn.initializers import Normal, initialize_all_with
from megalm.nn.mlp import ACTIVATIONS
from megalm.nn.routing import first_choice_loss, route_with_capacity
from megalm.nn.sublayer import SublayerHook

_CAPACITY_FACTOR = 1.25


class AddAdaptors(Converter):
    """The adaptors lie outside the blocks, because layers may share them and FSDP shards each block separately."""

    keys = ("model.adaptors",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.unsupported = {
            "deepspeed.recompute": "it would lose the gradients of modules outside the blocks"
        }
        if config.adaptor_experts:
            self.keys = ("model.adaptor_experts",)
            self.unsupported["parallel.context"] = "routing ranks the tokens of a whole sequence"

    def convert(self, model: Decoder) -> None:
        for stack in model.stacks():
            if self.config.adaptors == "final":
                stack.adaptor_layers = nn.ModuleDict({"final": Adaptor(stack.stack_config, "final")})
                stack.hooks.append(_FinalAdaptor(stack.adaptor_layers["final"]))
            else:
                self._add_to_sublayers(stack)

    def _add_to_sublayers(self, stack: Stack) -> None:
        config, blocks = stack.stack_config, stack.own_blocks()
        numbers = shared_numbers(config.adaptor_tying, config.layers)
        stack.adaptor_layers = by_sublayer = nn.ModuleDict()
        stack.hooks.append(_TellLayer())
        for name in blocks[0].sublayers() if config.adaptors == "deep" else ["feed_forward"]:
            adaptors = [Adaptor(config, name) for _ in set(numbers)]
            by_sublayer[name] = nn.ModuleList(adaptors)
            for number, adaptor in enumerate(adaptors):
                stack.layer_modules.append(
                    (adaptor, {layer for layer, used in enumerate(numbers) if used == number})
                )
            for block in blocks:
                block.sublayers()[name].add_hook(_LayerAdaptors([adaptors[number] for number in numbers]))


class _Matrix(nn.Module):
    """Gives [outputs, inputs]: a parameter, or a sum of n Kronecker products of [n, n] and [outputs/n, inputs/n]."""

    def __init__(self, inputs: int, outputs: int, products: int) -> None:
        super().__init__()
        n = self.products = products
        self.weight = nn.Parameter(torch.zeros(outputs, inputs // (n or 1)))  # The second factors, stacked.
        self.rules = nn.Parameter(torch.zeros(n * n, n)) if n else None

    def forward(self) -> Tensor:
        if self.rules is None:
            return self.weight.view_as(self.weight)
        rules, factors = (x.unflatten(0, (self.products, -1)) for x in (self.rules, self.weight))
        return torch.einsum("nab,ncd->acbd", rules, factors).reshape(len(self.weight), -1)


class Adaptor(nn.Module):
    def __init__(self, config: ModelConfig, sublayer: str) -> None:
        super().__init__()
        self.config, self.name = config, f"{sublayer}.adaptor"
        self.stream = RngStream.named(self.name)
        self.aux_sums = {"balance": "sample"} if config.adaptor_experts else {}
        hidden, bottleneck, experts = config.hidden, config.adaptor_hidden, config.adaptor_experts or 1
        self.norm = nn.LayerNorm(hidden) if config.adaptor_norm else nn.Identity()
        self.router = nn.Linear(hidden, experts, False) if experts > 1 else None
        self.down = nn.ModuleList(
            _Matrix(hidden, bottleneck, config.adaptor_kronecker) for _ in range(experts)
        )
        self.up = nn.ModuleList(_Matrix(bottleneck, hidden, config.adaptor_kronecker) for _ in range(experts))
        initialize_all_with(self, Normal(config.init_std))

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        config, normed = self.config, self.norm(x)
        activation, dropout_p = ACTIVATIONS[config.adaptor_activation], config.adaptor_dropout
        down, up = (torch.stack([matrix().t() for matrix in matrices]) for matrices in (self.down, self.up))
        if self.router is None:
            inner = activation(normed @ down[0])
            result = hidden_dropout(inner, dropout_p, ctx.keys, self.stream, ctx.sharding.shard_index) @ up[0]
        else:

            def run_experts(rows: Tensor, ends: Tensor, weights: Tensor, keys: Tensor | None) -> Tensor:
                inner = activation(mpu.grouped_linear(rows, down.flatten(0, 1), ends, transposed=True))
                inner = inner if keys is None else mpu.keyed_dropout(inner, dropout_p, keys)
                return mpu.grouped_linear(inner * weights, up.flatten(0, 1), ends, transposed=True)

            probabilities = self.router(normed).float().softmax(-1)
            routes = route_with_capacity(probabilities, ctx, self.stream + 1, _CAPACITY_FACTOR, self.training)
            ctx.report("balance", self.name, first_choice_loss(probabilities, routes, ctx))
            keys = None if ctx.keys is None else token_keys(ctx.keys, self.stream, x.shape[1])
            result = through_experts(run_experts, normed, routes, len(down), keys)
        return config.adaptor_scale * result + x if config.adaptor_residual else config.adaptor_scale * result


class _TellLayer(StackHook):
    def before_layer(self, layer: int, x: Tensor, ctx: LayerContext) -> LayerContext:
        return ctx._replace(layer=layer)


class _LayerAdaptors(SublayerHook):
    """Applies the adaptor of the layer that is running. A tied block runs as several layers."""

    def __init__(self, by_layer: Sequence[Adaptor]) -> None:
        super().__init__()
        self._by_layer = tuple(by_layer)  # A tuple keeps them from becoming children: their stack owns them.

    def after_sublayer(self, x: Tensor, y: Tensor, ctx: LayerContext) -> Tensor:
        assert ctx.layer is not None
        adaptor = self._by_layer[ctx.layer]
        return y + adaptor(x, ctx) if adaptor.config.adaptor_parallel else adaptor(y, ctx)


class _FinalAdaptor(StackHook):
    def __init__(self, adaptor: nn.Module) -> None:
        self._adaptor = adaptor

    def after_stack(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return ctx.sharding.scatter(self._adaptor(ctx.sharding.gather(x), ctx.gathered()))
