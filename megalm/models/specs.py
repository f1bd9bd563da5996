"""From the flat config to one spec for each layer."""

from megalm.config import ModelConfig
from megalm.config.registry import explaining_errors
from megalm.models.transformer_xl import MEMORY_BLOCKS, MemoryAttention
from megalm.nn import (
    MLP,
    Block,
    LayerSpec,
    OutputNormBlock,
    ParallelBlock,
    PostNormBlock,
    SandwichNormBlock,
    SelfAttention,
)
from megalm.nn.attention import CrossAttention
from megalm.nn.block import SublayerFactory
from megalm.nn.latent_attention import LatentAttention
from megalm.nn.linear_attention import GatedDeltaNet
from megalm.nn.moe import MoE
from megalm.nn.norms import norm_class
from megalm.runtime.errors import UserError


def _block_class(config: ModelConfig) -> type[Block]:
    if config.post_norm:
        return PostNormBlock
    if config.parallel_residual:
        return ParallelBlock
    return {"input": Block, "output": OutputNormBlock, "both": SandwichNormBlock}[config.norm_placement]


def layer_specs(config: ModelConfig, stack: str = "decoder") -> list[LayerSpec]:
    """The specs of the "decoder" or the "encoder". The family has the last word on each.

    The blocks for multi-token prediction come after the main layers. They have full attention, and experts if any
    layer has.
    """
    config, family = config.encoder if stack == "encoder" else config, config.family
    has_memory = config.positions == "relative"
    attention: SublayerFactory = MemoryAttention if has_memory else SelfAttention
    attention = LatentAttention if config.kv_lora_rank else attention
    block = _block_class(config)
    common = LayerSpec(
        number=0,
        block=MEMORY_BLOCKS.get(block, block) if has_memory else block,
        attention=config.registered_part("attention") if config.attention else attention,
        feed_forward=config.registered_part("mlp") if config.mlp else MLP,
        norm=norm_class(config),
        cross_attention=CrossAttention if config.has_encoder and stack == "decoder" else None,
    )
    kinds = list(zip(config.windows, config.has_linear_attention, config.has_experts, strict=True))
    kinds += [(None, False, config.experts > 0)] * config.mtp_layers
    specs = []
    for number, (window, is_linear, has_experts) in enumerate(kinds):
        spec = common._replace(
            number=number,
            attention=GatedDeltaNet if is_linear else common.attention,
            feed_forward=MoE if has_experts else common.feed_forward,
            window=window,
            rope=not (config.no_rope_every and (number + 1) % config.no_rope_every == 0),
        )
        with explaining_errors(type(family), "cannot describe its layers"):
            spec = family.layer(config, spec)
        if not isinstance(spec, LayerSpec):
            raise UserError(
                f"{type(family).__name__}.layer must return a LayerSpec, and it returned {spec!r}."
            )
        if config.memory and (spec.attention, spec.block) != (attention, common.block):
            raise UserError(
                "Transformer-XL's memory works only with megalm's own attention. Set model.memory=0."
            )
        specs.append(spec)
    return specs
