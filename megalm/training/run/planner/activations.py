"""The bytes that a layer saves for the backward pass of one micro-batch, and the scratch space that this pass needs."""

import functools

from megalm.config import ModelConfig
from megalm.training.run.planner.job import Layer, Step

_DELTA_RULE_CHUNK = 64
_QUERIES_AT_ONCE = 128  # In attention with sinks or soft-capping, where FlexAttention does not run it.
_SCORES_AT_ONCE = 2**24  # In all-gathered attention, where flash attention does not run it.
_INDEX_BYTES = 4 * 8  # Those that sort an MoE's row, and bring it back.


def norm_bytes(step: Step, width: float, kind: str = "rms") -> float:
    """Return the bytes per token that a norm saves: its input, or for the CPU's RMSNorm two fp32 tensors."""
    return width * (2 * 4 if kind.startswith("rms") and not step.on_gpu else step.number_bytes)


def _input_bytes(step: Step) -> int:
    """Return the bytes that a projection saves for each number of its input."""
    return 1 if step.fp8 else step.number_bytes


@functools.lru_cache(32)  # The ranks of a pipeline have the same kinds of layers.
def layer_activations(step: Step, layer: Layer, selective: bool = False) -> float:
    config, attentions = layer.config, 1 + layer.cross
    norms = 2 if config.norm_placement == "both" else 1
    around = norms * norm_bytes(step, step.hidden, config.norm)
    around += step.hidden * (_input_bytes(step) + (config.hidden_dropout_p > 0))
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
    if step.gathering > 1:
        in_attention = _gathered_scratch(step, layer)
    inputs = (1 + config.gated) / step.tensor
    if not layer.sparse:
        return max(in_attention, step.tokens * config.ffn_size * inputs * size)
    results = step.hidden * (1 + (step.expert > 1))  # Rows that have travelled are sorted once more.
    in_experts = step.expert_rows(config) * (results + config.expert_hidden * inputs) * size
    if step.on_gpu and size == 2:  # The grouped kernel writes a weight gradient before it is accumulated.
        in_experts += size * layer.routed * (1 + config.gated) / (2 + config.gated)
    return max(in_attention, in_experts, step.tokens * config.shared_size * inputs * size)


def weight_gradient_operands(step: Step, layer: Layer) -> float:
    """Return what a layer keeps while its weight gradients are postponed: each matmul's input and output gradient."""
    config, kept = layer.config, float(step.tokens * layer.operands * _input_bytes(step))
    if layer.sparse:
        features = 2 * step.hidden + (2 + config.gated) * config.expert_hidden / step.tensor
        kept += step.expert_rows(config) * features * step.number_bytes
    return kept


def _gathered_scratch(step: Step, layer: Layer) -> float:
    """Return what the backward pass of attention holds if context ranks all-gather their keys and values."""
    size, halo = step.number_bytes, step.halo(layer)
    query_width, key_width = step.head_widths(layer.config)
    keys = step.length if halo is None else step.length // step.gathering + halo
    fetched = step.rows * keys * 2 * key_width / step.head_shards
    # The keys and values, the fp32 sum of their gradients, and one chunk's gradients. Then the traded queries.
    scratch = fetched * (2 * size + 4) + 5 * step.tokens * query_width * size
    if step.on_gpu and size == 2:
        return scratch
    by_query = step.rows * keys * layer.config.heads / step.tensor / step.head_shards
    queries = min(step.length / step.gathering / 2, _QUERIES_AT_ONCE, max(8, _SCORES_AT_ONCE / by_query))
    return scratch + 4 * fetched + 5 * 4 * by_query * queries  # The reference kernel works in fp32.


def _gathered_input(step: Step) -> float:
    """Return what a sublayer saves in addition if the block all-gathers its input under sequence parallelism."""
    return (step.tokens - step.local_tokens) * step.hidden * step.number_bytes


def _scores(step: Step, layer: Layer) -> float:
    """Return how many attention scores a layer saves. A fused kernel saves none."""
    config, keys = layer.config, float(step.length + (layer.config.memory or 0))
    if layer.linear or step.gathering > 1:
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
    if (
        step.gathering > 1
    ):  # It copies the keys and values into one tensor, so only unrotated queries are a view.
        widths = 2 * queries + 2 * keys * (1 if rotary else 2) + 2 * (queries + keys) * bool(config.qk_norm)
    if config.kv_lora_rank:
        latents = config.kv_lora_rank + (config.q_lora_rank or 0)
        saved += step.tokens * (norm_bytes(step, latents) + latents * size) + _gathered_input(step)
        widths = 4 * queries + (queries if step.head_shards > 1 else outputs)
    if not scores:
        widths += queries * (config.attention_sinks and step.gathering == 1)
        # The output projection saves a copy of the result, if that has been quantized or has travelled.
        saved += step.tokens * queries * _input_bytes(step) * (step.fp8 or step.head_shards > 1)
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
    quantized = (step.number_bytes - _input_bytes(step)) * (not selective)  # The output projection's input.
    return step.tokens * inner_size / step.tensor * (_inner_bytes(step, config, selective) - quantized)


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
