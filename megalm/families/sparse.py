"""What the families with experts share: the names of the experts' tensors, and their config keys."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from megalm.config import ModelConfig
from megalm.families.layer_types import layer_numbers, whole_number
from megalm.families.llama import Llama, adapted_keys
from megalm.families.place import Place

MTP_LAYER = "the layer for multi-token prediction"

_EXPERT = re.compile(r"blocks\.(\d+)\.feed_forward\.experts\.(\d+)\.(gate|up|output)\.(weight|bias)")
_COUNT_KEYS = ("num_local_experts", "num_experts")  # transformers takes either for its own key.
_DEEPSEEK_KEYS = {
    "experts": ("n_routed_experts", 256),
    "expert_hidden": ("moe_intermediate_size", 2048),
    "top_k": ("num_experts_per_tok", 8),
    "shared_experts": ("n_shared_experts", 1),
    "first_dense_layers": ("first_k_dense_replace", 3),
    "normalize_top_k": ("norm_topk_prob", True),
    "router_scale": ("routed_scaling_factor", 2.5),
    "expert_groups": ("n_group", 8),
    "top_groups": ("topk_group", 4),
}


def expert_tensor(name: str) -> tuple[int, int, str, str] | None:
    """The layer, the expert, the matrix and "weight" or "bias", if `name` is a tensor of a routed expert."""
    match = _EXPERT.fullmatch(name)
    return match and (int(match[1]), int(match[2]), match[3], match[4])


def shared_expert_names(module: str) -> dict[str, str]:
    """The entries of `names` for the shared experts, which transformers keeps in one MLP called `module`."""
    matrices = {"gate": "gate_proj", "up": "up_proj", "output": "down_proj"}
    return {f"feed_forward.shared.{ours}": f"mlp.{module}.{theirs}" for ours, theirs in matrices.items()}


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


class QwenMoE(SparseLlama):
    """Qwen's MoE with one shared expert, which has a size of its own and a gate."""

    names = {
        "feed_forward.shared_gate": "mlp.shared_expert_gate",
        **shared_expert_names("shared_expert"),
        **SparseLlama.names,
    }

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        shared = {"shared_expert_intermediate_size": config.shared_size or config.expert_hidden}
        return super().write_config(config) | shared


class DeepseekMoE(SparseLlama):
    """DeepSeek's MoE, which other families have adopted. It has shared experts, and follows dense first layers."""

    # DeepSeek's own code reads these, and transformers assumes them.
    fixed = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    idle = (*SparseLlama.idle, "aux_loss_alpha", "seq_aux", "ep_size")
    names = {**shared_expert_names("shared_experts"), **SparseLlama.names}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"num_nextn_predict_layers": 0}

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        return {rf"model\.layers\.{config.layers}\..*": MTP_LAYER}


def deepseek_moe_keys(without: Collection[str] = (), **defaults: Any) -> dict[str, tuple[str, Any]]:
    """The table of config keys for `DeepseekMoE`, with any `defaults` that differ from DeepSeek-V3's."""
    return adapted_keys(_DEEPSEEK_KEYS, without, defaults)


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
