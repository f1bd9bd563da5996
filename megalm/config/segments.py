"""From a config with phases to segments: ranges of steps that each have one ordinary config.

A phase is one segment, or one for each stage of its batch ramp. A job runs a segment as it would run a whole run,
saves at its end, and resumes from that checkpoint with the next segment's config.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from data_utils.errors import DataError
from megalm.config.model import SHAPE_KEYS
from megalm.config.phases import PhaseConfig
from megalm.config.schema import Config
from megalm.config.validation import validate
from megalm.runtime.errors import UserError

_MOST_RAMP_STAGES = 8
_BLOCK_SAMPLES = 32  # So that a phase which is added later may have samples up to this many times as long.
# A phase that sets one of these starts a new schedule, which takes only the first from the phases before it.
_SCHEDULE_KEYS = (
    *("schedule", "lr", "warmup_steps", "warmup", "warmup_from"),
    *("decay_steps", "min_lr", "cycles", "waves", "cooldown_steps"),
)
_ALTERNATIVES = {"global_batch": "global_tokens", "micro_batch": "micro_tokens"}


@dataclass(frozen=True)
class Segment:
    """The steps from `start` + 1 to `stop`. Its config's `train.steps` is the last step of the whole run."""

    phase: str
    start: int
    stop: int
    config: Config
    ends_phase: bool
    schedule_start: int  # The step after which its learning-rate schedule begins.
    schedule_stop: int = 0
    has_own_lr: bool = True  # Otherwise its schedule starts at the rate at which the one before it ends.
    has_own_muon_lr: bool = False  # Otherwise Muon's rate keeps its ratio to that starting rate.
    is_in_tokens: bool = False  # Whether its phase's length is given in tokens.
    # For a job that starts at its border, the keys that change there.
    changed_keys: frozenset[str] = frozenset()

    def state_dict(self, step: int) -> dict[str, Any]:
        """What a checkpoint at `step` stores about its place in the run."""
        is_border = self.ends_phase and step == self.stop
        return {"name": self.phase, "start": self.start, "stop": self.stop, "is_border": is_border}


@contextmanager
def in_phase(name: str) -> Iterator[None]:
    """Name the phase in the message of any mistake."""
    try:
        yield
    except (UserError, DataError) as error:
        raise UserError(f"In the phase {name}: {error}") from None


def plan_segments(config: Config) -> list[Segment]:
    """The segments of a config's phases, in order. It raises UserError for a phase whose config is not valid."""
    values = config.model_dump(mode="json", exclude_unset=True, exclude={"phases"})
    values["train"] = {**values.get("train", {}), "steps": 1}
    segments: list[Segment] = []
    start, schedule_start, has_own_lr, has_own_muon_lr = 0, 0, True, False
    for phase in config.phases:
        stated = phase.sections.get("optim", {})
        if segments and stated.keys() & set(_SCHEDULE_KEYS):
            schedule_start, has_own_lr, has_own_muon_lr = start, "lr" in stated, False
            dropped = _SCHEDULE_KEYS[2:]
            values["optim"] = {
                key: value for key, value in values.get("optim", {}).items() if key not in dropped
            }
        has_own_muon_lr |= "muon_lr" in stated
        if "auto" in phase.sections.get(
            "parallel", {}
        ):  # Such a phase does not inherit the layout before it.
            values |= {"parallel": {}, "fsdp": {}}
        values = _overridden(values, phase.sections)
        with in_phase(phase.name):
            own = validate(Config, values).with_checked_parts()
            _check_model_keys(phase, own)
            stages = list(_stages(phase, own))
        for number, (steps, stage) in enumerate(stages, 1):
            is_last = number == len(stages)
            segments.append(
                Segment(
                    phase.name,
                    start,
                    start + steps,
                    stage,
                    is_last,
                    schedule_start,
                    has_own_lr=has_own_lr,
                    has_own_muon_lr=has_own_muon_lr,
                    is_in_tokens=phase.tokens is not None,
                )
            )
            start += steps
    return [_completed(segment, segments) for segment in segments]


def _overridden(values: Mapping[str, Any], sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    merged = {name: {**values.get(name, {}), **sections.get(name, {})} for name in {*values, *sections}}
    train = sections.get("train", {})
    for pair in _ALTERNATIVES.items():
        for stated, other in (pair, pair[::-1]):
            if stated in train and other not in train:
                merged["train"].pop(other, None)
    return merged


def _check_model_keys(phase: PhaseConfig, config: Config) -> None:
    free = config.model.keys_without_tensors | {"max_positions"}
    for key in phase.sections.get("model", {}):
        if (key in SHAPE_KEYS and key not in free) or key in ("init", "init_std"):
            raise UserError(
                f"model.{key} decides the model's tensors, so it belongs in the main model section."
            )


def _stages(phase: PhaseConfig, config: Config) -> Iterator[tuple[int, Config]]:
    """The steps and the config of each stage of a phase. All stages get equal shares of its steps or tokens."""
    if config.deepspeed.config and not (config.train.global_batch or config.train.global_tokens):
        raise UserError("Give train.global_batch in the config itself, and not only in DeepSpeed's file.")
    batch, length = config.global_batch, config.data.seq_len
    sizes = [batch]
    if (first := phase.ramp_from) is not None:
        if first >= batch:
            raise UserError(f"ramp_from ({first}) must be below the phase's batch of {batch} samples.")
        sizes = [
            *range(first, batch, first * math.ceil((batch - first) / first / (_MOST_RAMP_STAGES - 1))),
            batch,
        ]
    total, done = phase.steps or phase.tokens or 0, 0
    for number, size in enumerate(sizes, 1):
        stage = config
        if size != batch and config.batch_varies:
            stage = config.replace("train", global_tokens=size * length)
        elif size != batch:
            stage = config.replace("train", global_batch=size, global_tokens=None)
        tokens_per_step = stage.train.global_tokens if stage.batch_varies else size * length
        unit = 1 if phase.steps else tokens_per_step or 1
        if (steps := math.ceil((total * number // len(sizes) - done) / unit)) > 0:
            done += steps * unit
            yield steps, stage


def _completed(segment: Segment, segments: list[Segment]) -> Segment:
    """Fill in the keys that depend on the other phases."""
    config = segment.config.replace("train", steps=segments[-1].stop)
    stop = max(other.stop for other in segments if other.schedule_start == segment.schedule_start)
    optim, steps = config.optim, stop - segment.schedule_start
    if optim.has_an_end and optim.decay_steps is None:
        if steps <= optim.warmup_steps:
            with in_phase(segment.phase):
                raise UserError(
                    f"The learning-rate schedule lasts {steps:,} steps, which its warm-up would fill."
                )
        config = config.replace("optim", decay_steps=steps)
    lengths = {other.config.data.seq_len for other in segments if other.config.samples == "packed"}
    is_packed = config.samples == "packed" and not config.model.has_encoder
    if is_packed and config.data.shuffle_block is None:
        config = config.replace("data", shuffle_block=math.lcm(*lengths, _BLOCK_SAMPLES * min(lengths)))
    elif lengths and config.samples != "packed":  # The block is meant for the phases that are packed.
        config = config.replace("data", shuffle_block=None)
    model = config.model
    if config.data.train_tokenizer and not config.data.tokenizer_text:
        text_keys = {
            path: source.text_key or other.config.data.text_key
            for other in segments
            for source in other.config.data.train
            for path in source.path
        }
        config = config.replace(
            "data", tokenizer_text=[{"path": path, "text_key": key} for path, key in text_keys.items()]
        )
    # These tokenizers need the language tags of the later phases too.
    if model.has_encoder and config.data.tokenizer in ("byte", "char"):
        languages = {language for other in segments for language in other.config.data.languages()}
        config = config.replace("data", langs=sorted(languages))
    if model.has_position_table and not (model.max_positions or model.init_from or config.run.resume_from):
        lengths = {max(other.config.data.seq_len, other.config.data.eval_seq_len or 0) for other in segments}
        config = config.replace("model", max_positions=max(lengths))
    return replace(segment, config=config, schedule_stop=stop)
