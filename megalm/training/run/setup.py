"""Filling in what a config leaves open, and refusing what cannot run, before any model is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import mpu
from data_utils.tokenization import Tokenizer
from megalm.config import (
    EVALS_PREFIX,
    SHAPE_KEYS,
    Config,
    DeepSpeedJson,
    Segment,
    config_from_dict,
    keep_stored_defaults,
)
from megalm.convert import Transplant, Usage
from megalm.corpora import Corpora, WindowCorpora, check_formats, open_corpora, storage_session
from megalm.evals import check_evals
from megalm.families.wrapped import options_over
from megalm.models import outline
from megalm.optim.groups import matching_group
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import working_dtype
from megalm.tasks import TokenTask, make_task
from megalm.tasks.objective import active_losses
from megalm.training.run.changes import check_changes, check_shape, describe_continuation
from megalm.training.run.chat import chat_notices, settle_chat
from megalm.training.run.fast_path import choose_precision
from megalm.training.run.freezing import check_trained_stages
from megalm.training.run.layout import check_split
from megalm.training.run.length import budget_notices, check_schedule, run_length
from megalm.training.run.notices import unused_settings
from megalm.training.run.origin import Origin
from megalm.training.run.tokenizer import run_tokenizer, run_usage, settle_tokenization
from megalm.training.run.validation import Validation, check_held_out_targets, identify_validation

_FITTED_KEYS = ("vocab_size", "max_positions", "memory", "attention_span")  # By default, to the data.


@dataclass(frozen=True)
class Setup:
    """A resolved config, its data, its length in steps, and what the user should know about them."""

    config: Config
    corpora: Corpora
    steps: int
    notices: list[str]
    usage: Usage
    validation: Validation
    transplant: Transplant | None = None
    segment: Segment | None = None  # In a run with phases, the part of it that `config` describes.
    tried_memory: Sequence[str] = ()  # See `check_memory`.

    @property
    def stop_at(self) -> int | None:
        """The step after which the loop saves and stops, if that comes before the run's end or was asked for."""
        ends = [self.segment.stop] if self.segment and self.segment.stop < self.steps else []
        return min([*ends, *filter(None, [self.config.train.stop_at])], default=None)

    @property
    def run_dir(self) -> Path:
        return Path(self.config.run.dir).expanduser()

    @property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.config.train.precision)


def resolve(
    config: Config,
    origin: Origin | None,
    *,
    progress: bool = False,
    device: torch.device | None = None,
    segment: Segment | None = None,
) -> Setup:
    """Complete and check `config`, and open its data. That may take long, since raw files are tokenized here.

    `device`, by default the CPU, decides `train.precision: auto`. In a run with phases, `config` is that of `segment`.
    """
    if origin is not None and origin.config is not None:
        config = keep_stored_defaults(config, origin.config)
    at_border = segment is not None and origin is not None and origin.step == segment.start
    config = choose_precision(
        _with_stored_shape(config, origin, at_border), origin, device or torch.device("cpu")
    )
    check_split(config)
    with storage_session(config.data):
        check_formats(config.data, origin.config.data if origin and origin.config else None)
        tokenizer = run_tokenizer(config, origin)
        config = settle_tokenization(config, origin, tokenizer)
    config = _fit_model(config, tokenizer.vocab_size)
    _check_samples(config)
    check_evals(config)
    transplant = _plan_weights(config, origin, tokenizer)
    hints = list(transplant.notices) if transplant else []
    for loss in active_losses(config):
        hints += loss.check(tokenizer)
    config, usage, chat = settle_chat(config, run_usage(config, origin), origin, tokenizer)
    corpora = open_corpora(config, tokenizer, progress=progress, chat=chat)
    hints += chat_notices(config, corpora)
    steps = run_length(config, corpora, origin)
    if isinstance(corpora, WindowCorpora):
        corpora = replace(corpora, last_step=segment.stop if segment else steps)
    check_held_out_targets(config, corpora)
    _check_groups(config)
    _check_best_by(config, make_task(config, corpora, torch.device("cpu")))
    notices = [*unused_settings(config, corpora, steps), *DeepSpeedJson(config).notices(config), *hints]
    if config.data.trains:
        notices += budget_notices(config) + check_schedule(config, steps, origin.config if origin else None)
    validation = identify_validation(config, corpora, origin)
    if validation.changed and corpora.valid and origin is not None and origin.kind == "resume":
        notices.append(
            "The validation data or its settings have changed, so the best checkpoint is chosen anew from here on. "
            "The earlier best is kept."
        )
    if origin is not None and origin.checkpoint and (saved := origin.config):
        if not origin.takes("optimizer", config) and (config.optim.name != "sgd" or config.optim.momentum):
            whose = f"{saved.optim.name}'s" if "optimizer" in origin.checkpoint.manifest.tensors else "none"
            notices.append(f"{config.optim.name} starts with no state: the checkpoint has {whose}.")
        if origin.kind == "resume":
            planned = segment.changed_keys if segment else ()
            notices += check_changes(config, corpora, steps, saved, origin.checkpoint, planned)
        if config.run.resume_from:
            config = _pin_branch(config, origin, saved)
        notices += describe_continuation(config, steps, saved, origin.checkpoint)
        config = config.replace(
            "train", skip_steps=sorted({*config.train.skip_steps, *saved.train.skip_steps})
        )
    if (
        origin is not None
        and origin.kind in ("branch", "weights")
        and config.data.trains
        and steps <= origin.step
    ):
        key = "run.resume_from" if origin.kind == "branch" else "run.start_step"
        raise UserError(
            f"{key} is at step {origin.step}, and this run ends at step {steps}. A branch counts on "
            "from its checkpoint: give it more steps, or use model.init_from alone to count from 0."
        )
    return Setup(config, corpora, steps, notices, usage, validation, transplant, segment)


def resolve_model(config: Config, origin: Origin | None) -> Config:
    """Complete only the model's shape. It needs no data, and no tokenizer if the vocabulary's size is known."""
    config = _with_stored_shape(config, origin)
    return _fit_model(config, config.model.vocab_size or run_tokenizer(config, origin).vocab_size)


def _with_stored_shape(config: Config, origin: Origin | None, at_border: bool = False) -> Config:
    if origin is None:
        return config
    starts_anew = at_border or origin.kind in ("branch", "planned")
    config = _inherit(config, origin, may_grow=starts_anew)
    if not _transplants(config, origin):
        check_shape(config, origin.model, fine_tuning=origin.kind == "weights", starts_anew=starts_anew)
    try:
        config.check_model()
    except ValueError as error:
        raise UserError(f"With the shape of {origin.model.path}: {error}.") from None
    return config


def _pin_branch(config: Config, origin: Origin, saved: Config) -> Config:
    """Make `run.resume_from` name one checkpoint, since a run folder's newest one changes."""
    if origin.kind == "branch":
        return config.replace("run", resume_from=str(origin.model.path.resolve()))
    pinned = saved.run.resume_from
    asked = Path(config.run.resume_from or "").expanduser().resolve()
    # Where the saved path is gone, the runs were moved, and nothing can be told.
    can_tell = pinned and Path(pinned).parent.exists() and asked.exists()
    if not pinned or (can_tell and not Path(pinned).is_relative_to(asked)):
        raise UserError(
            f"{config.run.dir} has checkpoints of its own, which did not start from {config.run.resume_from}. "
            "Give the branch a new run.dir, or remove run.resume_from."
        )
    return config.replace("run", resume_from=pinned)


def grown_context(config: Config, origin: Origin) -> int | None:
    """The stored model's context length, raised to the config's sequence length if no tensor depends on it."""
    stored = origin.model.config
    if stored.has_position_table or stored.positions == "relative":
        return stored.max_positions
    return max(filter(None, (stored.max_positions, config.data.seq_len, config.data.eval_seq_len)))


def _inherit(config: Config, origin: Origin, *, may_grow: bool) -> Config:
    """A model that comes from another run keeps that run's shape, where the config gives none.

    If it `may_grow`, its context length rises to the config's sequence length.
    """
    own = config.model.model_dump(exclude_unset=True)
    derived = config.model.init_from or config.run.resume_from
    unset = [key for key in SHAPE_KEYS if derived and key not in own]
    unset += [key for key in _FITTED_KEYS if getattr(config.model, key) is None]
    if origin.kind == "weights" and config.loading.new_tokenizer:
        unset = [key for key in unset if key != "vocab_size"]
    stored = origin.model.config
    # An encoder that followed its decoder must not follow a change of that.
    followed = {key: value for key, value in stored.shape().items() if key.startswith("encoder_")}
    model = own | {key: followed.get(key, getattr(stored, key)) for key in unset}
    if may_grow and "max_positions" in unset:
        model["max_positions"] = grown_context(config, origin)
    if derived and stored.is_wrapped and "arch_options" in own:
        model["arch_options"] = options_over(stored.arch_options, own["arch_options"])
    for prefix in ("", "encoder_"):
        tying, layers = f"{prefix}tying", own.get(f"{prefix}layers")
        if tying not in own and layers not in (None, len(model.get(tying, ()))):
            model.pop(tying, None)  # The inherited tying would override the depth that the config asks for.
    return config_from_dict({**config.model_dump(exclude_unset=True), "model": model})


def _fit_model(config: Config, vocab_size: int) -> Config:
    model, data = config.model, config.data
    longest, key = max((data.seq_len, "seq_len"), (data.eval_seq_len or 0, "eval_seq_len"))
    sizes = {"vocab_size": vocab_size, "max_positions": longest}
    if model.positions == "relative":
        sizes = {**sizes, **dict.fromkeys(("max_positions", "memory", "attention_span"), data.seq_len)}
    elif (model.max_positions or longest) < longest:
        raise UserError(f"data.{key} ({longest}) is above the model's max_positions ({model.max_positions}).")
    if (model.vocab_size or vocab_size) < vocab_size:
        raise UserError(
            f"model.vocab_size ({model.vocab_size}) is below the tokenizer's {vocab_size}. Remove it."
        )
    return config.replace(
        "model", **{key: size for key, size in sizes.items() if getattr(model, key) is None}
    )


def _check_samples(config: Config) -> None:
    if config.data.shuffle_block and config.samples != "packed":
        raise UserError(
            f"data.shuffle_block is for packed samples, and data.samples is {config.samples}. Remove it."
        )
    if config.model.memory and config.samples != "stream":
        raise UserError(
            f"Memory needs rows that go on from step to step, and data.samples is {config.samples}. Remove that, "
            "or set model.memory=0."
        )
    if config.samples == "stream" and any(source.weight is not None for source in config.data.train):
        raise UserError("A stream reads its sources end to end, so remove the weights from data.train.")


def _transplants(config: Config, origin: Origin | None) -> bool:
    """Whether the `loading` section allows the stored model to have another shape."""
    return origin is not None and origin.kind == "weights" and bool(config.loading.changed())


def _plan_weights(config: Config, origin: Origin | None, tokenizer: Tokenizer) -> Transplant | None:
    takes_weights = origin is not None and origin.kind == "weights"
    if not (takes_weights or config.model.train_only):
        return None
    model = outline(config.model)
    check_trained_stages(model, config.parallel, config.data.seq_len)
    if origin is None or not takes_weights:
        return None
    loading, old = config.loading, None
    if loading.new_tokenizer and not (old := origin.model.choose_tokenizer(loading.old_tokenizer)):
        raise UserError(f"{origin.model.path} comes with no tokenizer. Name it as loading.old_tokenizer.")
    return Transplant(origin.model, model.shapes, loading, (old, tokenizer) if old else None)


def _check_groups(config: Config) -> None:
    """Each group must match some tensor, and must not divide a fused one."""
    if not config.optim.groups:
        return
    with mpu.unsharded():  # The process groups may not exist yet.
        fused = [[box.name for box in at.boxes] for at in mpu.shard_map(outline(config.model)).values()]
    used = [matching_group(config.optim, names) for names in fused]
    for group in config.optim.groups:
        for part in group.match:
            if not any(
                own is group and part in name
                for own, names in zip(used, fused, strict=True)
                for name in names
            ):
                raise UserError(
                    f"optim.groups matches {part!r}, which is in the name of no tensor that an earlier group leaves. "
                    f"The names are such as {fused[0][0]} and {fused[len(fused) // 2][0]}."
                )


def _check_best_by(config: Config, task: TokenTask) -> None:
    if not (config.checkpoint.best_by or config.train.patience):
        return
    if config.evals.tasks and (config.checkpoint.best_by or "").startswith(EVALS_PREFIX):
        return  # It is checked when the tasks are loaded.
    names = task.metric_names() if config.train.eval_every else []
    names += ["valid_loss_ema"] if names and config.train.ema_decay else []
    if (metric := config.checkpoint.best_by or "valid_loss") not in names:
        key = "checkpoint.best_by" if config.checkpoint.best_by else "train.patience"
        raise UserError(f"{key} follows {metric}, but validation gives {', '.join(names) or 'nothing'}.")
