"""The bytes that a layer saves for the backward pass of one micro-batch, and the scratch space that this pass needs."""

import functools

from megalm.config import ModelConfig
from megalm.training.run.planner.job import Layer, Step

_DELTA_RULE_CHUNK = 64
_QUERIES_AT_ONCE = 128  # In attention with sinks or soft-capping, where FlexAttention does not run it.
_INDEX_BYTES = 4 * 8  # Those that sort an MoE's row, and bring it back.


def norm_bytes(step: Step, width: float, kind: str = "rms") -> float:
    """Return the bytes per token that a norm saves: its input, or for the CPU's RMSNorm two fp32 tensors."""
    return width * (2 * 4 if kind.startswith("rms") and not step.on_gpu else step.number_bytes)


@functools.lru_cache(32)  # The ranks of a pipeline have the same kinds of layers.
def layer_activations(step: Step, layer: Layer, selective: bool = False) -> float:
    config, attentions = layer.config, 1 + layer.cross
    norms = 2 if config.norm_placement == "both" else 1
    around = norms * norm_bytes(step, step.hidden, config.norm)
    around += step.hidden * (step.number_bytes + (config.hidden_dropout_p > 0))
    inside = (
        _linear_attention(step, config) if layer.linear else attentions * _attention(step, layer, selective)
    )
    inside += _moe(step, layer, selective) if layer.sparse else _mlp(step, config, config.ffn_size, selective)
    inside += step.job.extra_activations * step.tokens / step.tensor * step.number_bytes
    return (attentions + 1) * step.local_tokens * around + inside


@functools.lru_cache(32)
def layer_scratch(step: Step, layer: Layer, selective: bool) -> float:
    """Return the most that a layer's backward pass holds beside the saved activations."""
    config, size = layer.config, step.number_bytes
    in_attention = _scores(step, layer) * (size + (1 + 2 * size) * selective)
    inputs = (1 + config.gated) / step.tensor
    if not layer.sparse:
        return max(in_attention, step.tokens * config.ffn_size * inputs * size)
    results = step.hidden * (1 + (step.expert > 1))  # Rows that have travelled are sorted once more.
    in_experts = step.expert_rows(config) * (results + config.expert_hidden * inputs) * size
    if step.on_gpu and size == 2:  # The grouped kernel writes a weight gradient before it is accumulated.
        in_experts += size * layer.routed * (1 + config.gated) / (2 + config.gated)
    return max(in_attention, in_experts, step.tokens * config.shared_size * inputs * size)


def _gathered_input(step: Step) -> float:
    """Return what a sublayer saves in addition if the block all-gathers its input under sequence parallelism."""
    return (step.tokens - step.local_tokens) * step.hidden * step.number_bytes


def _scores(step: Step, layer: Layer) -> float:
    """Return how many attention scores a layer saves. A fused kernel saves none."""
    config, keys = layer.config, float(step.length + (layer.config.memory or 0))
    if layer.linear:
        return 0
    drops = config.attention_dropout_p > 0
    has_keyed_dropout = drops and (not step.on_gpu or step.job.config.is_exact)
    if not (has_keyed_dropout or config.positions.startswith(("relative", "buckets", "alibi_learned"))):
        if not (config.attention_sinks or config.attention_softcap) or (step.on_gpu and not drops):
            return 0
        keys = min(keys, (keys + _QUERIES_AT_ONCE) / 2, (layer.window or keys) + _QUERIES_AT_ONCE)
    return step.tokens * keys * config.heads / step.tensor


def _attention(step: Step, layer: Layer, selective: bool) -> float:
    config, size, scores = layer.config, step.number_bytes, _scores(step, layer)
    queries, keys = step.head_widths(config)
    outputs = config.heads // step.tensor * config.value_width
    saved: float = step.tokens * 2 * outputs * config.attention_gate * size
    rotary = config.positions.startswith(("rotary", "xpos"))
    # The values are a view, which keeps the queries and keys from before RoPE alive.
    widths = 2 * queries + 2 * keys + (queries + keys) * (rotary + 2 * bool(config.qk_norm))
    if config.kv_lora_rank:
        latents = config.kv_lora_rank + (config.q_lora_rank or 0)
        saved += step.tokens * (norm_bytes(step, latents) + latents * size) + _gathered_input(step)
        widths = 4 * queries + (queries if step.context > 1 else outputs)
    if not scores:
        widths += queries * ((step.context > 1) + config.attention_sinks)
    elif not selective:
        widths = 4 * queries + (3 * queries + 3 * keys) * bool(config.qk_norm)
        saved += scores * size * (1 + bool(config.attention_softcap))
        saved += scores * (1 + size) * (config.attention_dropout_p > 0)
    return saved + step.tokens * widths * size


def _linear_attention(step: Step, config: ModelConfig) -> float:
    """In half precision on a GPU, it assumes flash-linear-attention's kernels. The PyTorch form works in fp32."""
    sizes, size, chunk = config.linear_sizes, step.number_bytes, min(_DELTA_RULE_CHUNK, step.length)
    keys, values = sizes.key_heads * sizes.key_size, sizes.value_heads * sizes.value_size
    repeated_keys, overlaps = sizes.value_heads * sizes.key_size, sizes.value_heads * chunk
    convolved = 2 * keys + values
    copies = 3 + (config.linear_conv_size - 1) * step.job.config.data.reset_attention
    around = size * ((1 + copies) * convolved + 4 * values) + 4 * 2 * keys
    around += 4 * values * (1 if step.on_gpu else 2)  # The norm of the heads.
    if step.on_gpu and size == 2:
        recurrence: float = size * (2 * repeated_keys + values + overlaps)
    else:
        states = repeated_keys * sizes.value_size / chunk
        recurrence = 4 * (4 * repeated_keys + 4 * values + 9 * overlaps + 2 * states)
    return step.tokens * (around + recurrence) / step.tensor


def _inner_bytes(step: Step, config: ModelConfig, selective: bool) -> float:
    """Return the bytes that an MLP saves for each of a token's inner features."""
    inputs = 1 + config.gated
    copies = inputs if selective else 2 * inputs + 3 * (config.activation == "clamped_swiglu")
    if config.activation == "relu" and not config.activation_dropout_p:
        copies = 1  # ReLU's backward pass needs only its result.
    return copies * step.number_bytes + (config.activation_dropout_p > 0 and not selective)


def _mlp(step: Step, config: ModelConfig, inner_size: int, selective: bool) -> float:
    return step.tokens * inner_size / step.tensor * _inner_bytes(step, config, selective)


def _moe(step: Step, layer: Layer, selective: bool) -> float:
    config, size = layer.config, step.number_bytes
    # A row's inner features are saved once more, after they are multiplied by its routing weight.
    inner = config.expert_hidden * (_inner_bytes(step, config, selective) + size * (not selective))
    bias = step.hidden * size * config.expert_bias
    for_each_row = step.hidden * size + (inner + bias) / step.tensor + _INDEX_BYTES * (1 + (step.expert > 1))
    for_each_token = 4 * config.experts + step.hidden * size * config.shared_expert_gate
    saved = step.expert_rows(config) * for_each_row + step.tokens * for_each_token + _gathered_input(step)
    if (
        step.fsdp_ignores_experts and size == 2
    ):  # They are fp32, and each pass saves a copy in half precision.
        saved += size * layer.routed
    return saved + _mlp(step, config, config.shared_size, selective)
