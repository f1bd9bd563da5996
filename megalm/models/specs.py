"""From the flat config to one spec for each layer."""

from megalm.config import ModelConfig
from megalm.config.registry import explaining_errors
from megalm.models.transformer_xl import MemoryAttention, MemoryBlock
from megalm.nn import MLP, Block, LayerSpec, PostNormBlock, SelfAttention
from megalm.nn.attention import CrossAttention
from megalm.nn.block import SublayerFactory
from megalm.nn.moe import MoE
from megalm.nn.norms import norm_class
from megalm.runtime.errors import UserError


def layer_specs(config: ModelConfig, stack: str = "decoder") -> list[LayerSpec]:
    """The specs of the "decoder" or the "encoder". The family has the last word on each."""
    config, family = config.encoder if stack == "encoder" else config, config.family
    has_memory = config.positions == "relative"
    attention: SublayerFactory = MemoryAttention if has_memory else SelfAttention
    feed_forward: SublayerFactory = MoE if config.experts else MLP
    common = LayerSpec(
        number=0,
        block=PostNormBlock if config.post_norm else MemoryBlock if has_memory else Block,
        attention=config.registered_part("attention") if config.attention else attention,
        feed_forward=config.registered_part("mlp") if config.mlp else feed_forward,
        norm=norm_class(config),
        cross_attention=CrossAttention if config.has_encoder and stack == "decoder" else None,
    )
    specs = []
    for number in range(config.layers):
        is_full = config.full_attention_every and (number + 1) % config.full_attention_every == 0
        window = None if is_full or stack == "encoder" else config.sliding_window
        with explaining_errors(type(family), "cannot describe its layers"):
            spec = family.layer(config, common._replace(number=number, window=window))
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
