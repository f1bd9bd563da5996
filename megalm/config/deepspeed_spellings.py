"""DeepSpeed accepts several spellings of some keys and values. This module maps each to one of them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

_ZERO = "zero_optimization"
# DeepSpeed reads these with and without the prefix "stage3_".
_STAGE3_KEYS = (
    "allgather_sequential",
    "gather_16bit_weights_on_model_save",
    "max_live_parameters",
    "max_reuse_distance",
    "model_persistence_threshold",
    "module_granularity_threshold",
    "param_persistence_threshold",
    "prefetch_bucket_size",
    "use_all_reduce_for_fetch_params",
)
_RENAMED = {
    **{f"{_ZERO}.{key}": f"{_ZERO}.stage3_{key}" for key in _STAGE3_KEYS},
    f"{_ZERO}.stage3_gather_fp16_weights_on_model_save": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
    "allgather_size": f"{_ZERO}.allgather_bucket_size",
}
# The switches that megalm reads itself. DeepSpeed parses them with pydantic, which also takes "false" and 0.
SWITCHES = (
    "bf16.enabled",
    "fp16.enabled",
    f"{_ZERO}.cpu_offload",
    f"{_ZERO}.cpu_offload_param",
    f"{_ZERO}.round_robin_gradients",
)


def usual_key(key: str) -> str:
    """The spelling of a dotted key that megalm's tables use."""
    section, dot, rest = key.partition(".")
    return f"bf16{dot}{rest}" if section == "bfloat16" else _RENAMED.get(key, key)


def usual_entries(
    entries: Iterable[tuple[str, Any]], more_switches: Iterable[str]
) -> Iterator[tuple[str, str, Any]]:
    """For each dotted key and value of a file: the key as written, its usual spelling, and the usual value."""
    switches = {*SWITCHES, *more_switches}
    for written, value in entries:
        key = usual_key(written)
        if key == _ZERO and isinstance(value, bool):  # The oldest form, from when there was only stage 1.
            key, value = f"{_ZERO}.stage", int(value)
        elif key in switches:
            with suppress(ValidationError):
                value = TypeAdapter(bool).validate_python(value)
        yield written, key, value
