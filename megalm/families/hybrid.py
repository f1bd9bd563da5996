"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet in three of four layers, and gated attention in the fourth."""

import re
from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.model import full_attention_keys
from megalm.families.layer_types import FULL, layer_numbers, read_kinds, whole_number
from megalm.families.llama import Llama
from megalm.families.place import Place
from megalm.families.rope import read_rope
from megalm.families.sparse import MTP_LAYER

_LINEAR = "linear_attention"
_ATTENTION_TENSOR = re.compile(r"blocks\.(\d+)\.attention\.(\w+)(?:\.(weight|bias))?")
_LINEAR_NAMES = {
    "log_rate": "A_log",
    "step_bias": "dt_bias",
    "norm_weight": "norm.weight",
    "output": "out_proj.weight",
}
_CONVOLVED = ("query_conv", "key_conv", "value_conv")
# They say which frequencies follow an image's rows and columns. In a text, all follow the token's position.
_IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")

HYBRID_KEYS = {
    "linear_key_heads": ("linear_num_key_heads", 16),
    "linear_value_heads": ("linear_num_value_heads", 32),
    "linear_key_size": ("linear_key_head_dim", 128),
    "linear_value_size": ("linear_value_head_dim", 128),
    "linear_conv_size": ("linear_conv_kernel_dim", 4),
}


class Hybrid(Llama):
    defaults = {
        **Llama.defaults,
        "norm": "rms_zero_centered",
        "norm_eps": 1e-6,
        "qk_norm": True,
        "attention_gate": True,
        "linear_attention": True,
        "full_attention_every": 4,
        "rotary_base": 1e7,
        "rotary_fraction": 0.25,
    }
    activations = {"silu": "swiglu"}  # Their convolution uses the same function.
    fixed = {"attn_output_gate": True, "output_gate_type": "swish"}

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        return (
            keys if keys["linear_attention"] else {key: keys[key] for key in keys if key not in HYBRID_KEYS}
        )

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        every = whole_number("full_attention_interval", settings.get("full_attention_interval", 4))
        usual = [_LINEAR if number % every else FULL for number in layer_numbers(layers)]
        kinds = read_kinds(settings, "layer_types", usual, (_LINEAR, FULL))
        base, fraction = (
            settings.get("rope_theta", self.rope_theta),
            settings.get("partial_rotary_factor", 0.25),
        )
        rope = read_rope(settings, base, fraction, own_keys=_IMAGE_ROPE_KEYS)
        keys = {key: value for key, value in rope.items() if key not in _IMAGE_ROPE_KEYS}
        return (
            keys
            | {"linear_attention": _LINEAR in kinds}
            | full_attention_keys([kind == FULL for kind in kinds])
        )

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        sizes = {
            HYBRID_KEYS[f"linear_{name}"][0]: size for name, size in config.linear_sizes._asdict().items()
        }
        return {
            **super().write_config(config),
            **sizes,
            "layer_types": [_LINEAR if is_linear else FULL for is_linear in config.has_linear_attention],
            "partial_rotary_factor": config.rotary_fraction,
        }

    def place(self, name: str, config: ModelConfig) -> Place:
        match = _ATTENTION_TENSOR.fullmatch(name)
        if match is None or int(match[1]) >= config.layers:
            return super().place(name, config)
        layer, part, kind = match.groups()
        if config.has_linear_attention[int(layer)]:
            return self._linear_place(f"model.layers.{layer}.linear_attn", part, config)
        if part in ("query", "output_gate"):  # They are fused head by head.
            theirs = f"model.layers.{layer}.self_attn.q_proj.{kind}"
            return Place(theirs, part=int(part != "query"), sizes=(config.head_width,) * 2)
        return super().place(name, config)

    def _linear_place(self, module: str, part: str, config: ModelConfig) -> Place:
        if part in _LINEAR_NAMES:
            return Place(f"{module}.{_LINEAR_NAMES[part]}")
        if part in _CONVOLVED:
            return Place(f"{module}.conv1d.weight", part=_CONVOLVED.index(part), sizes=qkv_widths(config))
        return self._projection_place(module, part, config)

    def _projection_place(self, module: str, part: str, config: ModelConfig) -> Place:
        """Where a part of linear attention's input projection lies: query, key, value, gate, beta or decay."""
        raise NotImplementedError

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        return {
            r"mtp\..*": MTP_LAYER,
            r"model\.visual\..*": "the vision encoder",
        }


def qkv_widths(config: ModelConfig) -> tuple[int, int, int]:
    sizes = config.linear_sizes
    key_width = sizes.key_heads * sizes.key_size
    return key_width, key_width, sizes.value_heads * sizes.value_size
