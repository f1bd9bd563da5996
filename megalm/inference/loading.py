"""From the name of a model to one that is ready to use."""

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
    if problem := stored.config.split_problem(tensor):
        raise UserError(
            f"The tensor-parallel size {problem}"
            + suggest(" With {}, further ranks split the data.", "tensor")
        )
    if (chosen := stored.adopt_tokenizer(tokenizer)) is None:
        raise UserError(
            f"{stored.path} comes with no tokenizer." + suggest(" Name one with the option {}.", "tokenizer")
        )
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
    """Load a run folder, a checkpoint, a model folder or a hub name, by default onto the GPU if there is one.

    It is split over mpu's tensor group. Given a `world`, the data-parallel ranks share the work of each call.
    The result is a `LanguageModel` or, for an encoder-decoder, a `Translator`. `average` is as in `open_model`.
    `shape` holds the model keys that an mp_rank checkpoint does not store.
    """
    if not isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise UserError(f"The dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
    device = device or (world.device if world else default_device())
    with pinned_snapshots(), open_model(model, world, shape=shape, average=average) as stored:
        if tokenizer is not None and world is not None and world.size > 1:
            fetch_for_all_ranks(world, lambda: load_tokenizer(tokenizer))
        chosen = check_usable(stored, mpu.get_model_parallel_world_size(), tokenizer)
        module = stored.build(device, dtype if isinstance(dtype, torch.dtype) else DTYPES[dtype])
    return (Translator if stored.config.has_encoder else LanguageModel)(
        module, chosen, stored.usage, world, window
    )
