"""How options change a model without the model knowing them: converters, and the hooks that they add to a stack."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from megalm.config import ModelConfig
from megalm.config.registry import registered
from megalm.contracts import Extension
from megalm.nn import LayerContext

if TYPE_CHECKING:
    from megalm.models.decoder import Decoder


class StackHook:
    """Changes what passes between the blocks of a stack. Layers are numbered from 0."""

    def before_stack(self, positions: Tensor, ctx: LayerContext) -> LayerContext:
        return ctx

    def before_layer(self, layer: int, x: Tensor, ctx: LayerContext) -> LayerContext:
        return ctx

    def after_layer(self, x: Tensor, y: Tensor, ctx: LayerContext) -> Tensor:
        """The layer has mapped `x` to `y`."""
        return y

    def after_stack(self, x: Tensor, ctx: LayerContext) -> Tensor:
        """It runs before the final norm, with the context of one more layer."""
        return x


class Converter(Extension):
    """Changes a model at the end of its constructor, for example by adding modules and hooks."""

    needs_a_run: str | None = None  # The key for which `finish_initializing` must be called, if there is one.

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def convert(self, model: "Decoder") -> None:
        raise NotImplementedError

    def finish_initializing(self, job: Any) -> None:
        """Set any initial values that depend on the job's other weights or its tokenizer. Every rank calls it."""


def active_converters(config: ModelConfig) -> list[Converter]:
    """The registered converters whose keys `config` sets, in the order in which they are applied."""
    converters = (part.factory(config) for part in registered("converter").values())
    return [converter for converter in converters if converter.key]
