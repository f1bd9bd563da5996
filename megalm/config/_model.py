"""The model section of the config. An architecture is a name for some defaults of its keys."""

from typing import Any, Literal, Self

from pydantic import model_validator

from megalm.config._values import Count, Positive, Rate, Section, Size, Text

_MBART = {"activation": "gelu", "embedding_norm": True, "init": "normal", "max_positions": 1024}
_ARCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "mbart": _MBART | {"token_layout": "mbart"},
    "bart": _MBART | {"token_layout": "bart", "post_norm": True},
    "gpt2": {},
    "transformer_xl": {"positions": "relative"},
    "llama": {
        "norm": "rms",
        "positions": "rotary",
        "activation": "swiglu",
        "bias": False,
        "tie_embeddings": False,
        "dropout": 0.0,
    },
}
_KEYS_OF_SCHEMES = {
    **dict.fromkeys(("rotary_base", "rotary_stretch", "rotary_original_positions"), "rotary"),
    **dict.fromkeys(("memory", "attention_span"), "relative"),
}
_ENCODER_KEYS = ("layers", "heads", "ffn_hidden", "positions", "post_norm")
_FFN_MULTIPLE = 256

Positions = Literal["learned", "sinusoidal", "rotary", "alibi", "relative", "none"]


class ModelConfig(Section):
    """The network. The defaults below are GPT-2's, and [models.md](models.md) lists those of each `arch`."""

    arch: Literal["gpt2", "llama", "transformer_xl", "mbart", "bart"] = "gpt2"
    """The architecture. The last two have an encoder."""
    layers: Size = 12
    """Transformer blocks of the decoder."""
    hidden: Size = 768
    """The width of the residual stream."""
    heads: Size = 12
    """Attention heads."""
    kv_heads: Size | None = None
    """Key-value heads, each shared by a group of the heads. By default one for each."""
    head_size: Size | None = None
    """The width of a head. By default `hidden` over `heads`."""
    ffn_hidden: Size | None = None
    """The width inside the feed-forward layers. By default 4 x `hidden`, or 8/3 x if gated, rounded up to 256s."""
    vocab_size: Size | None = None
    """By default the tokenizer's."""
    max_positions: Size | None = None
    """The longest sequence that the model reads at once. By default `data.seq_len`."""
    activation: Literal["gelu_tanh", "gelu", "relu", "relu2", "silu", "swiglu", "geglu"] = "gelu_tanh"
    """Of the feed-forward layers. relu2 is the squared ReLU, and the last two are gated."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_eps: Positive = 1e-5
    """The epsilon of the norms."""
    post_norm: bool = False
    """Norm after each residual sum, with no final norm."""
    embedding_norm: bool = False
    """Put a norm after the embeddings."""
    qk_norm: bool = False
    """Put an RMSNorm on each head's queries and keys."""
    bias: bool = True
    """Whether linear layers and LayerNorms have biases."""
    tie_embeddings: bool = True
    """Whether the output head is the token table."""
    output_bias: bool = False
    """Give the output head a bias."""
    scale_embedding: bool = False
    """Multiply token embeddings by sqrt(`hidden`), which sinusoidal positions would otherwise drown."""
    positions: Positions = "learned"
    """How the model knows the order of the tokens."""
    rotary_base: Positive = 10000.0
    """The base of the rotary frequencies."""
    rotary_stretch: Positive = 1.0
    """Slow the rotary frequencies by this factor, to reach a longer context."""
    rotary_original_positions: Size | None = None
    """The context before that stretch. If it is given, only the slow frequencies are stretched, as in Llama 3.1."""
    memory: Count | None = None
    """Earlier tokens whose states each layer keeps, with relative positions. By default `data.seq_len`."""
    attention_span: Size | None = None
    """How many positions a query sees, its own included, with relative positions. By default `data.seq_len`."""
    encoder_layers: Size | None = None
    """By default the decoder's, as are the next four."""
    encoder_heads: Size | None = None
    """The encoder's `heads`."""
    encoder_ffn_hidden: Size | None = None
    """The encoder's `ffn_hidden`."""
    encoder_positions: Positions | None = None
    """The encoder's `positions`."""
    encoder_post_norm: bool | None = None
    """The encoder's `post_norm`."""
    token_layout: Literal["mbart", "mbart25", "mbart50", "bart"] | None = None
    """Where an encoder-decoder's [tags and end tokens](translation.md#token-layouts) stand."""
    init: Literal["scaled", "normal"] = "scaled"
    """How weights start. `scaled` is `normal` with output projections divided by sqrt(2 x `layers`)."""
    init_std: Positive = 0.02
    """The spread of the initial weights."""
    dropout: Rate = 0.1
    """Every dropout rate that is not set on its own."""
    attention_dropout: Rate | None = None
    """Dropout of attention probabilities."""
    hidden_dropout: Rate | None = None
    """Dropout of embeddings and of each sublayer's output."""
    activation_dropout: Rate | None = None
    """Dropout inside the feed-forward layers. By default `dropout` with an encoder, and else none."""
    init_from: Text | None = None
    """A run, a checkpoint, a model folder or a hub name. It gives the weights, the shape and the tokenizer."""

    @model_validator(mode="after")
    def _take_arch_defaults(self) -> Self:
        # Past the frozen model's guard, so that these keys still count as not set.
        for key, value in _ARCH_DEFAULTS[self.arch].items():
            if key not in self.model_fields_set or getattr(self, key) is None:
                vars(self)[key] = value
        return self

    @property
    def has_encoder(self) -> bool:
        return self.arch in ("mbart", "bart")

    @property
    def encoder(self) -> Self:
        """This section, with the encoder's values under the plain keys."""
        own = {key: getattr(self, f"encoder_{key}") for key in _ENCODER_KEYS}
        return self.model_copy(update={key: value for key, value in own.items() if value is not None})

    def _stacks(self) -> dict[str, Self]:
        """By the prefix of their keys."""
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
                raise ValueError(
                    f"Rotary positions turn pairs of features, and a head has {stack.head_width}"
                )
        schemes = {stack.positions for stack in self._stacks().values()}
        if self.has_encoder and "relative" in schemes:
            raise ValueError(f"Relative positions only look back, so model.arch={self.arch} cannot have them")
        for key, scheme in _KEYS_OF_SCHEMES.items():
            if scheme not in schemes and (getattr(self, key) or None) != type(self).model_fields[key].default:
                raise ValueError(f"model.{key} means nothing where model.positions is {self.positions}")
        for key in () if self.has_encoder else ("token_layout", *(f"encoder_{key}" for key in _ENCODER_KEYS)):
            if getattr(self, key) is not None:
                raise ValueError(
                    f"model.{key} means nothing where model.arch is {self.arch}, with no encoder"
                )

    def split_problem(self, tensor: int) -> str | None:
        """Why `tensor` ranks cannot split this model, with the sizes that can."""
        sizes = {"heads": self.heads, "kv_heads": self.kv_head_count, "ffn_hidden": self.ffn_size}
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
        """What saved weights depend on, by key, with the sizes that are left open filled in."""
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
        return {*_KEYS_OF_SCHEMES, "token_layout", *([] if self.has_position_table else ["max_positions"])}

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def ffn_size(self) -> int:
        gated = -(-8 * self.hidden // (3 * _FFN_MULTIPLE)) * _FFN_MULTIPLE
        return self.ffn_hidden or (gated if self.gated else 4 * self.hidden)

    @property
    def drops_out(self) -> bool:
        return bool(self.attention_rate or self.hidden_rate or self.activation_rate)

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def hidden_rate(self) -> float:
        return self.dropout if self.hidden_dropout is None else self.hidden_dropout

    @property
    def activation_rate(self) -> float:
        return self.dropout * self.has_encoder if self.activation_dropout is None else self.activation_dropout


_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")
_TRAINING_KEYS = ("init", "init_std", "init_from", *_RATES)
SHAPE_KEYS = tuple(key for key in ModelConfig.model_fields if key not in _TRAINING_KEYS)
