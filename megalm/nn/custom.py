"""Building a layer that may be a user's, and telling users' layers from megalm's own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import nn

from megalm.config.registry import explaining_errors

Module = TypeVar("Module", bound=nn.Module)


def build_part(factory: Callable[..., Module], *args: Any) -> Module:
    """Call `factory(*args)`. A user's module remembers that call, so that its initial values can be made later."""
    with explaining_errors(factory, "cannot be built"):
        module = factory(*args)
    maker = factory.func if isinstance(factory, partial) else factory
    if not maker.__module__.startswith("megalm."):  # A user's function counts too, whatever class it returns.
        vars(module)["_rebuild"] = partial(factory, *args)
    return module


def is_custom(module: nn.Module) -> bool:
    return "_rebuild" in vars(module)


def rebuild(module: nn.Module) -> nn.Module:
    """Run a custom module's constructor again."""
    return vars(module)["_rebuild"]()


def custom_parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost custom modules, with their paths."""
    if is_custom(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from custom_parts(child, f"{path}.{name}".lstrip("."))
