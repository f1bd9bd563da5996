"""The keys of the model section that describe the architecture. model.py derives values from them and checks them."""

from typing import Annotated, Literal

from pydantic import Field, WrapValidator

from megalm.config.values import Count, ListOf, Options, Positive, Rate, Section, Size, Text, or_else

Positions = Literal[
    "learned",
    "sinusoidal",
    "rotary",
    "rotary_pairs",
    "xpos",
    "alibi",
    "alibi_learned",
    "alibi_halves",
    "buckets",
    "buckets_both",
    "relative",
    "relative_capped",
    "none",
]


class ArchitectureKeys(Section):
    arch: Text = "gpt2"
    """The model family, which sets the defaults of the other keys. It is one of the [table of
    families](models.md#families), such as `gpt2`, `llama`, `qwen3_moe`, `transformer_xl`, `t5_decoder`, `mbart` or
    `bart`, or a [registered](extending.md) family. With `transformers`, it is
    [any causal model of that library](models.md#any-other-model-of-transformers)."""
    layers: Size = 12
    """The number of transformer blocks in the decoder."""
    hidden: Size = 768
    """The hidden size, which is the width of the residual stream."""
    heads: Size = 12
    """The number of attention heads."""
    kv_heads: Size | None = None
    """The number of key-value heads, for grouped-query attention (GQA). By default it equals `heads`."""
    head_size: Size | None = None
    """The dimension of each attention head. By default it is `hidden / heads`."""
    ffn_hidden: Size | None = None
    """The intermediate size of the MLP. By default it is 4 x `hidden`, or for a gated activation 8/3 x `hidden`,
    rounded up to a multiple of 256."""
    vocab_size: Size | None = None
    """The size of the vocabulary. By default it is the tokenizer's."""
    max_positions: Size | None = None
    """The context length, which is the longest sequence that the model reads. By default it is `data.seq_len`."""
    activation: Literal["gelu_tanh", "gelu", "relu", "relu2", "silu", "swiglu", "geglu", "clamped_swiglu"] = (
        "gelu_tanh"
    )
    """The activation function of the MLP. `relu2` is the squared ReLU, and the last three are gated.
    `clamped_swiglu` is gpt-oss's: (up + 1) x gate x sigmoid(1.702 x gate), with both inputs clamped."""
    swiglu_limit: Positive = 7.0
    """The value at which `clamped_swiglu` clamps its inputs."""
    norm: Text = "layer"
    """`layer` for LayerNorm, `rms` for RMSNorm, `rms_zero_centered` for an RMSNorm that multiplies by 1 + its weight,
    or the name of a [registered](extending.md) norm."""
    norm_eps: Positive = 1e-5
    """The epsilon of the norms."""
    post_norm: bool = False
    """Normalize after each residual sum, and not before each sublayer. The model then has no final norm."""
    norm_placement: Literal["input", "output", "both"] = "input"
    """Whether a block normalizes each sublayer's input (pre-norm), its output before the residual sum (as in OLMo 2),
    or both (as in Gemma 3)."""
    parallel_residual: bool = False
    """Run attention and the MLP on the same input, and add both to the residual stream, as in GPT-NeoX."""
    embedding_norm: bool = False
    """Add a norm after the embeddings."""
    scale_attention: bool = True
    """Divide the attention scores by the square root of the head size."""
    attention_scale: Positive | None = None
    """Multiply the attention scores by this, in place of 1 / sqrt(`head_size`)."""
    qk_norm: Annotated[bool | Literal["projection"], WrapValidator(or_else("true, false or projection"))] = (
        False
    )
    """Apply an RMSNorm to the queries and keys (QK-norm). `true` normalizes each head, as in Qwen3, and `projection`
    all heads together, as in OLMo 2."""
    sliding_window: Size | None = None
    """Limit the decoder's attention to this many tokens, counting the query's own. `null` means no window."""
    full_attention_every: Size | None = None
    """With `sliding_window` or `linear_attention`, every n-th layer has full attention: 4 means layers 4, 8, 12 and
    so on."""
    full_attention_layers: ListOf[Size] = []
    """More layers that have full attention, numbered from 1."""
    bias: bool = True
    """Whether linear layers and LayerNorms have biases."""
    attention_bias: bool | None = None
    """Whether the attention's linear layers have biases. By default it follows `bias`."""
    qkv_bias: bool | None = None
    """Whether the query, key and value projections have biases. By default it follows `attention_bias`."""
    tie_embeddings: bool = True
    """Whether the output head shares its weights with the token embedding."""
    output_bias: bool = False
    """Give the output head a bias."""
    scale_embedding: bool = False
    """Multiply the token embeddings by sqrt(`hidden`). Without that, sinusoidal positions drown them out."""
    scale_output: bool = False
    """Divide the final hidden states by sqrt(`hidden`) before the output head, as T5 does for a tied head."""
    logit_softcap: Positive | None = None
    """Replace each logit x by cap x tanh(x / cap), as Gemma 2 does."""
    mtp_layers: Count = 0
    """Multi-token prediction, as in DeepSeek-V3: this many extra blocks each learn to predict one token further ahead.
    They run only in training."""
    positions: Positions = "learned"
    """The position encoding. `rotary` is RoPE as in Llama. [models.md](models.md) describes the others."""
    rotary_base: Positive = 10000.0
    """The base of RoPE's frequencies, which transformers calls `rope_theta`."""
    rotary_stretch: Positive = 1.0
    """The RoPE scaling factor. It divides the frequencies, to extend the context."""
    rotary_original_positions: Size | None = None
    """The context length before RoPE scaling. If it is set, only the low frequencies are scaled, as in Llama 3.1 or
    by `yarn`."""
    rotary_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each head's features that `positions: rotary` rotates (partial RoPE)."""
    rotary_interleaved: bool = False
    """Have `positions: rotary` pair adjacent features, as DeepSeek does, and not the two halves of a head."""
    window_rotary_base: Positive | None = None
    """Give the layers with a sliding window their own RoPE, with this base and no scaling."""
    no_rope_every: Size | None = None
    """Every n-th layer applies no RoPE (NoPE): 4 means layers 4, 8, 12 and so on."""
    yarn: bool = False
    """Scale RoPE by YaRN, from `rotary_original_positions` tokens to `rotary_stretch` times as many."""
    yarn_beta_fast: Positive = 32.0
    """YaRN does not scale the frequencies that rotate more often than this within the original context."""
    yarn_beta_slow: Positive = 1.0
    """YaRN fully scales the frequencies that rotate less often than this within the original context."""
    yarn_attention_factor: Positive | None = None
    """YaRN multiplies the rotated queries and keys by this. By default it is 1 + ln(`rotary_stretch`) / 10."""
    yarn_truncate: bool = True
    """Round the two ends of YaRN's ramp outward to whole frequencies."""
    rotary_width: Size | None = None
    """How many features of each head `positions: rotary_pairs` rotates. By default it is a quarter of them."""
    memory: Count | None = None
    """Transformer-XL's memory: how many earlier tokens' hidden states each layer keeps. It needs `positions:
    relative`. By default it is `data.seq_len`."""
    attention_span: Size | None = None
    """With `positions: relative`, how many tokens a query sees, counting its own. By default it is `data.seq_len`."""
    encoder_layers: Size | None = None
    """The number of blocks in the encoder. By default this and the next four keys have the decoder's values."""
    encoder_heads: Size | None = None
    """The number of attention heads in the encoder."""
    encoder_ffn_hidden: Size | None = None
    """The intermediate size of the encoder's MLPs."""
    encoder_positions: Positions | None = None
    """The encoder's position encoding."""
    encoder_post_norm: bool | None = None
    """Whether the encoder normalizes after each residual sum."""
    token_layout: Literal["mbart", "mbart25", "mbart50", "bart"] | None = None
    """Where an encoder-decoder puts its [language tags and end tokens](translation.md#token-layouts)."""
    init: Literal["scaled", "normal", "xavier", "kaiming", "depth_scaled_xavier", "t5"] = "scaled"
    """The scheme of the initial weights. `scaled` is GPT-2's: it is `normal`, with the std of the output projections
    divided by sqrt(2 x `layers`)."""
    init_std: Positive = 0.02
    """The std of the initial weights under `scaled` and `normal`. Added modules such as adaptors always use it."""
    mup_base_hidden: Size | None = None
    """Use [maximal-update parametrisation](backends.md#mup) (muP): `optim.lr` and `init_std` are those that were tuned
    on a model with this `hidden`."""
    dropout: Rate = 0.1
    """The dropout probability, wherever one of the next three keys does not set another."""
    attention_dropout: Rate | None = None
    """The dropout probability of the attention weights."""
    hidden_dropout: Rate | None = None
    """The dropout probability of the embeddings and of each sublayer's output."""
    activation_dropout: Rate | None = None
    """The dropout probability inside the MLP. By default it is `dropout` in mBART, BART and T5, and otherwise 0."""
    init_from: Text | None = None
    """Start from the weights of a run folder, a checkpoint, a model folder or a Hugging Face Hub name. The model's
    shape and tokenizer come from there too."""
    attention: Text | None = None
    """The name of a [registered](extending.md) attention, which replaces self-attention in every layer."""
    mlp: Text | None = None
    """The name of a [registered](extending.md) MLP, which replaces the feed-forward layer in every layer."""
    arch_options: Options = {}
    """The values of a registered family's own keys. Those of `transformers` are `model_type`, `config` and
    `undeclared`."""
    attention_options: Options = {}
    """The values of a registered attention's own keys."""
    mlp_options: Options = {}
    """The values of a registered MLP's own keys."""
    norm_options: Options = {}
    """The values of a registered norm's own keys."""
