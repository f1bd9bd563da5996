"""A stack of blocks, as an encoder and a decoder each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn import Block, Cache, Notes, Site, View, final_norm
from megalm.nn.plugins import make_adaptors, plug_in, shared_numbers


@dataclass
class Pass:
    """What one pass through a stack has besides its input. It collects each layer's `inputs` for the memory."""

    keys: Tensor | None = None
    step_key: Tensor | None = None
    notes: Notes | None = None
    cache: Cache | None = None
    memory: Sequence[Tensor] | None = None
    inputs: dict[int, Tensor] = field(default_factory=dict)


class Stack(nn.Module):
    def _add_stack(self, config: ModelConfig, name: str, keyed_attention_dropout: bool) -> None:
        self.stack_config, self.stack_name = config, name
        self.first_layer = config.total_layers - config.layers if name == "decoder" else 0
        self.block_numbers = shared_numbers(config.tying, config.layers)
        cross = config.has_encoder and name == "decoder"
        blocks = [Block(config, keyed_attention_dropout, cross) for _ in set(self.block_numbers)]
        for number, block in enumerate(blocks):
            plug_in(block, config, f"{name}.{number}")
        self.blocks = nn.ModuleList(blocks)
        self.adaptor_layers = make_adaptors(blocks, config)
        self.final_norm = final_norm(config)
        # Plain blocks are told nothing of their place, so that they all compile as one.
        self._plain = not (
            config.adaptors or config.prompts or config.head_gates or config.ffn_gates or config.layer_drop
        )

    def own_layers(self, stage: range) -> range:
        """Those of the model's layers in `stage` that are this stack's, by its own numbers."""
        return range(
            max(0, stage.start - self.first_layer),
            min(self.stack_config.layers, stage.stop - self.first_layer),
        )

    def run_stack(
        self, run_blocks: Callable[..., Tensor], layers: range, x: Tensor, view: View, own: Pass
    ) -> Tensor:
        """Up to the final norm, if `layers` reach it. `run_blocks` is the model's, which may recompute them."""
        config, notes, split = self.stack_config, own.notes, view.split

        def note(layer: int, states: Tensor) -> None:
            if notes is not None and "states" in notes.kinds:
                notes.add("states", (self.stack_name, layer, "output"), split.gather(states))

        def placed(view: View, layer: int) -> tuple[View, Tensor | None]:
            if notes is not None or not self._plain:
                step_key = None if own.step_key is None else mpu.fold_keys(own.step_key, layer)
                view = view._replace(layer=(self.stack_name, layer), step_key=step_key, notes=notes)
            return view, None if own.keys is None else mpu.fold_keys(own.keys, layer)

        def run_block(number: int, x: Tensor, view: View) -> Tensor:
            if own.memory is not None:
                own.inputs[number] = x.detach()[:, max(0, x.shape[1] - (config.memory or 0)) :].clone()
                view = view._replace(memory=own.memory[number])
            view, keys = placed(view, number + 1)
            block, cache = self.blocks[self.block_numbers[number]], own.cache and own.cache.layers[number]
            if notes is None or not self._plain:
                y = block(x, view, keys, cache)
            else:  # It gets empty notes and no layer number, so that it compiles as the other blocks do.
                fresh = Notes(*notes.kinds)
                y = block(x, view._replace(layer=(self.stack_name, 0), notes=fresh), keys, cache)
                for kind, values in fresh.kinds.items():
                    for (*_, name), value in values.items():
                        view.note(kind, name, value)
            if config.layer_drop and view.step_key is not None:
                # It runs all the same: every backend needs each parameter's gradient, if only zeros.
                y = torch.where(
                    mpu.keyed_uniform(mpu.fold_keys(view.step_key, Site.LAYER_DROP)) < config.layer_drop, x, y
                )
            note(number + 1, y)
            return y

        note(layers.start, x)
        x = run_blocks(layers, run_block, x, view)
        if config.adaptors != "final" or layers.stop < config.layers:
            return x
        return split.scatter(
            self.adaptor_layers["final"](
                split.gather(x), *placed(view.within_tensor_group(), config.layers + 1)
            )
        )
