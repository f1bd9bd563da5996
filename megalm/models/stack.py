"""A stack of blocks with its final norm. A decoder is one, and an encoder-decoder has a second."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models.hooks import StackHook
from megalm.models.specs import layer_specs
from megalm.nn import AuxOutputs, Block, LayerContext
from megalm.nn.custom import build_part
from megalm.nn.embedding import StackInput
from megalm.nn.kv_cache import KVCache
from megalm.nn.norms import norm_class
from megalm.nn.positions import InterleavedRoPE, RoPE
from megalm.runtime.errors import UserError


def shared_numbers(tying: Sequence[int], layers: int) -> list[int]:
    """For each layer, the index of the module that it uses. `tying` gives equal labels to layers that share one."""
    return [sorted(set(tying)).index(label) for label in tying] or list(range(layers))


class Stack(nn.Module):
    """Its layers are numbered from 0. In the whole model, they begin at `first_layer`, after any encoder's."""

    embedding: StackInput

    def _add_stack(self, model_config: ModelConfig, name: str) -> None:
        config = self.stack_config = model_config.encoder if name == "encoder" else model_config
        self.stack_name = name
        self.first_layer = config.total_layers - config.layers if name == "decoder" else 0
        self.is_causal = name == "decoder" or config.causal_encoder
        self.specs = layer_specs(model_config, name)
        self.block_numbers = shared_numbers(config.tying, len(self.specs))
        # Tied layers share one block, which is built from the spec of the first of them.
        specs = [self.specs[self.block_numbers.index(number)] for number in sorted(set(self.block_numbers))]
        self.blocks = nn.ModuleList(build_part(spec.block, config, spec) for spec in specs)
        if not all(isinstance(block, Block) for block in self.blocks):
            raise UserError("The block of a LayerSpec must be a subclass of megalm.nn.Block.")
        self.final_norm = nn.Identity() if config.post_norm else build_part(norm_class(config), config)
        self.hooks: list[StackHook] = []
        # The modules that converters add, each with the layers that use it.
        self.layer_modules: list[tuple[nn.Module, set[int]]] = []
        self.layers_use_step_key = config.has_registered_parts  # Deriving one for each layer takes time.

    def own_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def own_layers(self, stage: range) -> range:
        """This stack's layers within a pipeline `stage`, which counts the whole model's."""
        stop = min(self.stack_config.layers, stage.stop - self.first_layer)
        return range(max(0, stage.start - self.first_layer), stop)

    def modules_by_layer(self) -> Iterator[tuple[nn.Module, set[int]]]:
        """Each module with the layers whose pipeline stages need it. A later entry overrides an earlier one."""
        count, positions = self.stack_config.layers, self.embedding.positions
        yield self, {count - 1}
        yield self.embedding.norm, {0}
        yield positions, set(range(count)) if positions.used_by_every_layer else {0}
        for number, block in enumerate(self.blocks):
            # The blocks for multi-token prediction run with the last layer.
            yield (
                block,
                {min(layer, count - 1) for layer, used in enumerate(self.block_numbers) if used == number},
            )
        yield from self.layer_modules

    def run_layers(
        self,
        run_blocks: Callable[..., Tensor],
        layers: range,
        x: Tensor,
        ctx: LayerContext,
        hooks: Sequence[StackHook],
        cache: KVCache | None = None,
    ) -> Tensor:
        """Run `layers` on `x` [batch, seq, hidden], through the model's `run_blocks`, which may recompute them."""

        def run_layer(layer: int, x: Tensor, ctx: LayerContext) -> Tensor:
            own = self._layer_context(layer, ctx, cache)
            for hook in hooks:
                own = hook.before_layer(layer, x, own)
            y = self.blocks[self.block_numbers[layer]](x, own)
            for hook in hooks:
                y = hook.after_layer(x, y, own)
            self._collect(layer + 1, own, ctx)
            self._report_states(layer + 1, y, ctx)
            return y

        self._report_states(layers.start, x, ctx)
        x = run_blocks(layers, run_layer, x, ctx)
        if self.hooks and layers.stop == self.stack_config.layers:
            own = self._layer_context(layers.stop, ctx)
            for hook in self.hooks:
                x = hook.after_stack(x, own)
            self._collect(layers.stop + 1, own, ctx)
        return x

    def run_extra_layer(
        self, run_blocks: Callable[..., Tensor], layer: int, x: Tensor, ctx: LayerContext
    ) -> Tensor:
        """Run a layer that lies beyond the main ones, without the stack's hooks."""

        def run_layer(layer: int, x: Tensor, ctx: LayerContext) -> Tensor:
            own = self._layer_context(layer, ctx)
            y = self.blocks[layer](x, own)
            self._collect(layer + 1, own, ctx)
            return y

        return run_blocks(range(layer, layer + 1), run_layer, x, ctx)

    def _layer_context(self, layer: int, ctx: LayerContext, cache: KVCache | None = None) -> LayerContext:
        """The layer's own keys, cache and window. Its aux outputs start empty, so that all blocks compile alike."""
        if layer < len(self.specs):
            spec, has_rope = self.specs[layer], isinstance(self.embedding.positions, RoPE | InterleavedRoPE)
            ctx = ctx._replace(attention=ctx.attention.for_layer(spec.window, spec.rope or not has_rope))
        step_key = ctx.step_key if self.layers_use_step_key else None
        return ctx._replace(
            keys=None if ctx.keys is None else mpu.fold_keys(ctx.keys, layer + 1),
            step_key=None if step_key is None else mpu.fold_keys(step_key, layer + 1),
            cache=None if cache is None else cache.layers[layer],
            aux=None if ctx.aux is None else AuxOutputs(*ctx.aux.kinds),
        )

    def _collect(self, number: int, own: LayerContext, ctx: LayerContext) -> None:
        if own.aux is None:
            return
        for kind, values in own.aux.kinds.items():
            for name, value in values.items():
                ctx.report(kind, (self.stack_name, number, name), value)

    def _report_states(self, number: int, states: Tensor, ctx: LayerContext) -> None:
        if ctx.aux is not None and "states" in ctx.aux.kinds:
            ctx.report("states", (self.stack_name, number, "output"), ctx.sharding.gather(states))
