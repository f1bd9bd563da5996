"""Running a config's phases: which segment a job is in, and what may change where two of them meet."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from data_utils.tokenization import Tokenizer
from megalm.config import Config, Segment, in_phase, plan_segments
from megalm.config.phases import PHASE_SECTIONS
from megalm.contracts import Shard
from megalm.convert import StoredModel
from megalm.optim import rate_at
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run.origin import Origin, open_origin
from megalm.training.run.setup import Setup, grown_context, resolve

_log = logging.getLogger(__name__)


def segments_of(config: Config) -> list[Segment]:
    """The segments of the config's phases. A schedule without a learning rate of its own has been given one."""
    segments: list[Segment] = []
    for segment in plan_segments(config):
        if not segment.has_own_lr:
            before = next(other for other in segments if other.stop == segment.schedule_start)
            with in_phase(segment.phase):
                segment = replace(segment, config=_starting_at(segment, rate_at_step(before, before.stop)))
        segments.append(segment)
    return segments


def rate_at_step(segment: Segment, step: int) -> float:
    return rate_at(
        segment.config.optim, segment.schedule_stop - segment.schedule_start, step - segment.schedule_start
    )


def _starting_at(segment: Segment, lr: float) -> Config:
    config = segment.config
    if lr <= (config.optim.min_lr or 0):
        raise UserError(
            f"The schedule before this one ends at a learning rate of {lr:g}. Give the phase an optim.lr."
        )
    muon_lr = config.optim.muon_lr
    if muon_lr and not segment.has_own_muon_lr:
        muon_lr = muon_lr * lr / config.optim.lr
    return config.replace("optim", lr=lr, muon_lr=muon_lr)


def config_of_phase(config: Config, name: str | None = None) -> Config:
    """The config of one phase as if it were a run of its own, with its full batch. By default it is the first."""
    names = [phase.name for phase in config.phases]
    if name is not None and name not in names:
        raise UserError(f"The config has no phase {name}. It has {', '.join(names) or 'none'}.")
    if not names:
        return config
    own = [segment for segment in segments_of(config) if segment.phase == (name or names[0])]
    config = own[-1].config
    if config.run.resume_from:  # A branch counts on from its checkpoint, so it keeps the whole run's length.
        return config
    if config.model.init_from and not config.model.max_positions:
        with open_origin(config, World(alone=True), quick=True, resume=False) as origin:
            assert origin is not None
            if (longest := grown_context(config, origin)) != origin.model.config.max_positions:
                config = config.replace("model", max_positions=longest)
    return config.replace("train", steps=own[-1].stop - own[0].start)


def current_segment(segments: Sequence[Segment], origin: Origin | None) -> Segment:
    """The segment of the job's next step, or the last one if the run is over. Its config fits the stored run."""
    step = origin.step if origin else 0
    segment = next((segment for segment in segments if segment.stop > step), segments[-1])
    if origin is None or origin.checkpoint is None or origin.config is None:
        return segment
    config, stored = segment.config, origin.checkpoint.manifest.state.get("phase")
    if stored is not None and origin.kind == "resume" and step > 0:
        _check_begun_phases(segments, step, stored["name"], stored["start"])
        _check_same_step_size(segments, step, origin.config)
    config = _keeping_order(config, origin.config)
    # Editing a later phase moves the end of a schedule that spans it.
    allowed = [*config.run.allow_changes, "optim.decay_steps"]
    changed: frozenset[str] = frozenset(PHASE_SECTIONS if step == 0 else ())
    if step == segment.start > 0:
        changed = _changed_keys(next(own for own in segments if own.stop == step).config, segment.config)
        allowed += ["data.train"] if "data.chat_template" in changed else []
        if step == segment.schedule_start:
            config = config.replace("checkpoint", skip_loading=[*config.checkpoint.skip_loading, "schedule"])
    return replace(segment, config=config.replace("run", allow_changes=allowed), changed_keys=changed)


def _changed_keys(before: Config, after: Config) -> frozenset[str]:
    """The keys in which two segments differ, and those that follow from them. The others must fit the checkpoint."""
    keys = {
        f"{section}.{key}"
        for section in PHASE_SECTIONS
        for key, value in getattr(after, section)
        if value != getattr(getattr(before, section), key)
    }
    if any(key.startswith("data.") for key in keys):
        keys |= {"data.train", "data.reset_attention", "data.reset_positions", "data.shuffle_block"}
    if keys & {"data.seq_len", "train.global_tokens"}:
        keys.add("train.global_batch")
    if any(key.startswith("model.") and key.endswith("dropout") for key in keys):
        keys |= {"model.attention_dropout", "model.hidden_dropout", "model.activation_dropout"}
    return frozenset(keys)


def _keeping_order(config: Config, before: Config) -> Config:
    """The order in which the sources have been read so far stays, whatever lengths the later phases have now."""
    if before.samples == config.samples == "packed" and not config.model.has_encoder:
        return config.replace("data", shuffle_block=before.data.shuffle_block)
    return config


def _check_begun_phases(segments: Sequence[Segment], step: int, name: str, start: int) -> None:
    now = next((segment for segment in segments if segment.stop >= step), segments[-1])
    if (now.phase, now.start) != (name, start):
        raise UserError(
            f"The run is at step {step:,}, in a part of the phase {name} that began after step {start:,}. The config's "
            f"phases now put that step in {now.phase}, after step {now.start:,}. Restore the names, the lengths and "
            "the ramps of the phases that have begun. The later ones may change."
        )


def _check_same_step_size(segments: Sequence[Segment], step: int, saved: Config) -> None:
    """A length in tokens is divided by the size of a step, so that size must be the one of the steps that are done."""
    now = next((segment for segment in segments if segment.stop >= step), segments[-1])
    if now.is_in_tokens and _tokens_per_step(now.config) != _tokens_per_step(saved):
        raise UserError(
            f"The phase {now.phase} is measured in tokens, and its steps so far had {_tokens_per_step(saved):,} each, "
            f"not {_tokens_per_step(now.config):,}. Restore its batch and data.seq_len. To change them, end it by "
            f"phases.{now.phase}.steps={step - now.start} and add a phase for the rest."
        )


def _tokens_per_step(config: Config) -> int:
    return (
        (config.train.global_tokens or 0)
        if config.batch_varies
        else config.global_batch * config.data.seq_len
    )


class _ModelToBe(StoredModel):
    """The model that a later phase will start from. It has a config and a tokenizer, and no weights yet."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.run_dir, setup.config.model, setup.dtype, setup.usage)
        self._tokenizer = setup.corpora.tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        raise NotImplementedError


def set_up_ahead(segment: Segment, before: Setup, *, progress: bool) -> Setup:
    """Resolve a later segment and open its data, as the job will when it gets there. `before` is the one before it."""
    config = segment.config
    config = config.replace("model", init_from=config.model.init_from or config.run.resume_from)
    config = config.replace("data", tokenizer=None).replace("run", resume_from=None, start_step=0)
    config = config.model_copy(update={"loading": type(config.loading)()})
    config = _keeping_order(config, before.config)
    if config.train.precision == "auto":
        config = config.replace("train", precision=before.config.train.precision)
    with in_phase(segment.phase):
        origin = Origin("planned", _ModelToBe(before), 0)
        return resolve(config, origin, progress=progress, segment=replace(segment, config=config))


def describe_segment(segment: Segment) -> dict[str, object]:
    """A segment's steps, tokens and learning rates, as JSON data."""
    config, steps = segment.config, segment.stop - segment.start
    peak = min(
        segment.stop, max(segment.start + 1, segment.schedule_start + math.ceil(config.optim.warmup_steps))
    )
    rates = {"first_lr": segment.start + 1, "peak_lr": peak, "last_lr": segment.stop}
    return {
        "phase": segment.phase,
        "first_step": segment.start + 1,
        "last_step": segment.stop,
        "batch": config.global_batch,
        "seq_len": config.data.seq_len,
        "tokens": steps * _tokens_per_step(config),
        **{name: float(f"{rate_at_step(segment, step):.4g}") for name, step in rates.items()},
    }
