"""The model section of the config. An architecture is a name for some defaults of its keys."""

from typing import Any, Literal, Self

from pydantic import model_validator

from megalm.config.research import ADDITIONS, NEEDS, ResearchKeys, TuningKeys
from megalm.config.values import Count, Positive, Rate, Section, Size, Text

_MBART = {"activation": "gelu", "embedding_norm": True, "init": "normal", "max_positions": 1024}
_ARCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "mbart": _MBART | {"token_layout": "mbart"},
    "bart": _MBART | {"token_layout": "bart", "post_norm": True},
    "gpt2": {},
    "transformer_xl": {"positions": "relative"},
    "t5_decoder": {
        "norm": "rms",
        "norm_eps": 1e-6,
        "positions": "buckets",
        "activation": "relu",
        "bias": False,
        "scale_attention": False,
        "scale_output": True,
        "init": "t5",
    },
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
    arch: Literal["gpt2", "llama", "transformer_xl", "t5_decoder", "mbart", "bart"] = "gpt2"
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
    scale_attention: bool = True
    """Divide the scores by the square root of the head size."""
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
    scale_output: bool = False
    """Divide the final states by sqrt(`hidden`) before the head, as T5 does for a tied one."""
    positions: Positions = "learned"
    """How the model knows the order of the tokens."""
    rotary_base: Positive = 10000.0
    """The base of the rotary frequencies."""
    rotary_stretch: Positive = 1.0
    """Slow the rotary frequencies by this factor, to reach a longer context."""
    rotary_original_positions: Size | None = None
    """The context before that stretch. If it is given, only the slow frequencies are stretched, as in Llama 3.1."""
    rotary_width: Size | None = None
    """The features of a head that `rotary_pairs` turns. By default a quarter."""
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
    init: Literal["scaled", "normal", "xavier", "kaiming", "depth_scaled_xavier", "t5"] = "scaled"
    """How weights start. `scaled` is `normal` with output projections divided by sqrt(2 x `layers`)."""
    init_std: Positive = 0.02
    """The spread of the initial weights under `scaled` and `normal`, and of added parts such as adaptors."""
    dropout: Rate = 0.1
    """Every dropout rate that is not set on its own."""
    attention_dropout: Rate | None = None
    """Dropout of attention probabilities."""
    hidden_dropout: Rate | None = None
    """Dropout of embeddings and of each sublayer's output."""
    activation_dropout: Rate | None = None
    """Dropout inside the feed-forward layers. By default `dropout` in mBART and T5, and else none."""
    init_from: Text | None = None
    """A run, a checkpoint, a model folder or a hub name. It gives the weights, the shape and the tokenizer."""


class ModelConfig(TuningKeys, ResearchKeys, _PlainKeys):
    """The network, by default GPT-2. See [models.md](models.md), and from `experts` on [options.md](options.md)."""

    @model_validator(mode="after")
    def _take_arch_defaults(self) -> Self:
        # Past the frozen model's guard, so that these keys still count as not set.
        for key, value in _ARCH_DEFAULTS[self.arch].items():
            if key not in self.model_fields_set or getattr(self, key) is None:
                vars(self)[key] = value
        for prefix in ("", "encoder_"):
            if tying := getattr(self, f"{prefix}tying"):
                vars(self)[f"{prefix}layers"] = len(tying)
        return self

    @property
    def has_encoder(self) -> bool:
        return self.arch in ("mbart", "bart")

    @property
    def encoder(self) -> Self:
        """This section, with the encoder's values under the plain keys."""
        own = {key: getattr(self, f"encoder_{key}") for key in _ENCODER_KEYS}
        tying = {"tying": self.encoder_tying, "adaptor_tying": self.encoder_adaptor_tying}
        return self.model_copy(update={key: value for key, value in own.items() if value is not None} | tying)

    @property
    def total_layers(self) -> int:
        return self.layers + (self.encoder.layers if self.has_encoder else 0)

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
            if stack.positions == "xpos" and stack.head_width % 4:
                raise ValueError(
                    f"xpos turns pairs in half of a head's features, and a head has {stack.head_width}"
                )
            if stack.positions == "alibi_halves" and (not prefix or stack.heads % 2):
                raise ValueError("alibi_halves is for model.encoder_positions, with an even number of heads")
            if stack.positions == "buckets_both" and not prefix:
                raise ValueError("buckets_both looks ahead too, so it is for model.encoder_positions")
            turned = stack.turned_width
            if stack.positions == "rotary_pairs" and (turned % 2 or not 0 < turned <= stack.head_width):
                raise ValueError(
                    f"rotary_pairs turns pairs, in {turned} of a head's {stack.head_width} features"
                )
            stack._check_options(prefix)
        for key in self.changed(*NEEDS):
            if not getattr(self, NEEDS[key]):
                raise ValueError(f"model.{key} means nothing without model.{NEEDS[key]}")
        schemes = {stack.positions for stack in self._stacks().values()}
        if self.has_encoder and schemes & {"relative", "relative_capped"}:
            raise ValueError(f"Relative positions only look back, so model.arch={self.arch} cannot have them")
        for key, scheme in _KEYS_OF_SCHEMES.items():
            if scheme not in schemes and (getattr(self, key) or None) != type(self).model_fields[key].default:
                raise ValueError(f"model.{key} means nothing where model.positions is {self.positions}")
        for key in () if self.has_encoder else self.changed(*_NEED_AN_ENCODER):
            raise ValueError(f"model.{key} means nothing where model.arch is {self.arch}, with no encoder")

    def _check_options(self, prefix: str) -> None:
        """Of one stack."""
        deep, parts = self.adaptors in ("deep", "ffn"), self.adaptor_kronecker or 1
        problems = {
            "model.experts and model.adaptor_experts must each be 0, or at least 2": (
                1 in (self.experts, self.adaptor_experts)
            ),
            f"model.ffn_gates ({self.ffn_gates}) must divide the feed-forward width ({self.inner_size})": (
                self.inner_size % (self.ffn_gates or 1)
            ),
            "model.gate_temperature means nothing without gates": (
                self.changed("gate_temperature") and not (self.head_gates or self.ffn_gates)
            ),
            "Parallel or tied adaptors stand beside the sublayers, so model.adaptors must be deep or ffn": (
                (self.adaptor_parallel or self.adaptor_tying) and not deep
            ),
            f"model.{prefix}adaptor_tying needs a number for each of the {self.layers} layers": (
                len(self.adaptor_tying) not in (0, self.layers)
            ),
            f"model.adaptor_kronecker ({parts}) must divide model.hidden and model.adaptor_hidden": (
                self.hidden % parts or self.adaptor_hidden % parts
            ),
            "With model.prompt_hidden=0 the prompts have no network to set": (
                not self.prompt_hidden
                and self.changed(
                    *(f"prompt_{key}" for key in ("activation", "dropout", "repeats", "norm", "residual"))
                )
            ),
            "model.prompt_from_vocabulary needs a token table as wide as the keys of an attention": (
                self.prompt_from_vocabulary
                and (self.embedding_rank or self.hidden) != self.kv_head_count * self.head_width
            ),
            "Prompts take no positions, so relative positions cannot score them": (
                self.prompts and self.positions.startswith("relative")
            ),
            "Relative positions are scaled with the scores, so they need model.scale_attention": (
                not self.scale_attention and self.positions.startswith("relative")
            ),
        }
        for problem, holds in problems.items():
            if holds:
                raise ValueError(problem)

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
        streaming = ("causal_encoder", "wait_k")
        return {
            *_KEYS_OF_SCHEMES,
            *streaming,
            "token_layout",
            *["max_positions"] * (not self.has_position_table),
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
    def turned_width(self) -> int:
        return self.rotary_width or self.head_width // 8 * 2

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    @property
    def ffn_size(self) -> int:
        gated = -(-8 * self.hidden // (3 * _FFN_MULTIPLE)) * _FFN_MULTIPLE
        return self.ffn_hidden or (gated if self.gated else 4 * self.hidden)

    @property
    def drops_out(self) -> bool:
        """Whether a training pass draws anything."""
        options = (
            self.layer_drop,
            self.mixed_wait_k,
            self.experts,
            self.head_gates,
            self.ffn_gates,
            self.adaptors,
            self.prompts,
        )
        return any((self.attention_rate, self.hidden_rate, self.activation_rate, *options))

    @property
    def attention_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def hidden_rate(self) -> float:
        return self.dropout if self.hidden_dropout is None else self.hidden_dropout

    @property
    def activation_rate(self) -> float:
        inside = self.has_encoder or self.arch == "t5_decoder"
        return self.dropout * inside if self.activation_dropout is None else self.activation_dropout


_NEED_AN_ENCODER = ("token_layout", "wait_k", *(key for key in ModelConfig.model_fields if "encoder" in key))
# A resumed run follows these, but saved weights do not depend on them.
TRAINING_KEYS = ("layer_drop", "mixed_wait_k", "adaptor_dropout", "prompt_dropout", "train_only")
_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")
_START = ("init", "init_std", "init_from", "prompt_init_std", "prompt_from_vocabulary")
SHAPE_KEYS = tuple(key for key in ModelConfig.model_fields if key not in (*TRAINING_KEYS, *_RATES, *_START))
