"""From the flags to the config's model and loss."""

import os

from megalm.frontends.flags import Flags, Keys
from megalm.frontends.pretrain_nmt.data import by_language
from megalm.frontends.pretrain_nmt.lists import items, matched, numbers, one_of, pairs
from megalm.runtime.errors import UserError

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "swish": "silu"}
_SCHEMES = {"alibi_encoding": "alibi", "rope_encoding": "xpos", "positional_encodings": "sinusoidal"}
_STYLES = {
    "cross_entropy": "cross_entropy",
    "hidden_layer_regression": "hidden",
    "attention_distillation": "attention",
}
_COUNTS = (
    "lora_adaptor_rank num_experts num_prompts num_sparsify_blocks hypercomplex_n num_moe_adaptor_experts"
)
_CAPACITY_FACTOR = 1.25
_STACKS = {"encoder": "encoder_", "decoder": ""}  # With the prefix of their keys.
_PARENT_SIZES = {
    "parent_d_model": "hidden",
    **{
        f"parent_{stack}_{flag}": prefix + key
        for stack, prefix in _STACKS.items()
        for flag, key in (("layers", "layers"), ("attention_heads", "heads"), ("ffn_dim", "ffn_hidden"))
    },
}
_PROMPT_NETWORK = """prompt_projection_hidden_size prompt_dropout use_tanh_activation_prompt recurrent_projections
    layernorm_prompt_projection residual_connection_prompt""".split()


def model_keys(flags: Flags) -> Keys:
    """Return the model keys that no flag maps to directly. None leaves a key to its default or the loaded model."""
    keys: Keys = {
        "model.activation": _activation(flags, "activation_function"),
        "model.embedding_norm": False if flags.no_embed_norm else None,
        "model.scale_attention": False if flags.no_scale_attention_embedding else None,
        "model.wait_k": max(0, flags.wait_k) if "wait_k" in flags.given else None,
        "model.init": flags.initialization_scheme.replace("static", "normal"),
        "model.capacity_factor": _CAPACITY_FACTOR if flags.use_moe else None,
        "model.train_only": _trained(flags),
        "model.adaptors": one_of(
            flags, adaptor_tuning="final", deep_adaptor_tuning="deep", deep_adaptor_tuning_ffn_only="ffn"
        ),
        "model.adaptor_activation": _activation(flags, "adaptor_activation_function"),
        "model.prompt_activation": "tanh" if flags.use_tanh_activation_prompt else None,
    }
    if flags.wait_k != -1:
        flags.require_positive("wait_k")
    flags.require_positive(*_COUNTS.split())
    if flags.no_projection_prompt:
        flags.unused("with --no_projection_prompt", *_PROMPT_NETWORK)
        keys |= {flags.flags[name].key or "model.prompt_activation": None for name in _PROMPT_NETWORK}
        keys["model.prompt_hidden"] = 0
    schemes = [name for name in _SCHEMES if getattr(flags, name)]
    flags.unused(f"beside --{''.join(schemes[:1])}", *schemes[1:])
    scheme = _SCHEMES[schemes[0]] if schemes else None
    for stack, prefix in _STACKS.items():
        positions = "alibi_halves" if stack == "encoder" and flags.asymmetric_alibi_encoding else scheme
        if getattr(flags, f"no_positional_encoding_{stack}"):
            positions = "none"
        tying = numbers(flags, f"{stack}_tying_config", "-")
        keys |= {f"model.{prefix}positions": positions, f"model.{prefix}tying": tying or None}
        if tying and len(tying) != getattr(flags, f"{stack}_layers"):
            flags.unused(f"beside --{stack}_tying_config", f"{stack}_layers")
        keys[f"model.{prefix}adaptor_tying"] = numbers(flags, f"{stack}_adaptor_tying_config", "-") or None
    if keys["model.positions"] and not flags.pretrained_model:  # Otherwise the encoder would inherit it.
        keys["model.encoder_positions"] = keys["model.encoder_positions"] or "learned"
    return keys


def _activation(flags: Flags, name: str) -> str | None:
    return _ACTIVATIONS.get(flags.given[name], flags.given[name]) if name in flags.given else None


def _trained(flags: Flags) -> list[str]:
    if flags.freeze_exception_list == "none":
        raise UserError("--freeze_exception_list none freezes every weight, which leaves nothing to train.")
    return items(flags, "freeze_exception_list")


def loss_keys(flags: Flags) -> Keys:
    if flags.max_ent_weight != -1 and not 0 <= flags.max_ent_weight <= 1:
        raise UserError(
            f"--max_ent_weight is {flags.max_ent_weight:g}, but it must lie from 0 to 1, or be -1."
        )
    keys: Keys = {
        "loss.entropy_weight": None if flags.max_ent_weight == -1 else flags.max_ent_weight,
        "loss.softmax_layers": numbers(flags, "multilayer_softmaxing", ","),
        "loss.ewc_data": by_language(matched(flags, "ewc_langs", "ewc_mono_src")),
    }
    if not flags.distillation:
        return keys
    if not flags.parent_pretrained_model:
        raise UserError("--distillation needs --parent_pretrained_model.")
    if not (styles := items(flags, "distillation_styles")) or set(styles) - _STYLES.keys():
        raise UserError(
            f"--distillation_styles is {flags.distillation_styles!r}. Choose among {', '.join(_STYLES)}."
        )
    if styles == ["cross_entropy"]:
        flags.unused("on the cross_entropy style", "distillation_layer_mapping")
    elif "distillation_layer_mapping" in flags.given:  # Or else equal numbers, as far as both models reach.
        keys["loss.distill_layers"] = pairs(flags, "distillation_layer_mapping")
    if "cross_entropy" not in styles:
        flags.unused("without the cross_entropy style", "distillation_temperature")
        keys["loss.distill_temperature"] = None
    needed = ("heads", "encoder_heads") if os.path.isfile(flags.parent_pretrained_model) else ()
    names = [name for name, key in _PARENT_SIZES.items() if name in flags.given or key in needed]
    shape = {_PARENT_SIZES[name]: getattr(flags, name) for name in names}
    return keys | {"loss.distill": [_STYLES[style] for style in styles], "loss.parent_shape": shape}
