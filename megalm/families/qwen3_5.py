"""The text model of Qwen3.5: a hybrid of Gated DeltaNet and gated attention, with dense MLPs."""

from typing import ClassVar

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.hybrid import HYBRID_KEYS, Hybrid, qkv_widths
from megalm.families.llama import llama_keys
from megalm.families.place import Place

_QKV = ("query", "key", "value")
_LETTERS = {"gate": "z", "beta": "b", "decay": "a"}


@register("family", "qwen3_5_text")
class Qwen35(Hybrid):
    model_type = "qwen3_5_text"
    multimodal = "qwen3_5"
    architecture = "Qwen3_5ForCausalLM"
    keys = {
        **llama_keys(
            without=("bias",),
            heads=16,
            kv_heads=4,
            head_size=256,
            ffn_hidden=12288,
            vocab_size=248320,
            max_positions=32768,
        ),
        **HYBRID_KEYS,
    }
    idle: ClassVar[tuple[str, ...]] = ("mamba_ssm_dtype",)  # A choice of precision in other programs.

    def _projection_place(self, module: str, part: str, config: ModelConfig) -> Place:
        if part in _QKV:
            return Place(f"{module}.in_proj_qkv.weight", part=_QKV.index(part), sizes=qkv_widths(config))
        return Place(f"{module}.in_proj_{_LETTERS[part]}.weight")
