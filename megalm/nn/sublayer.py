"""What attention and feed-forward layers share: the points at which options plug in."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import mpu
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View
from megalm.nn.sequence_sharding import Split

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "tanh": torch.tanh,
    "identity": lambda x: x,
}


class Plugin(nn.Module):
    """An option on a sublayer. Each method may change what passes through it.

    `starts` gives the initial spread of its tensors by the ends of their names, where a norm starts at 1 and
    all else at `init_std`. `ones` lists other ends that start at 1.
    """

    starts: dict[str, float] = {}  # noqa: RUF012
    ones: ClassVar[tuple[str, ...]] = ()
    reads_mask = False

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        """`y` joins the `parts`, such as ("key", "value"), that a linear layer made of `x`."""
        return y

    def before_scores(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        view: View,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """In an attention. Returns the key, the value and the mask."""
        return key, value, mask

    def before_output(self, inner: Tensor, view: View) -> Tensor:
        """`inner` is this rank's share of the heads or of the inner features."""
        return inner

    def after_sublayer(self, x: Tensor, y: Tensor, view: View, keys: Tensor | None) -> Tensor:
        """`x` went in, and `y` came out."""
        return y


class Sublayer(nn.Module):
    """With `selective` it keeps less for the backward pass, and redoes work that has no large matrix product."""

    output: nn.Module
    selective = False

    def __init__(self) -> None:
        super().__init__()
        self.plugins: list[Plugin] = []

    def plug(self, name: str, plugin: Plugin) -> None:
        self.add_module(name, plugin)
        self.plugins.append(plugin)

    def use_fp8(self) -> None:
        """Train its own projections in fp8. Those of plugins such as LoRA are too narrow to gain."""
        for layer in self.children():
            if isinstance(layer, mpu.ColumnParallelLinear | mpu.RowParallelLinear):
                layer.fp8 = True

    @property
    def takes_stretches(self) -> bool:
        """Whether its own layers gather the tensor group's tokens. Otherwise that is done around it."""
        return not self.plugins

    def forward(
        self, x: Tensor, view: View, keys: Tensor | None = None, cache: LayerCache | None = None
    ) -> Tensor:
        if view.split.tensor > 1 and not self.takes_stretches:
            return view.split.scatter(
                self.forward(view.split.gather(x), view.within_tensor_group(), keys, cache)
            )
        y = self._compute(x, view, keys, cache)
        for plugin in self.plugins:
            y = plugin.after_sublayer(x[:, -y.shape[1] :], y, view, keys)  # Without any memory.
        return y

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        raise NotImplementedError

    def _redone(self, function: Callable[..., Tensor], *args: Any, draws: bool = False) -> Tensor:
        """`function(*args)`, which runs again for the backward pass, as far as needed, if that was asked for."""
        if not (self.selective and torch.is_grad_enabled()):
            return function(*args)
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=draws)

    def _project(self, linear: nn.Module, parts: tuple[str, ...], x: Tensor, split: Split) -> Tensor:
        y = linear(x, sequence_parallel=split.tensor > 1)
        for plugin in self.plugins:
            y = plugin.after_projection(parts, x, y)
        return y

    def _plugged(self, inner: Tensor, view: View) -> Tensor:
        for plugin in self.plugins:
            inner = plugin.before_output(inner, view)
        return inner


def own_share(whole: Tensor) -> Tensor:
    """This tensor rank's part of the last axis of what all of them hold. The gradient is made whole again."""
    return mpu.scatter_to_model_parallel_region(whole)
