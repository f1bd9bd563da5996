"""Writing a stored model as a folder for transformers or for megalm, one tensor after another."""

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from data_utils.seq2seq import TokenLayout
from data_utils.tokenization import Tokenizer
from megalm.checkpoint import run_of
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.convert.check import check_settings_load, compare_with_transformers
from megalm.convert.choice import nearest_family
from megalm.convert.directions import frame_sources, lasting_generation, search_settings
from megalm.convert.folder import CONFIG, DIRECTION
from megalm.convert.merge import MergedModel
from megalm.convert.opening import open_model
from megalm.convert.published import (
    GENERATION,
    TOKENIZER_CONFIG,
    Usage,
    write_chat_templates,
    write_tokenizer_settings,
)
from megalm.convert.stored import AveragedModel, CheckpointModel, Shapes, StoredModel
from megalm.convert.tensor_files import write_tensors
from megalm.convert.wrapped import open_folder, write_wrapped_weights
from megalm.families import Family
from megalm.models import outline
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, read_json, write_json
from mpu import Box


def export_model(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: Literal["hf", "megalm"] = "hf",
    dtype: torch.dtype | None = None,
    tokenizer: str | None = None,
    check: bool = True,
    shape: Mapping[str, Any] | None = None,
    average: int = 1,
    direction: tuple[str, str] | None = None,
    merge: bool = False,
    ema: bool = False,
) -> dict[str, Any]:
    """Write `model` to the new folder `out`, and return a description of it. It runs in this process alone.

    `dtype` defaults to that of the stored weights. With `check`, the logits are compared with those of
    transformers, if it can load the source or the result. If anything fails, nothing is left at `out`. `direction`
    is an encoder-decoder's default (source, target) pair of languages. `merge` merges LoRA and IA3 into the
    weights, which the format "hf" always does. `ema` writes a run's moving average of the weights.
    """
    out = Path(out).expanduser()
    if format not in ("hf", "megalm"):
        raise UserError(f"The format is {format!r}. Choose hf or megalm.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Remove it, or choose another folder.")
    staging = out.resolve().with_name(f".{out.resolve().name[:100]}.partial-{uuid.uuid4().hex[:8]}")
    with (
        open_model(model, shape=shape, average=average, ema=ema) as opened,
        disk_errors(UserError, f"{out} cannot be written"),
    ):
        if isinstance(opened, CheckpointModel):
            _refuse_output_among_checkpoints(out, opened.path)
        tuned = opened.config.lora_rank or opened.config.ia3
        if merge and not tuned:
            raise UserError(f"{opened.path} has neither LoRA nor IA3, so leave out --merge.")
        stored = MergedModel(opened) if tuned and (merge or format == "hf") else opened
        for key, value in (shape or {}).items():
            if (stored_value := getattr(stored.config, key)) != value:
                raise UserError(
                    f"{stored.path} has model.{key}={stored_value}, not {value}. Leave that option out."
                )
        if direction and not stored.config.has_encoder:
            raise UserError(f"{stored.path} does not translate, so leave out --from and --to.")
        stored.usage = stored.usage.model_copy(update={"direction": direction or stored.usage.direction})
        family = Family() if format == "megalm" else _family_for(stored)
        own_tokenizer = stored.adopt_tokenizer(tokenizer)
        try:
            staging.mkdir(parents=True)
            _write(staging, stored, family, dtype or stored.dtype, own_tokenizer)
            written = open_folder(staging, wrapped=stored.config.is_wrapped)
            facts = {**written.describe(), "path": str(out), "format": format}
            if isinstance(opened, AveragedModel):
                facts["averaged_steps"] = opened.steps
            if check:
                facts["logit_error"] = compare_with_transformers(opened, written)
            staging.replace(out.resolve())
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return facts


def _refuse_output_among_checkpoints(out: Path, checkpoint: Path) -> None:
    checkpoint = checkpoint.resolve()
    managed = checkpoint.parent if run_of(checkpoint) else checkpoint
    if out.resolve().is_relative_to(managed):
        raise UserError(f"{out} lies inside {managed}, which a run may prune. Choose a folder outside it.")


def _family_for(stored: StoredModel) -> Family:
    choice = nearest_family(stored.config)
    if choice.lost:
        raise UserError(f"{stored.path} has {choice.why_not()}. Export it with --format megalm.")
    return choice.family


def _write(
    folder: Path, stored: StoredModel, family: Family, dtype: torch.dtype, tokenizer: Tokenizer | None
) -> None:
    settings, usage = family.write_config(stored.config), stored.usage
    written = family.read_config(settings, folder / CONFIG)
    layout = TokenLayout(written.token_layout, tokenizer) if written.token_layout and tokenizer else None
    generation = _generation_config(written, usage, tokenizer, layout if family.has_encoder else None)

    token_ids = {key: value for key, value in generation.items() if key.endswith("_token_id")}
    if written.is_wrapped:  # Some models of transformers compute their positions from it.
        token_ids.pop("pad_token_id", None)
    if layout and family.has_encoder:
        settings = family.with_published(settings, usage.transformers_config)
        settings |= {"forced_eos_token_id": None, **token_ids}  # Its default is BART's end token.
    elif "eos_token_id" in usage.transformers_config:  # Its ids may differ from the generation config's.
        settings = family.with_published(settings, usage.transformers_config)
    else:
        settings = family.with_published(settings | token_ids, usage.transformers_config)
    if usage.direction:
        settings[DIRECTION] = usage.direction
    write_json(folder / CONFIG, {**settings, "dtype": str(dtype).removeprefix("torch.")})
    write_json(folder / GENERATION, generation)
    if family.model_type and usage.transformers_config:
        check_settings_load(folder, stored.path)

    if tokenizer is not None:
        _write_tokenizer(folder, tokenizer, usage, layout, written)
    write_chat_templates(folder, usage)
    if written.is_wrapped and family.model_type:
        write_wrapped_weights(folder, stored, dtype)
    else:
        _write_weights(folder, stored, family, outline(written).shapes, dtype)


def _generation_config(
    config: ModelConfig, usage: Usage, tokenizer: Tokenizer | None, layout: TokenLayout | None
) -> dict[str, Any]:
    """Return the published generation config, plus what transformers needs to generate as megalm does."""
    generation: dict[str, Any] = {}
    for key in ("bos_token_id", "eos_token_id"):
        generation[key] = usage.transformers_config.get(key, tokenizer and tokenizer.eod_id)
    if layout:
        generation |= search_settings(config, usage, layout)
    else:
        generation |= lasting_generation(usage)
    if tokenizer is not None:
        rows = config.vocab_size or 0
        if generation["eos_token_id"] is None:
            generation["eos_token_id"] = tokenizer.eod_id
        if tokenizer.pad_id != tokenizer.eod_id and tokenizer.pad_id < rows:
            generation.setdefault("pad_token_id", tokenizer.pad_id)
        if tokenizer.vocab_size < rows:  # The other rows only pad the table.
            generation.setdefault("suppress_tokens", list(range(tokenizer.vocab_size, rows)))
    generation.pop("_from_model_config", None)  # With it, transformers may rebuild all from config.json.
    return generation


def _write_tokenizer(
    folder: Path, tokenizer: Tokenizer, usage: Usage, layout: TokenLayout | None, config: ModelConfig
) -> None:
    tokenizer.save(folder)
    # A class of transformers puts the published tokens around a text, and the model may expect others.
    frames_as_published = not layout.has_tags if layout else tokenizer.published_prefix == usage.prefix
    write_tokenizer_settings(folder, usage, tokenizer, keep_class=frames_as_published)
    if layout:
        frame_sources(folder, usage, layout, config)
    elif not frames_as_published:
        # The model has never seen the start token that its tokenizer would add.
        spec_path, config_path = folder / "tokenizer.json", folder / TOKENIZER_CONFIG
        write_json(spec_path, read_json(spec_path) | {"post_processor": None})
        write_json(config_path, read_json(config_path) | {"add_bos_token": False})


def _write_weights(
    folder: Path, stored: StoredModel, family: Family, shapes: Shapes, dtype: torch.dtype
) -> None:
    model, members = stored.outline(), defaultdict(list)
    places = {name: family.place(name, stored.config) for name in shapes}
    for name, place in places.items():
        members[place.name].append(name)
    stored_shapes = {
        theirs: places[first].stored_shape(shapes[first]) for theirs, (first, *_) in members.items()
    }

    def make(theirs: str) -> Tensor:
        own_dtype = model.buffer_dtypes.get(members[theirs][0], dtype)
        is_fused = (
            stored_shapes[theirs] != shapes[members[theirs][0]] or places[members[theirs][0]].transposed
        )
        whole = torch.zeros(stored_shapes[theirs], dtype=own_dtype)
        for name in filter(model.shapes.__contains__, members[theirs]):
            box = Box.whole(name, shapes[name])
            values = torch.empty(box.shape, dtype=own_dtype) if is_fused else whole
            stored.load([Shard(box, values)])
            if name not in model.buffer_dtypes and not values.isfinite().all():
                raise UserError(
                    f"{name} of {stored.path} is not finite as {dtype}. If it is too large, use bf16."
                )
            if is_fused:
                places[name].write(box, values, whole)
        return whole

    write_tensors(folder, stored_shapes, dtype, make)
