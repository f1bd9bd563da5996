"""The model section of the config. An architecture is a name for some defaults of its keys."""

from typing import Any, Literal, Self

from pydantic import model_validator

from megalm.config._values import Count, Positive, Rate, Section, Size, Text

_ARCH_DEFAULTS: dict[str, dict[str, Any]] = {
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
_FFN_MULTIPLE = 256


class ModelConfig(Section):
    """The network. The defaults below are GPT-2's, and [models.md](models.md) lists those of each `arch`."""

    arch: Literal["gpt2", "llama", "transformer_xl"] = "gpt2"
    """The architecture."""
    layers: Size = 12
    """Transformer blocks."""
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
    qk_norm: bool = False
    """Put an RMSNorm on each head's queries and keys."""
    bias: bool = True
    """Whether linear layers and LayerNorms have biases."""
    tie_embeddings: bool = True
    """Whether the output head is the token table."""
    scale_embedding: bool = False
    """Multiply token embeddings by sqrt(`hidden`), which sinusoidal positions would otherwise drown."""
    positions: Literal["learned", "sinusoidal", "rotary", "alibi", "relative", "none"] = "learned"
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
    init_std: Positive = 0.02
    """The spread of the initial weights. Output projections take it over sqrt(2 x `layers`)."""
    dropout: Rate = 0.1
    """Every dropout rate that is not set on its own."""
    attention_dropout: Rate | None = None
    """Dropout of attention probabilities."""
    hidden_dropout: Rate | None = None
    """Dropout of embeddings and of each sublayer's output."""
    init_from: Text | None = None
    """A run, a checkpoint, a model folder or a hub name. It gives the weights, the shape and the tokenizer."""

    @model_validator(mode="after")
    def _take_arch_defaults(self) -> Self:
        # Past the frozen model's guard, so that these keys still count as not set.
        vars(self).update(
            {k: v for k, v in _ARCH_DEFAULTS[self.arch].items() if k not in self.model_fields_set}
        )
        return self

    def check_shape(self) -> None:
        """Raise ValueError for keys that do not fit together."""
        if self.head_size is None and self.hidden % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.hidden ({self.hidden})")
        if self.heads % self.kv_head_count:
            raise ValueError(f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})")
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(f"Rotary positions turn pairs of features, and a head has {self.head_width}")
        for key, scheme in _KEYS_OF_SCHEMES.items():
            if (
                self.positions != scheme
                and (getattr(self, key) or None) != type(self).model_fields[key].default
            ):
                raise ValueError(f"model.{key} means nothing where model.positions is {self.positions}")

    def split_problem(self, tensor: int) -> str | None:
        """Why `tensor` ranks cannot split this model, with the sizes that can."""
        sizes = {"heads": self.heads, "kv_heads": self.kv_head_count, "ffn_hidden": self.ffn_size}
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
        return {key: getattr(self, key) for key in SHAPE_KEYS} | sizes

    @property
    def context_keys(self) -> set[str]:
        """The keys of the shape that no tensor depends on, so that a fine-tuning run may change them."""
        return {*_KEYS_OF_SCHEMES, *(["max_positions"] if self.positions != "learned" else [])}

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
        return bool(self.attention_rate or self.hidden_rate)

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def hidden_rate(self) -> float:
        return self.dropout if self.hidden_dropout is None else self.hidden_dropout


_TRAINING_KEYS = ("init_std", "dropout", "attention_dropout", "hidden_dropout", "init_from")
SHAPE_KEYS = tuple(key for key in ModelConfig.model_fields if key not in _TRAINING_KEYS)
