"""DeepSeek-V2-Lite: MLA, shared experts and softmax routing. The larger V2 routes by groups in a way of its own."""

from megalm.config.registry import register
from megalm.families.deepseek_v3 import DeepseekV3
from megalm.families.llama import adapted_keys


@register("family", "deepseek_v2")
class DeepseekV2(DeepseekV3):
    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        "experts": 64,
        "top_k": 6,
        "expert_hidden": 1408,
        "shared_experts": 2,
        "router_scores": "softmax",
        "normalize_top_k": False,
        "router_scale": 1.0,
        "balance_bias": False,
    }
    keys = adapted_keys(
        DeepseekV3.keys,
        without=("rotary_interleaved", "normalize_top_k", "expert_groups", "top_groups"),
        defaults={
            "layers": 32,
            "hidden": 4096,
            "heads": 32,
            "kv_heads": None,
            "ffn_hidden": 11008,
            "vocab_size": 102400,
            "max_positions": 2048,
            "experts": 64,
            "expert_hidden": 1407,
            "top_k": None,
            "shared_experts": 2,
            "first_dense_layers": 0,
            "router_scale": 1.0,
        },
    )
    fixed = {
        **DeepseekV3.fixed,
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "mlp_bias": False,
    }
    idle = (*DeepseekV3.idle, "n_group", "topk_group")  # Greedy routing has no groups.
