"""Options that plug into the sublayers of a stack. Blocks know none of them."""

from collections.abc import Sequence

from torch import nn

from megalm.config import ModelConfig
from megalm.nn.attention import Attention
from megalm.nn.block import Block
from megalm.nn.plugins.adaptors import Adaptor, LayerAdaptors
from megalm.nn.plugins.gates import Gates
from megalm.nn.plugins.low_rank import IA3, LoRA
from megalm.nn.plugins.maps import AttentionMaps
from megalm.nn.plugins.prompts import Prompts

__all__ = ["Adaptor", "AttentionMaps", "make_adaptors", "plug_in", "shared_numbers"]


def shared_numbers(tying: Sequence[int], layers: int) -> list[int]:
    """For each layer, the number from 0 of what it uses."""
    return [sorted(set(tying)).index(label) for label in tying] or list(range(layers))


def plug_in(block: Block, config: ModelConfig, owner: str) -> None:
    """Give a block the options that `config` asks for. `owner` tells it from the model's other blocks."""
    for name in block.sites:
        sublayer = getattr(block, name)
        attends = isinstance(sublayer, Attention)
        if config.lora_rank and attends:
            sublayer.plug("lora_adapter", LoRA(config))
        if config.ia3:
            sublayer.plug("ia3_adaptor", IA3(config, attends))
        if config.prompts and attends:
            sublayer.plug("prompt_params", Prompts(config, name))
        if count := config.heads * config.head_gates if attends else config.ffn_gates:
            sublayer.plug("gates", Gates(count, config.gate_temperature, owner, name))


def make_adaptors(blocks: Sequence[Block], config: ModelConfig) -> nn.ModuleDict:
    """A stack's. They lie outside its blocks, since layers may share them and FSDP shards each block apart."""
    if config.adaptors in (None, "final"):
        return nn.ModuleDict({"final": Adaptor(config, "final")} if config.adaptors else {})
    numbers, adaptors = shared_numbers(config.adaptor_tying, config.layers), nn.ModuleDict()
    for name in blocks[0].sites if config.adaptors == "deep" else ["feed_forward"]:
        adaptors[name] = own = nn.ModuleList(Adaptor(config, name) for _ in set(numbers))
        for block in blocks:
            getattr(block, name).plugins.append(LayerAdaptors([own[number] for number in numbers]))
    return adaptors
