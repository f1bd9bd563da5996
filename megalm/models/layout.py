"""Fitting a model on the meta device to this rank's place on the sequence, expert and pipeline axes."""

import re
from collections.abc import Iterator, Sequence

from torch import nn

import mpu
from megalm.config import ParallelConfig
from megalm.models.decoder import Decoder
from megalm.models.stack import Stack
from megalm.nn import Experts, Split
from megalm.nn.plugins import shared_numbers


def lay_out(model: Decoder, parallel: ParallelConfig) -> None:
    """Every rank must call it. Parameters that only other ranks use become None, and keep their names there."""
    model.split = Split(parallel.context, parallel.tensor if parallel.sequence else 1)
    if model.split.tensor > 1:
        for name in parameters_on_stretches(model):
            mpu.set_placement(model, name, partial=True)
    model.exchanges_tokens = parallel.expert > 1
    for module in list(model.modules()):
        if isinstance(module, Experts) and model.exchanges_tokens:
            module.keep_own()
    model.stages = parallel.stages(model.config.total_layers)
    if parallel.pipeline > 1:
        for name in dict(model.named_parameters()):
            ranks = pipeline_ranks(layers_using(model, name), model.stages, parallel.pipeline)
            mpu.get_pipeline_parallel_group(ranks)
            if mpu.get_pipeline_parallel_rank() not in ranks:
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, None)
            elif len(ranks) > 1:
                mpu.set_placement(model, name, pipeline_ranks=ranks)


def pipeline_ranks(layers: set[int], stages: Sequence[range], ranks: int) -> tuple[int, ...]:
    """Those that run any of `layers`."""
    return tuple(sorted({number % ranks for number, own in enumerate(stages) if not layers.isdisjoint(own)}))


def layers_using(model: Decoder, name: str) -> set[int]:
    """The layers, the encoder's first, whose stages need a parameter. The ends go with the layers beside them."""
    stack: Stack = model.get_submodule("encoder") if name.startswith("encoder.") else model  # type: ignore[assignment]
    config, own = stack.stack_config, name.removeprefix("encoder.")
    layers = range(stack.first_layer, stack.first_layer + config.layers)
    if match := re.match(r"(blocks|adaptor_layers\.\w+)\.(\d+)\.", own):
        used = (
            stack.block_numbers
            if match[1] == "blocks"
            else shared_numbers(config.adaptor_tying, config.layers)
        )
        return {layer for layer, number in zip(layers, used, strict=True) if number == int(match[2])}
    if own in ("embedding.tokens.weight", "embedding.projection.weight"):
        return {0, layers[0], *[layers[-1]] * (config.tie_embeddings or "projection" in own)}
    if own.startswith(("embedding.positions.weight", "embedding.norm.")):
        return {layers[0]}
    return set(layers) if own.startswith("embedding.positions.") else {layers[-1]}


def parameters_on_stretches(model: Decoder) -> list[str]:
    """Those that meet only this rank's tokens under sequence parallelism."""
    found = {id(parameter) for parameter in _on_stretches(model)}
    return [name for name, parameter in model.named_parameters() if id(parameter) in found]


def _on_stretches(model: Decoder) -> Iterator[nn.Parameter | None]:
    for stack in (module for module in model.modules() if isinstance(module, Stack)):
        yield getattr(stack.get_submodule("embedding.positions"), "weight", None)
        yield from stack.get_submodule("embedding.norm").parameters()
        yield from stack.final_norm.parameters()
    for block in model.all_blocks():
        for name in block.sites:
            yield from getattr(block, f"{name}_norm").parameters()
            if (sublayer := getattr(block, name)).takes_stretches:
                yield sublayer.output.bias
