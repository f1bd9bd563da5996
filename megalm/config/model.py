"""The model section of the config."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError, model_validator

from megalm.config import attention_keys, expert_keys
from megalm.config.model_checks import FULL_ATTENTION_KEYS, KEYS_OF_SCHEMES, model_problems, why_meaningless
from megalm.config.model_keys import ArchitectureKeys
from megalm.config.registry import NORM_NAMES, Part, find_part
from megalm.config.research import ADDITIONS, DRAWING_KEYS, ResearchKeys, TuningKeys
from megalm.config.values import why_refused

if TYPE_CHECKING:
    from megalm.families import Family

# The kind of part that each of these keys names.
_PART_KINDS = {"arch": "family", "attention": "attention", "mlp": "mlp", "norm": "norm"}
# For these keys, a null turns off the family's default. For the others, it asks for that default.
_NULL_MEANS_OFF = (
    *("sliding_window", "full_attention_every", "window_rotary_base", "no_rope_every"),
    *("kv_lora_rank", "q_lora_rank", "attention_softcap", "logit_softcap"),
)
# No tensor depends on these, so a fine-tuning run may change them.
_FREE_KEYS = (
    *("causal_encoder", "wait_k", "token_layout", "sliding_window", "attention_softcap", "logit_softcap"),
    *("top_k", "capacity_factor", "router_scale", "expert_groups", "top_groups"),
)
# Nor on these, but with other values a published model would be another one.
_FORMULA_KEYS = (
    *(
        "norm_eps",
        "scale_attention",
        "attention_scale",
        "scale_embedding",
        "scale_output",
        "parallel_residual",
    ),
    *("swiglu_limit", "router_scores", "normalize_top_k", "lora_scale", "gate_temperature", "adaptor_scale"),
    *("adaptor_activation", "adaptor_residual", "adaptor_parallel", "prompt_activation", "prompt_residual"),
)
_ENCODER_KEYS = ("layers", "heads", "ffn_hidden", "positions", "post_norm")
_FFN_MULTIPLE = 256


class _Keys(TuningKeys, ResearchKeys, expert_keys.ExpertKeys, attention_keys.AttentionKeys, ArchitectureKeys):
    """All keys, with their types and no other check."""


def full_attention_keys(is_full: Sequence[bool]) -> dict[str, Any]:
    """Return the config keys that name these layers as the ones with full attention. If all have it, none is named."""
    full = [] if all(is_full) else [number for number, own in enumerate(is_full, 1) if own]
    is_periodic = bool(full) and full == list(range(full[0], len(is_full) + 1, full[0]))
    return {
        "full_attention_every": full[0] if is_periodic else None,
        "full_attention_layers": [] if is_periodic else full,
    }


def window_keys(windows: Sequence[int | None]) -> dict[str, Any]:
    """Return the config keys that give each layer its entry of `windows`. Those that are not None must be equal."""
    window = max((window for window in windows if window is not None), default=None)
    return {"sliding_window": window, **full_attention_keys([own is None for own in windows])}


def _checked_defaults(family: "Family") -> dict[str, Any]:
    try:
        return _Keys.model_validate(family.defaults).model_dump(exclude_unset=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise ValueError(
            f"{type(family).__name__}.defaults sets {error['loc'][0]}, but {why_refused(error)}"
        ) from None


class ModelConfig(_Keys):
    """The model, by default GPT-2. See [models.md](models.md), and [options.md](options.md) from `tying` on."""

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        # These writes go past the frozen model's guard, so that the keys still count as not set.
        unset = {
            key: value
            for key, value in _checked_defaults(self.family).items()
            if key not in self.model_fields_set or (getattr(self, key) is None and key not in _NULL_MEANS_OFF)
        }
        vars(self).update(unset)
        # Whoever turns off a family's RoPE or window need not turn off each of their settings too.
        for key in unset:
            if why_meaningless(self, key):
                vars(self)[key] = type(self).model_fields[key].get_default()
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
    def is_wrapped(self) -> bool:
        """Whether transformers' own classes run the model."""
        return self.arch == "transformers"

    @property
    def has_encoder(self) -> bool:
        return getattr(find_part("family", self.arch, "model.arch").factory, "has_encoder", False)

    @property
    def encoder(self) -> Self:
        """A copy of this section with the encoder's values under the decoder's keys."""
        own = {key: getattr(self, f"encoder_{key}") for key in _ENCODER_KEYS}
        update = {key: value for key, value in own.items() if value is not None}
        update |= window_keys([])  # An encoder has no sliding window.
        update |= {"tying": self.encoder_tying, "adaptor_tying": self.encoder_adaptor_tying}
        return self.model_copy(update=update)

    @property
    def total_layers(self) -> int:
        return self.layers + (self.encoder.layers if self.has_encoder else 0)

    def stacks(self) -> dict[str, Self]:
        """The decoder's config and any encoder's, by the prefix of their keys."""
        return {"": self, "encoder_": self.encoder} if self.has_encoder else {"": self}

    def check_shape(self) -> None:
        """Raise ValueError for keys that do not fit together."""
        if self.is_wrapped:
            self.registered_part("arch")().check_keys(self)
        elif problem := next(model_problems(self), None):
            raise ValueError(problem)

    def split_problem(self, tensor: int) -> str | None:
        """Why `tensor` ranks cannot split this model, with the sizes that can."""
        if self.is_wrapped:
            return f"({tensor}) must be 1, since transformers runs this model." if tensor > 1 else None
        sizes = {"heads": self.heads, "kv_heads": self.kv_head_count}
        if self.linear_attention:
            sizes["linear_key_heads"] = self.linear_sizes.key_heads
        if not all(self.has_experts):
            sizes["ffn_hidden"] = self.ffn_size
        if self.experts:
            sizes |= {"expert_hidden": self.expert_hidden, "shared_expert_hidden": self.shared_size}
        if self.expert_bias:
            sizes["hidden"] = self.hidden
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
        """The keys that saved weights depend on. Configs that spell one model in different ways give equal shapes."""
        sizes: dict[str, Any] = {
            "kv_heads": self.kv_head_count,
            "head_size": self.head_width,
            "ffn_hidden": self.ffn_size,
        }
        if self.has_encoder:
            sizes |= {f"encoder_{key}": getattr(self.encoder, key) for key in _ENCODER_KEYS}
            sizes["encoder_ffn_hidden"] = self.encoder.ffn_size
        shape = {key: getattr(self, key) for key in SHAPE_KEYS} | sizes | window_keys(self.windows)
        shape |= attention_keys.canonical(self) | expert_keys.canonical(self)
        if any(self.has_linear_attention):
            shape |= full_attention_keys([not is_linear for is_linear in self.has_linear_attention])
        is_scaled = self.rotary_stretch != 1 or self.yarn
        changes_nothing = {
            "ffn_hidden": all(self.has_experts),
            "attention_bias": self.has_attention_bias == self.bias,
            "qkv_bias": self.has_qkv_bias == self.has_attention_bias,
            "attention_scale": self.score_scale == self.head_width**-0.5,
            "no_rope_every": (self.no_rope_every or 0) > max(self.layers, self.encoder.layers),
            "window_rotary_base": not any(self.windows)
            or (self.window_rotary_base == self.rotary_base and not is_scaled),
        }
        return shape | {key: None for key, is_idle in changes_nothing.items() if is_idle}

    def stated_shape(self) -> dict[str, Any]:
        """The shape keys that differ from their defaults or that the family sets. They rebuild the same model."""
        keys = {*self.changed(), *self.family.defaults}
        return {key: getattr(self, key) for key in SHAPE_KEYS if key in keys}

    @property
    def windows(self) -> list[int | None]:
        """The sliding window of each of the decoder's layers, or None where it has full attention."""
        return [None if is_full else self.sliding_window for is_full in self._is_named_as_full]

    @property
    def has_linear_attention(self) -> list[bool]:
        """Whether each of the decoder's layers has linear attention."""
        return [self.linear_attention and not is_full for is_full in self._is_named_as_full]

    @property
    def _is_named_as_full(self) -> list[bool]:
        every, listed = self.full_attention_every, self.full_attention_layers
        return [
            number in listed or bool(every and number % every == 0) for number in range(1, self.layers + 1)
        ]

    @property
    def has_experts(self) -> list[bool]:
        """Whether each of the decoder's layers has an MoE in place of its MLP."""
        return [
            self.experts > 0 and number > self.first_dense_layers and number not in self.dense_layers
            for number in range(1, self.layers + 1)
        ]

    @property
    def linear_sizes(self) -> attention_keys.LinearSizes:
        key_heads, key_size = self.linear_key_heads or self.heads, self.linear_key_size or self.head_width
        return attention_keys.LinearSizes(
            key_heads, self.linear_value_heads or key_heads, key_size, self.linear_value_size or key_size
        )

    @property
    def has_position_table(self) -> bool:
        """Whether `max_positions` is a hard limit."""
        return any(stack.positions == "learned" for stack in self.stacks().values())

    @property
    def context_keys(self) -> set[str]:
        """The keys of the shape that no tensor depends on, so that a fine-tuning run may change them."""
        if self.is_wrapped:  # Loading finds any tensor whose shape has changed.
            return {"arch_options", "max_positions"}
        return {
            *KEYS_OF_SCHEMES,
            *_FREE_KEYS,
            *([] if self.linear_attention else FULL_ATTENTION_KEYS),
            *([] if self.has_position_table else ["max_positions"]),
        }

    @property
    def keys_without_tensors(self) -> set[str]:
        """All keys of the shape that no tensor depends on, so that a branch or a later phase may change them."""
        return self.context_keys | set(_FORMULA_KEYS)

    @property
    def width_ratio(self) -> float:
        """For muP, how many times as wide this model is as the one that was tuned."""
        return self.hidden / (self.mup_base_hidden or self.hidden)

    @property
    def addition_keys(self) -> set[str]:
        """The keys of the shape that only add tensors, so that a fine-tuning run may turn them on."""
        return {*ADDITIONS, "mtp_layers"}

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def rope_width(self) -> int:
        """How many of a head's features RoPE rotates."""
        if self.kv_lora_rank:
            return self.rope_head_size or self.head_width // 6 * 2
        if self.positions == "rotary":
            return int(self.head_width * self.rotary_fraction)
        return self.rotary_width or self.head_width // 8 * 2

    @property
    def value_width(self) -> int:
        """The size of each head's values."""
        return self.value_head_size or self.head_width - (self.rope_width if self.kv_lora_rank else 0)

    @property
    def score_scale(self) -> float:
        return self.attention_scale or (self.head_width**-0.5 if self.scale_attention else 1.0)

    @property
    def has_attention_bias(self) -> bool:
        return self.bias if self.attention_bias is None else self.attention_bias

    @property
    def has_qkv_bias(self) -> bool:
        return self.has_attention_bias if self.qkv_bias is None else self.qkv_bias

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


# A resumed run follows these, but saved weights do not depend on them.
TRAINING_KEYS = (
    "layer_drop",
    "mixed_wait_k",
    "adaptor_dropout",
    "prompt_dropout",
    "train_only",
    "mup_base_hidden",
)
_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")
_START = ("init", "init_std", "init_from", "prompt_init_std", "prompt_from_vocabulary")
SHAPE_KEYS = tuple(key for key in ModelConfig.model_fields if key not in (*TRAINING_KEYS, *_RATES, *_START))
