"""Adaptors (Houlsby et al. 2019): small networks on a sublayer's output. Every tensor rank holds them whole."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.dropout import Site, hidden_dropout
from megalm.nn.metadata import View
from megalm.nn.moe import Routing
from megalm.nn.sublayer import ACTIVATIONS, Plugin


class _Matrix(nn.Module):
    """Gives [outputs, inputs]: a parameter, or a sum of n Kronecker products of [n, n] and [outputs/n, inputs/n]."""

    def __init__(self, inputs: int, outputs: int, products: int) -> None:
        super().__init__()
        n = self.products = products
        self.weight = nn.Parameter(torch.zeros(outputs, inputs // (n or 1)))  # The second factors, in a pile.
        self.rules = nn.Parameter(torch.zeros(n * n, n)) if n else None

    def forward(self) -> Tensor:
        if self.rules is None:
            return self.weight.view_as(self.weight)
        rules, factors = (x.unflatten(0, (self.products, -1)) for x in (self.rules, self.weight))
        return torch.einsum("nab,ncd->acbd", rules, factors).reshape(len(self.weight), -1)


class Adaptor(Plugin):
    def __init__(self, config: ModelConfig, sublayer: str) -> None:
        super().__init__()
        self.config, self.name = config, f"{sublayer}.adaptor"
        self.site = Site.named(self.name)
        sizes, count = (config.hidden, config.adaptor_hidden), config.adaptor_experts or 1
        self.norm = nn.LayerNorm(config.hidden) if config.adaptor_norm else nn.Identity()
        self.router = nn.Linear(config.hidden, count, False) if count > 1 else None
        self.down, self.up = (
            nn.ModuleList(_Matrix(*own, config.adaptor_kronecker) for _ in range(count))
            for own in (sizes, sizes[::-1])
        )

    def after_sublayer(self, x: Tensor, y: Tensor, view: View, keys: Tensor | None) -> Tensor:
        return y + self(x, view, keys) if self.config.adaptor_parallel else self(y, view, keys)

    def forward(self, x: Tensor, view: View, keys: Tensor | None) -> Tensor:
        config, normed = self.config, self.norm(x)
        activation, rate = ACTIVATIONS[config.adaptor_activation], config.adaptor_dropout
        down, up = (torch.stack([matrix().t() for matrix in matrices]) for matrices in (self.down, self.up))
        if self.router is None:
            result = (
                hidden_dropout(activation(normed @ down[0]), rate, keys, self.site, view.split.place) @ up[0]
            )
        else:
            routing = Routing(self.router(normed), view, keys, self.name, self.site + 1, self.training)
            inner = activation(routing.send(normed) @ down)
            if keys is not None and rate:
                inner = inner * routing.kept(inner, rate, keys, self.site)
            result = routing.weigh(routing.fetch(inner @ up))
        return config.adaptor_scale * result + x if config.adaptor_residual else config.adaptor_scale * result


class LayerAdaptors(Plugin):
    """Hands a sublayer's result to the adaptor of the layer that its block is running as."""

    def __init__(self, by_layer: Sequence[nn.Module]) -> None:
        super().__init__()
        self._by_layer = tuple(by_layer)  # Not as children: their stack owns them.

    def after_sublayer(self, x: Tensor, y: Tensor, view: View, keys: Tensor | None) -> Tensor:
        assert view.layer is not None
        adaptor = self._by_layer[view.layer[1] - 1]
        assert isinstance(adaptor, Adaptor)
        return adaptor.after_sublayer(x, y, view, keys)
