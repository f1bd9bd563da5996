"""A tiny model of each family, as transformers saves it."""

import json

import torch
from safetensors.torch import load_file, save_file

from megalm.convert import open_model
from tests.models import random_transformers

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
COMMON = {
    "num_hidden_layers": 3,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "pad_token_id": None,
}
GQA = {"num_key_value_heads": 2, "rms_norm_eps": 1e-2}
EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 3}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 8,
}
HYBRID = {
    **GQA,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
# Settings of transformers, as far from each family's defaults as it allows. Older spellings are among them.
PUBLISHED = {
    "llama": {**GQA, "attention_bias": True, "rope_theta": 30.0, "rope_scaling": YARN | {"truncate": False}},
    "qwen2": {**GQA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {**GQA, "head_dim": 12, "attention_bias": True, "rope_scaling": YARN | {"beta_fast": 2}},
    "mistral": {**GQA, "sliding_window": 5, "head_dim": 6},
    "ministral": {**GQA, "sliding_window": 5, "head_dim": 6, "layer_types": [FULL, SLIDING, FULL]},
    "gemma3_text": {
        **GQA,
        "head_dim": 12,
        "query_pre_attn_scalar": 7,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_theta": 90.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "olmo2": {**GQA, "attention_bias": True, "tie_word_embeddings": True},
    "olmo3": {
        **GQA,
        "sliding_window": 5,
        "layer_types": [SLIDING, SLIDING, FULL],
        "rope_scaling": YARN | {"attention_factor": 1.3},
    },
    "smollm3": {
        **GQA,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "mlp_bias": True,
    },
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 50, "layer_norm_eps": 1e-2},
    "mixtral": {**GQA, "num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {**GQA, **EXPERTS, "num_experts": 6, "mlp_only_layers": [1], "head_dim": 12},
    "deepseek_v3": {
        **EXPERTS,
        **MLA,
        "q_lora_rank": 10,
        "attention_bias": True,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "rope_scaling": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {**GQA, "num_local_experts": 6, "head_dim": 12, "sliding_window": 5, "swiglu_limit": 1.5},
    "qwen3_next": {
        **HYBRID,
        **EXPERTS,
        "num_experts": 6,
        "shared_expert_intermediate_size": 20,
        "full_attention_interval": 2,
        "attention_bias": True,
    },
    "qwen3_5_text": {**HYBRID, "layer_types": [LINEAR, LINEAR, FULL], "linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": {
        **HYBRID,
        **EXPERTS,
        "intermediate_size": None,
        "num_experts": 4,
        "shared_expert_intermediate_size": 20,
        "full_attention_interval": 2,
    },
    "gemma": {**GQA, "head_dim": 12, "hidden_act": "gelu", "attention_bias": True},
    "gemma2": {
        **GQA,
        "head_dim": 12,
        "query_pre_attn_scalar": 7,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "phi3": {**GQA, "sliding_window": 5, "partial_rotary_factor": 0.5, "resid_pdrop": 0.2},
    "glm": {**GQA, "head_dim": 12, "rope_theta": 30.0},
    "glm4": {
        **GQA,
        "head_dim": 8,
        "attention_bias": False,
        "partial_rotary_factor": 0.75,
        "rope_scaling": YARN,
    },
    "seed_oss": {**GQA, "head_dim": 12, "mlp_bias": True},
    "exaone4": {**GQA, "sliding_window": 5, "sliding_window_pattern": 2},
    "ernie4_5": {**GQA, "head_dim": 12, "use_bias": True},
    "starcoder2": {"num_key_value_heads": 2, "norm_epsilon": 1e-2, "sliding_window": 5},
    "qwen2_moe": {
        **GQA,
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 24,
        "mlp_only_layers": [0],
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
    },
    "olmoe": {**GQA, "num_experts": 4, "num_experts_per_tok": 2, "attention_bias": True},
    "flex_olmo": {**GQA, "num_experts": 3, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "deepseek_v2": {
        **EXPERTS,
        **MLA,
        "q_lora_rank": None,
        "n_routed_experts": 4,
        "first_k_dense_replace": 2,
        "routed_scaling_factor": 1.5,
        "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "glm4_moe": {
        **GQA,
        **EXPERTS,
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 4,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": {
        **EXPERTS,
        **MLA,
        "q_lora_rank": 10,
        "n_routed_experts": 4,
        "mlp_layer_types": ["dense", "sparse", "dense"],
    },
    "dots1": {
        **GQA,
        **EXPERTS,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
        "first_k_dense_replace": 2,
        "sliding_window": 5,
        "max_window_layers": 1,
        "attention_bias": True,
    },
    "minimax_m2": {**GQA, "head_dim": 12, "rotary_dim": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "ernie4_5_moe": {
        **GQA,
        "moe_intermediate_size": 12,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_layer_start_index": 0,
        "moe_layer_interval": 2,
    },
}
OTHERS = {
    "sequential gpt_neox": {"use_parallel_residual": False, "attention_bias": False, "rope_scaling": YARN},
    "unwindowed mistral": {**GQA, "sliding_window": None},
    "unwindowed gemma3_text": {**GQA, "head_dim": 8, "layer_types": [FULL] * 3},
    "soft-capped gemma3_text": {**GQA, "head_dim": 8, "final_logit_softcapping": 2.0},
    "sparse qwen3_moe": {
        **GQA,
        **EXPERTS,
        "num_experts": 4,
        "decoder_sparse_step": 2,
        "norm_topk_prob": True,
    },
    "plain deepseek_v3": {
        **EXPERTS,
        **MLA,
        "v_head_dim": 16,
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
    },
    "plain smollm3": {**GQA, "no_rope_layers": [1, 1, 1]},
}


def saved(folder, case, stacked=False, **changes):
    """The config.json has the settings as they were given, and leaves out those at their defaults."""
    kind, settings = case.split()[-1], COMMON | (PUBLISHED | OTHERS)[case] | changes
    model = random_transformers(kind, **json.loads(json.dumps(settings)))
    model.save_pretrained(folder, save_original_format=not stacked)
    sizes = {
        "vocab_size": 271,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **sizes, **settings}))
    return model


def saved_as_multimodal(folder, kind, prefix, vision):
    """The text model's tensors start with `prefix` and not with "model.", and one more belongs to `vision`."""
    model = saved(folder, kind)
    tensors = {
        name.replace("language_model.", "").replace("model.", prefix, 1): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {f"{vision}.patch.weight": torch.ones(3)}, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    settings = {"model_type": kind.removesuffix("_text"), "text_config": text, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(settings))
    return model


def opened(folder):
    with open_model(folder) as stored:
        return stored.build()
