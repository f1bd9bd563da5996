"""Filling in what a config leaves open, and refusing what cannot run, before any model is built."""

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_utils.tokenization import Tokenizer, load_tokenizer
from megalm.checkpoint import Checkpoint
from megalm.config import Config, DeepSpeedJson, config_from_dict
from megalm.corpora import Corpora, choose_tokenizer, open_corpora
from megalm.errors import UserError
from megalm.run._changes import SHAPE_KEYS, check_changes, check_shape, describe_continuation
from megalm.run._layout import check_split


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a job starts from: its run's own, run.resume_from's, or model.init_from's."""

    checkpoint: Checkpoint
    kind: Literal["resume", "branch", "weights"]

    @property
    def config(self) -> Config:
        return config_from_dict(self.checkpoint.manifest.config)

    @property
    def step(self) -> int:
        return 0 if self.kind == "weights" else self.checkpoint.step

    def fits_optimizer(self, config: Config) -> bool:
        then, now = self.config.optim, config.optim
        # Without momentum, SGD has no state to take.
        return self.kind != "weights" and then.name == now.name and (then.name != "sgd" or then.momentum > 0)


@dataclass(frozen=True)
class Setup:
    """A resolved config, its data, its length in steps, and what the user should know about them."""

    config: Config
    corpora: Corpora
    steps: int
    notices: list[str]


def resolve(config: Config, origin: Origin | None, *, progress: bool = False) -> Setup:
    """It may take long: raw files are prepared here."""
    if origin is not None:
        config = _inherit(config, origin)
        check_shape(config, origin.config, origin.checkpoint)
    check_split(config)
    tokenizer = _tokenizer(config, origin)
    config = _fit_model(config, tokenizer)
    corpora = open_corpora(config, tokenizer, progress=progress)
    steps = _steps(config, corpora)
    notices = _unused_settings(config, corpora, steps) + DeepSpeedJson(config).notices(config)
    if origin is not None and origin.kind != "weights" and origin.config.optim.name != config.optim.name:
        notices.append(
            f"{config.optim.name} starts with no state: the checkpoint has {origin.config.optim.name}'s."
        )
    if origin is not None and origin.kind == "resume":
        notices += check_changes(config, corpora, steps, origin.config, origin.checkpoint)
    if origin is not None and config.run.resume_from:
        config = _pin_branch(config, origin)
    if origin is not None and origin.kind != "weights":
        notices += describe_continuation(config, steps, origin.config, origin.checkpoint)
        config = config.replace(
            "train", skip_steps=sorted({*config.train.skip_steps, *origin.config.train.skip_steps})
        )
    if origin is not None and origin.kind == "branch" and steps <= origin.step:
        raise UserError(
            f"run.resume_from is at step {origin.step}, and this run ends at step {steps}. A branch counts on "
            "from its checkpoint: give it more steps, or use model.init_from to count from 0."
        )
    return Setup(config, corpora, steps, notices)


def _pin_branch(config: Config, origin: Origin) -> Config:
    """Name the very checkpoint, since a run folder's newest one changes."""
    if origin.kind == "branch":
        return config.replace("run", resume_from=str(origin.checkpoint.path.resolve()))
    pinned = origin.config.run.resume_from
    asked = Path(config.run.resume_from or "").expanduser().resolve()
    # Where the saved path is gone, the runs were moved, and nothing can be told.
    if not pinned or (
        Path(pinned).parent.exists() and asked.exists() and not Path(pinned).is_relative_to(asked)
    ):
        raise UserError(
            f"{config.run.dir} has checkpoints of its own, which did not start from {config.run.resume_from}. "
            "Give the branch a new run.dir, or remove run.resume_from."
        )
    return config.replace("run", resume_from=pinned)


def _inherit(config: Config, origin: Origin) -> Config:
    """A model that comes from another run keeps that run's shape, where the config gives none."""
    saved = origin.config.model
    derived = config.model.init_from or config.run.resume_from
    unset = [key for key in SHAPE_KEYS if derived and key not in config.model.model_fields_set]
    unset += [key for key in ("vocab_size", "max_positions") if getattr(config.model, key) is None]
    values = {**config.model.model_dump(), **{key: getattr(saved, key) for key in unset}}
    return config_from_dict({**config.model_dump(), "model": values})


def _tokenizer(config: Config, origin: Origin | None) -> Tokenizer:
    if origin is None:
        return choose_tokenizer(config.data)
    stored = load_tokenizer(origin.checkpoint.path / "tokenizer")
    name, saved = config.data.tokenizer, origin.config.data
    # The stored one needs no hub, and keeps a char alphabet when the data changes. A file may have been edited.
    same_name = name == saved.tokenizer and config.data.langs == saved.langs
    if name is None or (same_name and not os.path.exists(name)):
        return stored
    tokenizer = choose_tokenizer(config.data)
    if tokenizer.fingerprint != stored.fingerprint:
        raise UserError(
            f"data.tokenizer is {name}, but {origin.checkpoint.path} was trained with another tokenizer "
            f"({saved.tokenizer or stored.name}). Set data.tokenizer to null to use the checkpoint's."
        )
    return tokenizer


def _fit_model(config: Config, tokenizer: Tokenizer) -> Config:
    vocab_size = config.model.vocab_size or tokenizer.vocab_size
    positions = config.model.max_positions or config.data.seq_len
    if vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size ({vocab_size}) is below the tokenizer's {tokenizer.vocab_size}. Remove it."
        )
    if positions < config.data.seq_len:
        raise UserError(
            f"data.seq_len ({config.data.seq_len}) is above the model's max_positions ({positions})."
        )
    return config.replace("model", vocab_size=vocab_size, max_positions=positions)


def _steps(config: Config, corpora: Corpora) -> int:
    train = config.train
    if train.tokens:
        return -(-train.tokens // (config.global_batch * config.data.seq_len))
    if train.epochs:
        weighted = zip(corpora.train.values(), corpora.weights or itertools.repeat(1), strict=False)
        return math.ceil(
            train.epochs * sum(len(windows) for windows, weight in weighted if weight) / config.global_batch
        )
    return train.steps or 0


def _unused_settings(config: Config, corpora: Corpora, steps: int) -> list[str]:
    train, scaling = config.train, config.fp16.model_dump(exclude_defaults=True)
    backend = config.parallel.backend
    conditions = {
        "There is no data.valid, and no share for it in data.split, so nothing is validated.": (
            train.eval_every and not corpora.valid
        ),
        f"The fp16 section has no effect, since train.precision is {train.precision}.": (
            scaling and train.precision != "fp16"
        ),
        "fp16.loss_scale fixes the scale, so the other fp16 keys have no effect.": (
            config.fp16.loss_scale and len(scaling) > 1
        ),
        "data.split_by has no effect without data.split.": config.data.split_by != "tokens"
        and not config.data.split,
        f"The fsdp section has no effect, since parallel.backend is {backend}.": (
            backend != "fsdp" and config.fsdp.model_dump(exclude_defaults=True)
        ),
        f"parallel.zero and the deepspeed section have no effect, since parallel.backend is {backend}.": (
            backend != "deepspeed"
            and (config.parallel.zero != 2 or config.deepspeed.model_dump(exclude_defaults=True))
        ),
        "train.save_every is 0, so the trained model is saved only if the job is stopped early.": not train.save_every,
        f"The run ends at step {steps}, before its warm-up does.": config.optim.warmup_steps > steps,
    }
    return [notice for notice, holds in conditions.items() if holds]
