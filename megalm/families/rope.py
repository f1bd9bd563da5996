"""Translating RoPE's settings from and to transformers' config.json.

transformers 5 keeps them in `rope_parameters`. Older files have `rope_theta` and `rope_scaling`, which win if both are
there. An export uses the older spelling wherever it can, since every version reads that.
"""

from collections.abc import Collection, Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.families.base import Inexpressible

_ORIGINAL = "original_max_position_embeddings"
_LLAMA3_FADE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN_KEYS = (
    "beta_fast",
    "beta_slow",
    "attention_factor",
    "truncate",
)  # Ours are these with the prefix "yarn_".
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_TYPES = ("default", "linear", "llama3", "yarn")


def read_rope(
    settings: Mapping[str, Any], base: Any, fraction: Any = None, own_keys: Collection[str] = ()
) -> dict[str, Any]:
    """megalm's keys for a model with one RoPE. Partial RoPE is refused unless a default `fraction` is given.

    `own_keys` are settings that the family reads itself. Those that are present are returned as they are.
    """
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = {"rope_theta": base} | _section(settings, key)
    own = {name: rope.pop(name) for name in own_keys if name in rope}
    return _our_keys(settings, key, rope, fraction) | own


def read_two_ropes(
    settings: Mapping[str, Any], base: Any, window_base: Any, has_windows: bool
) -> dict[str, Any]:
    """megalm's keys for a model whose layers with a sliding window have a RoPE of their own."""
    by_kind, scaling = _section(settings, "rope_parameters"), _section(settings, "rope_scaling")
    if by_kind.keys() - {"full_attention", "sliding_attention"}:
        raise Inexpressible("rope_parameters", by_kind)
    key = "rope_scaling" if scaling else "rope_parameters.full_attention"
    full = _our_keys(settings, key, {"rope_theta": base} | _section(by_kind, "full_attention") | scaling)
    if not has_windows:
        return full
    sliding = {"rope_theta": window_base} | _section(by_kind, "sliding_attention")
    in_windows = _our_keys(settings, "rope_parameters.sliding_attention", sliding)
    if in_windows.keys() == {"rotary_base"}:
        return full | {"window_rotary_base": in_windows["rotary_base"]}
    if in_windows != full:
        raise Inexpressible("rope_parameters.sliding_attention", sliding)
    return full | {"window_rotary_base": None}


def write_scaling(config: ModelConfig) -> dict[str, Any] | None:
    """The value of `rope_scaling`."""
    factor, original = config.rotary_stretch, config.rotary_original_positions
    if config.yarn:
        stated = {key: getattr(config, f"yarn_{key}") for key in _YARN_KEYS if config.changed(f"yarn_{key}")}
        return {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, **stated}
    if original:
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3_FADE, _ORIGINAL: original}
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def write_two_ropes(config: ModelConfig) -> dict[str, Any]:
    """The value of `rope_parameters`, for the models that `read_two_ropes` reads."""
    full = {"rope_type": "default", "rope_theta": config.rotary_base} | (write_scaling(config) or {})
    sliding = {"rope_type": "default", "rope_theta": config.window_rotary_base}
    return {"full_attention": full, "sliding_attention": sliding if config.window_rotary_base else dict(full)}


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(key) or {}, dict):
        raise Inexpressible(key, section)
    return section


def _our_keys(
    settings: Mapping[str, Any], key: str, rope: Mapping[str, Any], fraction: Any = None
) -> dict[str, Any]:
    """`rope` holds the settings of one RoPE, which the config.json has under `key`."""
    keys = {"rotary_base": rope["rope_theta"]}
    if fraction is not None:
        keys["rotary_fraction"] = rope.get("partial_rotary_factor", fraction)
    elif rope.get("partial_rotary_factor", 1) != 1:
        raise Inexpressible(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"])
    type_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.get(type_key, "default")
    if kind not in _TYPES:
        raise Inexpressible(f"{key}.{type_key}", kind, _TYPES)
    if kind != "default":
        keys["rotary_stretch"] = rope.get("factor")
    if kind in ("llama3", "yarn"):
        original = settings.get(_ORIGINAL, rope.get(_ORIGINAL, settings.get("max_position_embeddings")))
        keys["rotary_original_positions"] = original or 0
    if kind == "llama3":
        for name, only in _LLAMA3_FADE.items():
            if rope.get(name) != only:
                raise Inexpressible(f"{key}.{name}", rope.get(name), [only])
    if kind == "yarn":
        for name in sorted(rope.keys() - {*_COMMON_KEYS, *_YARN_KEYS, "factor", _ORIGINAL}):
            raise Inexpressible(f"{key}.{name}", rope[name])
        keys |= {"yarn": True} | {
            f"yarn_{name}": rope[name] for name in _YARN_KEYS if rope.get(name) is not None
        }
    return keys
