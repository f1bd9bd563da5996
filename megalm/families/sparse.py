"""What the families with experts share: the names of the experts' tensors, and their config keys."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megalm.config import ModelConfig
from megalm.families.layer_types import layer_numbers, whole_number
from megalm.families.llama import Llama
from megalm.families.place import Place

_EXPERT = re.compile(r"blocks\.(\d+)\.feed_forward\.experts\.(\d+)\.(gate|up|output)\.(weight|bias)")
_COUNT_KEYS = ("num_local_experts", "num_experts")  # transformers takes either for its own key.


def expert_tensor(name: str) -> tuple[int, int, str, str] | None:
    """The layer, the expert, the matrix and "weight" or "bias", if `name` is a tensor of a routed expert."""
    match = _EXPERT.fullmatch(name)
    return match and (int(match[1]), int(match[2]), match[3], match[4])


class SparseLlama(Llama):
    """Published files hold each expert's matrices on their own. transformers can also save them stacked."""

    expert_module = "mlp"
    expert_matrices: Mapping[str, str] = {"gate": "gate_proj", "up": "up_proj", "output": "down_proj"}
    # A run's own config says how it balances the experts.
    idle = (*Llama.idle, "output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
    names = {
        "feed_forward.router.choice_bias": "mlp.gate.e_score_correction_bias",
        "feed_forward.router": "mlp.gate",
        **Llama.names,
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        for key in _COUNT_KEYS:
            if settings.get(key) is not None:
                keys["experts"] = settings[key]
        return keys

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        """A model without experts reads back as another one, so it is never exported as this family."""
        settings = super().write_config(config) | {self.keys["experts"][0]: config.experts or 2}
        return settings | ({self.keys["ffn_hidden"][0]: config.ffn_size} if "ffn_hidden" in self.keys else {})

    def place(self, name: str, config: ModelConfig) -> Place:
        if (found := expert_tensor(name)) is None:
            return super().place(name, config)
        layer, expert, matrix, kind = found
        theirs = f"model.layers.{layer}.{self.expert_module}.experts.{expert}.{self.expert_matrices[matrix]}.{kind}"
        return Place(theirs, transposed=matrix == "output")

    def places(self, name: str, config: ModelConfig) -> list[Place]:
        place = self.place(name, config)
        if (found := expert_tensor(name)) is None:
            return [place, replace(place, name=place.name.replace(f".{self.expert_module}.", ".mlp."))]
        layer, expert, matrix, _ = found
        stacked = replace(
            place, name=f"model.layers.{layer}.mlp.experts.down_proj", expert=(expert, config.experts)
        )
        if matrix != "output":
            name = f"model.layers.{layer}.mlp.experts.gate_up_proj"
            stacked = replace(stacked, name=name, part=int(matrix == "up"), parts=2)
        return [place, stacked]


def read_dense_layers(settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
    """megalm's keys for the layers without experts, as Qwen's families list them."""
    step = whole_number("decoder_sparse_step", settings.get("decoder_sparse_step", 1))
    if not isinstance(listed := settings.get("mlp_only_layers") or [], list):
        raise ValueError(f"mlp_only_layers is {listed!r:.80}, but it must be a list")
    return {
        "dense_layers": [number for number in layer_numbers(layers) if number % step or number - 1 in listed]
    }


def write_dense_layers(config: ModelConfig) -> dict[str, Any]:
    listed = [index for index, sparse in enumerate(config.has_experts) if config.experts and not sparse]
    return {"decoder_sparse_step": 1, "mlp_only_layers": listed}
