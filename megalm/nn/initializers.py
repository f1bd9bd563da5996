"""How a module declares its initial values. `megalm.models.initial` draws them, one shard at a time."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Normal:
    std: float


@dataclass(frozen=True)
class ByRole:
    """A matrix that follows the scheme of `model.init`. An "output" matrix writes to the residual stream."""

    role: Literal["input", "query", "output", "table", "head"]
    transposed: bool = False  # It is stored as [inputs, outputs].


@dataclass(frozen=True)
class FromUniform:
    """The values of `transform` for numbers that are uniform from 0 to 1."""

    transform: Callable[[Tensor], Tensor]


Initializer = Constant | Normal | ByRole | FromUniform
ZEROS, ONES = Constant(0), Constant(1)

# Set while a user's constructor runs. `initialize_with` then fills the parameters at once, so that the
# constructor can edit their initial values.
fill_at_once: ContextVar[Callable[[nn.Module], None] | None] = ContextVar("fill_at_once", default=None)


def initialize_with(module: Module, **by_name: Initializer) -> Module:
    """Declare the initializers of the module's own parameters, and return the module.

    For one part of a fused linear layer, the name is such as "query.weight".
    """
    vars(module).setdefault("_initializers", {}).update(by_name)
    if (fill := fill_at_once.get()) is not None:
        fill(module)
    parameters = module.named_parameters(recurse=False)
    vars(module)["_checksums"] = {name: _checksum(own) for name, own in parameters if not own.is_meta}
    return module


def initialize_all_with(module: Module, initializer: Initializer) -> Module:
    """Declare one initializer for each parameter of the module and its children that has none yet."""
    for child in module.modules():
        missing = [name for name, _ in child.named_parameters(recurse=False) if not declared(child, name)]
        initialize_with(child, **dict.fromkeys(missing, initializer))
    return module


def declared(module: nn.Module, name: str, part: str = "") -> Initializer | None:
    """The initializer of one of the module's own parameters. torch's norms need not declare theirs."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return {"weight": ONES, "bias": ZEROS}.get(name)
    by_name: dict[str, Any] = vars(module).get("_initializers", {})
    return by_name.get(f"{part}.{name}", by_name.get(name))


def still_follows_declaration(module: nn.Module, name: str) -> bool:
    """False if the parameter has no declared initializer, or if a constructor has written to it since."""
    checksum = vars(module).get("_checksums", {}).get(name)
    return checksum is not None and checksum.equal(_checksum(getattr(module, name)))


def _checksum(parameter: Tensor) -> Tensor:
    return parameter.detach().sum(dtype=torch.float64)
