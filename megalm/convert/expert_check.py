"""The parts of a conversion's check that concern experts. A sample text would reach only some of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalm.models import Decoder
from megalm.nn import LayerContext
from megalm.nn.dispatch import through_experts
from megalm.nn.moe import MoE
from megalm.nn.routing import Routes

_NEAR_TIE = 1e-4  # Of a score.


class ExpertComparison:
    """Runs every expert of transformers' model and then of megalm's on its own, and compares the results."""

    def __init__(self, hidden: int, experts: int) -> None:
        self._inputs = torch.randn(experts, hidden, generator=torch.Generator().manual_seed(0))
        self._routes = torch.arange(experts).unsqueeze(1), torch.ones(experts, 1)
        self._expected: list[Tensor] = []
        self._their_choices: list[Tensor] = []

    def watch(self, theirs: Any) -> None:
        """Call it before the one forward pass of transformers' model."""
        for name, module in theirs.named_modules():
            if name.endswith(".experts"):
                self._expected.append(module(self._inputs, *self._routes))
                module.register_forward_pre_hook(lambda _, inputs: self._their_choices.append(inputs[1]))

    def settle_ties(self, ours: Decoder) -> None:
        """Where two experts' scores differ only by rounding, have `ours` choose the one that transformers chose."""

        def nudged(choose: Callable[[Tensor], Tensor], theirs: Tensor) -> Callable[[Tensor], Tensor]:
            def choose_like_theirs(scores: Tensor) -> Tensor:
                factors = torch.ones_like(scores).scatter(
                    -1, theirs.view(*scores.shape[:2], -1), 1 + _NEAR_TIE
                )
                return choose(scores * factors)

            return choose_like_theirs

        for layer, theirs in zip(_moe_layers(ours), self._their_choices, strict=True):
            vars(layer.router)["choose"] = nudged(layer.router.choose, theirs)

    def largest_error(self, ours: Decoder) -> float:
        """Of any expert's results, relative to their largest."""
        choices, weights = self._routes
        routes, errors = Routes(choices.unsqueeze(0), weights.unsqueeze(0)), []
        for layer, expected in zip(_moe_layers(ours), self._expected, strict=True):
            run = layer.run_experts(LayerContext())
            actual = through_experts(run, self._inputs.unsqueeze(0), routes, len(choices), None)[0]
            errors.append((actual - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-30))
        return float(torch.cat(errors).max())


def _moe_layers(model: Decoder) -> list[MoE]:
    main_blocks = model.own_blocks()[: model.config.layers]
    return [block.feed_forward for block in main_blocks if isinstance(block.feed_forward, MoE)]
