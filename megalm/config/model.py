"""The model section of the config."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ValidationError, model_validator

from megalm.config.registry import NORM_NAMES, Part, find_part
from megalm.config.research import ADDITIONS, DRAWING_KEYS, NEEDS, ResearchKeys, TuningKeys, research_problems
from megalm.config.values import Count, Options, Positive, Rate, Section, Size, Text, why_refused

if TYPE_CHECKING:
    from megalm.families import Family

# The kind of part that each of these keys names.
_PART_KINDS = {"arch": "family", "attention": "attention", "mlp": "mlp", "norm": "norm"}
_KEYS_OF_SCHEMES = {
    **dict.fromkeys(("rotary_base", "rotary_stretch", "rotary_original_positions"), "rotary"),
    **dict.fromkeys(("memory", "attention_span"), "relative"),
    "rotary_width": "rotary_pairs",
}
_ENCODER_KEYS = ("layers", "heads", "ffn_hidden", "positions", "post_norm")
_FFN_MULTIPLE = 256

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


class _PlainKeys(Section):
    arch: Text = "gpt2"
    """The model family, which sets the defaults of the other keys: `gpt2`, `llama`, `transformer_xl`, `t5_decoder`,
    the encoder-decoders `mbart` and `bart`, or a [registered](extending.md) family."""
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
    activation: Literal["gelu_tanh", "gelu", "relu", "relu2", "silu", "swiglu", "geglu"] = "gelu_tanh"
    """The activation function of the MLP. `relu2` is the squared ReLU, and `swiglu` and `geglu` are gated."""
    norm: Text = "layer"
    """`layer` for LayerNorm, `rms` for RMSNorm, or the name of a [registered](extending.md) norm."""
    norm_eps: Positive = 1e-5
    """The epsilon of the norms."""
    post_norm: bool = False
    """Normalize after each residual sum, and not before each sublayer. The model then has no final norm."""
    embedding_norm: bool = False
    """Add a norm after the embeddings."""
    scale_attention: bool = True
    """Divide the attention scores by the square root of the head size."""
    qk_norm: bool = False
    """Apply an RMSNorm to each head's queries and keys (QK-norm)."""
    sliding_window: Size | None = None
    """Limit the decoder's attention to this many tokens, counting the query's own. By default there is no window."""
    full_attention_every: Size | None = None
    """With `sliding_window`, every n-th layer has no window: 4 means layers 4, 8, 12 and so on."""
    bias: bool = True
    """Whether linear layers and LayerNorms have biases."""
    tie_embeddings: bool = True
    """Whether the output head shares its weights with the token embedding."""
    output_bias: bool = False
    """Give the output head a bias."""
    scale_embedding: bool = False
    """Multiply the token embeddings by sqrt(`hidden`). Without that, sinusoidal positions drown them out."""
    scale_output: bool = False
    """Divide the final hidden states by sqrt(`hidden`) before the output head, as T5 does for a tied head."""
    positions: Positions = "learned"
    """The position encoding. `rotary` is RoPE as in Llama. [models.md](models.md) describes the others."""
    rotary_base: Positive = 10000.0
    """The base of RoPE's frequencies, which transformers calls `rope_theta`."""
    rotary_stretch: Positive = 1.0
    """The RoPE scaling factor. It divides the frequencies, to extend the context."""
    rotary_original_positions: Size | None = None
    """The context length before RoPE scaling. If it is set, only the low frequencies are scaled, as in Llama 3.1."""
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
    """The values of a registered family's own keys."""
    attention_options: Options = {}
    """The values of a registered attention's own keys."""
    mlp_options: Options = {}
    """The values of a registered MLP's own keys."""
    norm_options: Options = {}
    """The values of a registered norm's own keys."""


class _Keys(TuningKeys, ResearchKeys, _PlainKeys):
    """All keys, with their types and no other check."""


def _checked_defaults(family: "Family") -> dict[str, Any]:
    try:
        return _Keys.model_validate(family.defaults).model_dump(exclude_unset=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise ValueError(
            f"{type(family).__name__}.defaults sets {error['loc'][0]}, but {why_refused(error)}"
        ) from None


class ModelConfig(_Keys):
    """The model, by default GPT-2. See [models.md](models.md), and [options.md](options.md) from `experts` on."""

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        # These writes go past the frozen model's guard, so that the keys still count as not set.
        for key, value in _checked_defaults(self.family).items():
            if key not in self.model_fields_set or getattr(self, key) is None:
                vars(self)[key] = value
        for prefix in ("", "encoder_"):
            if tying := getattr(self, f"{prefix}tying"):
                vars(self)[f"{prefix}layers"] = len(tying)
        for key in _PART_KINDS:
            name = f"{key}_options"
            if part := self._part(key):
                vars(self)[name] = part.validate(getattr(self, name), f"model.{name}").model_dump(mode="json")
            elif getattr(self, name):
                raise ValueError(f"model.{name} means nothing unless model.{key} names a registered part")
        return self

    def _part(self, key: str) -> Part | None:
        name = getattr(self, key)
        if name is None or (key == "norm" and name in NORM_NAMES):
            return None
        return find_part(_PART_KINDS[key], name, f"model.{key}")

    def registered_part(self, key: str) -> Callable[..., Any]:
        """The class that `key` names, with its options filled in."""
        part = self._part(key)
        assert part is not None
        return part.bind(getattr(self, f"{key}_options"), f"model.{key}_options")

    @property
    def has_registered_parts(self) -> bool:
        """Whether any part of the model is a user's."""
        return any(part and not part.is_built_in for part in map(self._part, _PART_KINDS))

    @property
    def family(self) -> "Family":
        if not hasattr(family := self.registered_part("arch")(), "read_config"):
            raise ValueError(f"The family {self.arch} must be a subclass of megalm.Family")
        return family

    @property
    def has_encoder(self) -> bool:
        return getattr(find_part("family", self.arch, "model.arch").factory, "has_encoder", False)

    @property
    def encoder(self) -> Self:
        """A copy of this section with the encoder's values under the decoder's keys."""
        own = {key: getattr(self, f"encoder_{key}") for key in _ENCODER_KEYS}
        update = {key: value for key, value in own.items() if value is not None}
        update |= {"tying": self.encoder_tying, "adaptor_tying": self.encoder_adaptor_tying}
        return self.model_copy(update=update)

    @property
    def total_layers(self) -> int:
        return self.layers + (self.encoder.layers if self.has_encoder else 0)

    def _stacks(self) -> dict[str, Self]:
        """The decoder's config and any encoder's, by the prefix of their keys."""
        return {"": self, "encoder_": self.encoder} if self.has_encoder else {"": self}

    def check_shape(self) -> None:
        """Raise ValueError for keys that do not fit together."""
        for prefix, stack in self._stacks().items():
            heads = f"model.{prefix}heads ({stack.heads})"
            if self.head_size is None and self.hidden % stack.heads:
                raise ValueError(f"{heads} must divide model.hidden ({self.hidden})")
            if stack.heads % stack.kv_head_count:
                raise ValueError(f"model.kv_heads ({self.kv_heads}) must divide {heads}")
            if stack.positions == "rotary" and stack.head_width % 2:
                raise ValueError(f"RoPE rotates pairs of features, and a head has {stack.head_width}")
            if stack.positions == "xpos" and stack.head_width % 4:
                raise ValueError(
                    f"xpos rotates pairs in half of a head's features, and a head has {stack.head_width}"
                )
            if stack.positions == "alibi_halves" and (not prefix or stack.heads % 2):
                raise ValueError("alibi_halves is for model.encoder_positions, with an even number of heads")
            if stack.positions == "buckets_both" and not prefix:
                raise ValueError("buckets_both looks ahead too, so it is for model.encoder_positions")
            rotated = stack.rope_width
            if stack.positions == "rotary_pairs" and (rotated % 2 or not 0 < rotated <= stack.head_width):
                raise ValueError(
                    f"rotary_pairs rotates pairs, in {rotated} of a head's {stack.head_width} features"
                )
            if not self.scale_attention and stack.positions.startswith("relative"):
                raise ValueError(
                    "Relative positions are scaled with the scores, so they need model.scale_attention"
                )
            for problem in research_problems(stack, prefix):
                raise ValueError(problem)
        for key in self.changed(*NEEDS):
            if not getattr(self, NEEDS[key]):
                raise ValueError(f"model.{key} means nothing without model.{NEEDS[key]}")
        if self.full_attention_every and not self.sliding_window:
            raise ValueError("model.full_attention_every means nothing without model.sliding_window")
        if self.mlp and self.experts:
            raise ValueError("model.mlp and model.experts each replace the MLP. Remove one of them")
        schemes = {stack.positions for stack in self._stacks().values()}
        if self.has_encoder and schemes & {"relative", "relative_capped"}:
            raise ValueError(f"Relative positions only look back, so model.arch={self.arch} cannot have them")
        for key, scheme in _KEYS_OF_SCHEMES.items():
            if scheme not in schemes and (getattr(self, key) or None) != type(self).model_fields[key].default:
                raise ValueError(f"model.{key} means nothing where model.positions is {self.positions}")
        for key in () if self.has_encoder else self.changed(*_NEED_AN_ENCODER):
            raise ValueError(f"model.{key} means nothing where model.arch is {self.arch}, with no encoder")

    def split_problem(self, tensor: int) -> str | None:
        """Why `tensor` ranks cannot split this model, with the sizes that can."""
        sizes = {"heads": self.heads, "kv_heads": self.kv_head_count, "ffn_hidden": self.ffn_size}
        if self.experts:
            sizes["expert_hidden"] = self.expert_hidden
        if self.has_encoder:
            sizes |= {"encoder_heads": self.encoder.heads, "encoder_ffn_hidden": self.encoder.ffn_size}
        fits = [str(n) for n in range(1, self.heads + 1) if not any(size % n for size in sizes.values())]
        for key, size in sizes.items():
            if size % tensor:
                return (
                    f"({tensor}) must divide model.{key} ({size}), since each rank takes an equal share. "
                    f"This model splits over {', '.join(fits)} rank(s)."
                )
        return None

    def shape(self) -> dict[str, Any]:
        """The keys that saved weights depend on, with the default sizes filled in."""
        sizes = {"kv_heads": self.kv_head_count, "head_size": self.head_width, "ffn_hidden": self.ffn_size}
        if self.has_encoder:
            sizes |= {f"encoder_{key}": getattr(self.encoder, key) for key in _ENCODER_KEYS}
            sizes["encoder_ffn_hidden"] = self.encoder.ffn_size
        return {key: getattr(self, key) for key in SHAPE_KEYS} | sizes

    @property
    def has_position_table(self) -> bool:
        """Whether `max_positions` is a hard limit."""
        return any(stack.positions == "learned" for stack in self._stacks().values())

    @property
    def context_keys(self) -> set[str]:
        """The keys of the shape that no tensor depends on, so that a fine-tuning run may change them."""
        streaming = ("causal_encoder", "wait_k")
        return {
            *_KEYS_OF_SCHEMES,
            *streaming,
            *("token_layout", "sliding_window", "full_attention_every"),
            *([] if self.has_position_table else ["max_positions"]),
        }

    @property
    def addition_keys(self) -> set[str]:
        """The keys of the shape that only add tensors, so that a fine-tuning run may turn them on."""
        return set(ADDITIONS)

    @property
    def inner_size(self) -> int:
        """The width inside a feed-forward layer or one of its experts."""
        return self.expert_hidden if self.experts else self.ffn_size

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def rope_width(self) -> int:
        return self.rotary_width or self.head_width // 8 * 2

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def ffn_size(self) -> int:
        gated = math.ceil(8 * self.hidden / (3 * _FFN_MULTIPLE)) * _FFN_MULTIPLE
        return self.ffn_hidden or (gated if self.gated else 4 * self.hidden)

    @property
    def drops_out(self) -> bool:
        """Whether a training pass may draw random numbers, and so needs RNG keys."""
        probabilities = (self.attention_dropout_p, self.hidden_dropout_p, self.activation_dropout_p)
        return any(probabilities) or bool(self.changed(*DRAWING_KEYS)) or self.has_registered_parts

    @property
    def attention_dropout_p(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def hidden_dropout_p(self) -> float:
        return self.dropout if self.hidden_dropout is None else self.hidden_dropout

    @property
    def activation_dropout_p(self) -> float:
        if self.activation_dropout is not None:
            return self.activation_dropout
        return self.dropout if self.family.drops_activations else 0.0


_NEED_AN_ENCODER = ("token_layout", "wait_k", *(key for key in ModelConfig.model_fields if "encoder" in key))
# A resumed run follows these, but saved weights do not depend on them.
TRAINING_KEYS = ("layer_drop", "mixed_wait_k", "adaptor_dropout", "prompt_dropout", "train_only")
_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")
_START = ("init", "init_std", "init_from", "prompt_init_std", "prompt_from_vocabulary")
SHAPE_KEYS = tuple(key for key in ModelConfig.model_fields if key not in (*TRAINING_KEYS, *_RATES, *_START))
