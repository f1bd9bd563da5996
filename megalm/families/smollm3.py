"""SmolLM3: Llama with a tied head, and no RoPE in every fourth layer."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Inexpressible
from megalm.families.layer_types import layer_numbers, read_windows, whole_number, write_switched_windows
from megalm.families.llama import Llama, llama_keys
from megalm.families.rope import read_rope


@register("family", "smollm3")
class SmolLM3(Llama):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    defaults = {
        **Llama.defaults,
        "no_rope_every": 4,
        "tie_embeddings": True,
        "norm_eps": 1e-6,
        "rotary_base": 2e6,
    }
    keys = llama_keys(
        layers=36,
        hidden=2048,
        heads=16,
        kv_heads=4,
        vocab_size=128256,
        max_positions=32768,
        tie_embeddings=True,
    )
    idle = ("no_rope_layer_interval", "max_window_layers")  # Unless the first is read below.

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        # Despite its name, no_rope_layers holds a 1 for each layer that has RoPE.
        if (has_rope := settings.get("no_rope_layers")) is None:
            every = whole_number("no_rope_layer_interval", settings.get("no_rope_layer_interval", 4))
        else:
            count = len(layer_numbers(layers))
            every = [*has_rope, 0].index(0) + 1 if isinstance(has_rope, list) else 1
            if not isinstance(has_rope, list) or has_rope[:count] != _rope_flags(count, every):
                raise Inexpressible("no_rope_layers", has_rope, ["only a 0 at regular intervals"])
        window = settings.get("sliding_window") if settings.get("use_sliding_window") else None
        return {
            **read_rope(settings, settings.get("rope_theta", 2e6)),
            **read_windows(settings, layers, window, lambda number: number % every == 0),
            "no_rope_every": every if every <= layers else None,
        }

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        has_rope = _rope_flags(config.layers, config.no_rope_every or config.layers + 1)
        return super().write_config(config) | write_switched_windows(config) | {"no_rope_layers": has_rope}


def _rope_flags(layers: int, no_rope_every: int) -> list[int]:
    return [int(number % no_rope_every > 0) for number in range(1, layers + 1)]
