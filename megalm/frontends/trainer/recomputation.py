"""Turning a model's activation checkpointing on, in the way that its kind has."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any

import mpu
from megalm.models import Transformer
from megalm.models.foreign import enable_transformers_recompute
from megalm.parallel import deepspeed_recompute
from megalm.runtime.errors import UserError

_KEY = "checkpoint_activations"


def turn_on(model: Any) -> None:
    if isinstance(model, Transformer):
        model.recompute = lambda *args: mpu.checkpoint(*args)  # Looked up late, for `by_deepspeed`.
    elif getattr(model, "supports_gradient_checkpointing", False):
        enable_transformers_recompute(model)
    elif hasattr(model, "config"):
        _set(model.config, True)
    else:
        raise UserError(
            f"{_KEY} sets model.config[{_KEY!r}] for the model to act on, and this one has no config."
        )


def _set(config: Any, value: bool) -> None:
    if hasattr(config, "__setitem__"):
        config[_KEY] = value
    else:
        setattr(config, _KEY, value)


@contextmanager
def turned_off(model: Any) -> Iterator[None]:
    """megalm's models and transformers' need no telling."""
    config, was_on = getattr(model, "config", None), False
    with suppress(KeyError):
        was_on = config[_KEY] if isinstance(config, MutableMapping) else getattr(config, _KEY, False)
    if was_on:
        _set(config, False)
    try:
        yield
    finally:
        if was_on:
            _set(config, was_on)


@contextmanager
def by_deepspeed() -> Iterator[None]:
    """Meanwhile, `mpu.checkpoint` is DeepSpeed's."""
    own, mpu.checkpoint = mpu.checkpoint, deepspeed_recompute
    try:
        yield
    finally:
        mpu.checkpoint = own
