"""OLMo 3: OLMo 2 with a sliding window in three of four layers. RoPE scaling applies only to the other layers."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, write_windows
from megalm.families.olmo2 import Olmo2
from megalm.families.rope import read_two_ropes, write_two_ropes


@register("family", "olmo3")
class Olmo3(Olmo2):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    defaults = {
        **Olmo2.defaults,
        "sliding_window": 4096,
        "full_attention_every": 4,
        "window_rotary_base": 500000.0,
    }

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        windows = read_windows(
            settings, layers, settings.get("sliding_window", 4096), lambda number: number % 4 > 0
        )
        base = settings.get("rope_theta", 500000.0)
        return windows | read_two_ropes(settings, base, base, has_windows=bool(windows["sliding_window"]))

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return (
            super().write_config(config)
            | write_windows(config)
            | {"rope_parameters": write_two_ropes(config)}
        )
