"""What megalm needs of a module that it did not build: a script's own, or one of transformers."""

from collections import Counter
from typing import Any

from torch import nn


def listed_blocks(model: nn.Module) -> list[nn.Module]:
    """The units that are gathered one at a time: the layers in a ModuleList, if they share no weight."""

    def outermost(module: nn.Module) -> list[nn.Module]:
        listed = isinstance(module, nn.ModuleList)
        return [
            block
            for child in module.children()
            for block in ([child] if listed and _is_layer(child) else outermost(child))
        ]

    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in outermost(model) if all(uses[p] == 1 for p in block.parameters())]


def _is_layer(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return not is_container and any(True for child in module.children() for _ in child.parameters())


def enable_transformers_recompute(model: Any) -> None:
    """Turn on a transformers model's activation checkpointing, under either of the method's names."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable()
