"""Loading a model for inference by its path or hub name."""

import os
from collections.abc import Mapping
from typing import Any

import torch

import mpu
from data_utils.errors import suggest
from data_utils.hub import pinned_snapshots
from data_utils.tokenization import Tokenizer, load_tokenizer
from megalm.convert import StoredModel, fetch_for_all_ranks, open_model
from megalm.inference.language_model import LanguageModel
from megalm.inference.translator import Translator
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import DTYPES, default_device
from megalm.runtime.world import World


def check_usable(stored: StoredModel, tensor: int, tokenizer: str | None) -> Tokenizer:
    """Check that the model can be split over `tensor` ranks and has a tokenizer, and return that tokenizer."""
    if problem := stored.config.split_problem(tensor):
        hint = suggest(" With {}, further ranks split the data.", "tensor")
        raise UserError(f"The tensor-parallel size {problem}{hint}")
    if (chosen := stored.adopt_tokenizer(tokenizer)) is None:
        hint = suggest(" Name one with the option {}.", "tokenizer")
        raise UserError(f"{stored.path} comes with no tokenizer.{hint}")
    return chosen


def load(
    model: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str = "fp32",
    tokenizer: str | None = None,
    window: int | None = None,
    world: World | None = None,
    shape: Mapping[str, Any] | None = None,
    average: int = 1,
) -> Any:
    """Load a run folder, checkpoint, model folder or hub name for inference, by default onto the GPU if there is
    one.

    It returns a `LanguageModel`, or a `Translator` for an encoder-decoder. The model is sharded over mpu's
    tensor-parallel group. Given a `world`, the data-parallel ranks share the work of each call. `window` is the
    context length, `average` is how many consecutive checkpoints to average, and `shape` holds the model keys that
    an mp_rank checkpoint does not store.
    """
    if not isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise UserError(f"The dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
    device = device or (world.device if world else default_device())
    with pinned_snapshots(), open_model(model, world, shape=shape, average=average) as stored:
        if tokenizer is not None and world is not None and world.size > 1:
            fetch_for_all_ranks(world, lambda: load_tokenizer(tokenizer))
        chosen = check_usable(stored, mpu.get_model_parallel_world_size(), tokenizer)
        module = stored.build(device, dtype if isinstance(dtype, torch.dtype) else DTYPES[dtype])
    model_class = Translator if stored.config.has_encoder else LanguageModel
    return model_class(module, chosen, stored.usage, world, window)
