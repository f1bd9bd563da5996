"""EXAONE 4: norms on the sublayers' outputs, and QK-norm. In a model with a window, the other layers have no RoPE."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Inexpressible
from megalm.families.layer_types import read_windows, whole_number, write_windows
from megalm.families.llama import Llama, llama_keys
from megalm.families.olmo2 import Olmo2


@register("family", "exaone4")
class Exaone4(Llama):
    model_type = "exaone4"
    architecture = "Exaone4ForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm_placement": "output",
        "qk_norm": True,
        "rotary_base": 1e6,
        "sliding_window": 4096,
        "full_attention_every": 4,
        "no_rope_every": 4,
    }
    keys = llama_keys(
        without=("bias", "attention_bias"), kv_heads=32, ffn_hidden=16384, vocab_size=102400, norm_eps=1e-5
    )
    idle = ("sliding_window_pattern",)  # Unless it is read below.
    names = Olmo2.names

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        def slides(number: int) -> bool:
            return (
                number % whole_number("sliding_window_pattern", settings.get("sliding_window_pattern", 4)) > 0
            )

        window = settings.get("sliding_window", 4096)
        windows = read_windows(settings, layers, window, slides)
        if windows["full_attention_layers"]:
            raise Inexpressible(
                "layer_types", settings.get("layer_types"), ["only full attention at regular intervals"]
            )
        has_no_rope_at_all = window is not None and windows["sliding_window"] is None
        no_rope_every = 1 if has_no_rope_at_all else windows["full_attention_every"]
        return super()._attention_keys(settings, layers) | windows | {"no_rope_every": no_rope_every}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        window = config.sliding_window if any(config.windows) else None
        return super().write_config(config) | write_windows(config) | {"sliding_window": window}
