"""Translating the sliding window of each layer from and to transformers' `layer_types`."""

from collections.abc import Callable, Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.model import window_keys
from megalm.families.base import Inexpressible

_SLIDING, FULL = "sliding_attention", "full_attention"
_MOST_LAYERS = 100_000


def whole_number(key: str, value: Any, least: int = 1, most: int = 2**63) -> int:
    """Check a setting that is needed for a calculation, before the config as a whole is checked."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {value!r:.80}, but it must be a whole number from {least} to {most:,}")
    return value


def layer_numbers(layers: Any) -> range:
    return range(1, whole_number("num_hidden_layers", layers, most=_MOST_LAYERS) + 1)


def read_kinds(
    settings: Mapping[str, Any], key: str, usual: list[str], choices: tuple[str, ...]
) -> list[str]:
    """The list under `key`, which has one of the `choices` for each layer. If it is missing, the `usual` one."""
    if (kinds := settings.get(key)) is None:
        return usual
    if not isinstance(kinds, list) or len(kinds) != len(usual):
        raise ValueError(f"{key} must be a list with an entry for each of the {len(usual)} layers")
    for kind in kinds:
        if kind not in choices:
            raise Inexpressible(f"an entry of {key}", kind, choices)
    return kinds


def read_windows(
    settings: Mapping[str, Any], layers: Any, window: Any, slides: Callable[[int], bool]
) -> dict[str, Any]:
    """megalm's keys for the windows. If `layer_types` is missing, layer n, from 1, has a window if `slides(n)`."""
    numbers = layer_numbers(layers)
    usual = [FULL] * len(numbers)
    if window is not None and settings.get("layer_types") is None:
        usual = [_SLIDING if slides(number) else FULL for number in numbers]
    kinds = read_kinds(settings, "layer_types", usual, (_SLIDING, FULL))
    if _SLIDING in kinds and window is None:
        raise ValueError(f"layer_types has {_SLIDING}, but sliding_window is not set or not in use")
    return window_keys(
        [whole_number("sliding_window", window) if kind == _SLIDING else None for kind in kinds]
    )


def write_windows(config: ModelConfig) -> dict[str, Any]:
    """Some families need a `sliding_window` even where no layer uses it."""
    kinds = [FULL if window is None else _SLIDING for window in config.windows]
    return {"layer_types": kinds, "sliding_window": config.sliding_window or config.max_positions}


def write_switched_windows(config: ModelConfig) -> dict[str, Any]:
    """The same, for the families that have the switch `use_sliding_window`."""
    in_use = any(config.windows)
    window = config.sliding_window if in_use else None
    return write_windows(config) | {"use_sliding_window": in_use, "sliding_window": window}
