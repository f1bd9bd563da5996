"""How many steps a run has, and whether its learning-rate schedule fits into them."""

import math
from collections.abc import Mapping
from typing import Any

from megalm.config import Config
from megalm.corpora import Corpora, LineCorpora, LinePosition, WindowCorpora
from megalm.optim import cooldown_length
from megalm.runtime.errors import UserError
from megalm.training.run.origin import Origin


def run_length(config: Config, corpora: Corpora, origin: Origin | None) -> int:
    """The run's last step.

    A length in tokens or epochs counts what the checkpoint says was consumed, whatever the batch size was then.
    Only the rest is divided by today's batch.
    """
    if not config.data.trains or config.train.steps:
        return config.train.steps or 0
    step, position = 0, None
    if origin is not None and origin.checkpoint is not None and origin.config is not None:
        state = origin.checkpoint.manifest.state
        if _length_settings(config, corpora.identity()) == _length_settings(origin.config, state["data"]):
            return state["last_step"]
        step, position = origin.step, state["task"]
    if isinstance(corpora, LineCorpora):
        left = _steps_left_in_lines(config, corpora, step, position)
    else:
        left = _steps_left_in_windows(config, corpora, position)
    return step + max(0, math.ceil(round(left, 6)))


def _length_settings(config: Config, data: Mapping[str, Any]) -> list[Any]:
    return [
        config.train.model_dump(include={"steps", "tokens", "epochs", "global_batch", "global_tokens"}),
        config.data.model_dump(
            include={"seq_len", "samples", "order", "buckets", "parallel_share", "temperature"}
        ),
        [source["content"] for source in data["sources"]],
        data["weights"],
    ]


def _steps_left_in_windows(
    config: Config, corpora: WindowCorpora, position: Mapping[str, Any] | None
) -> float:
    used_tokens: Mapping[str, int] = position["used_tokens"] if position else {}
    train, seq_len = config.train, config.data.seq_len
    if train.tokens:  # Sources that the run no longer reads count too.
        return (train.tokens - sum(used_tokens.values())) / (config.global_batch * seq_len)
    weights = corpora.weights or [1] * len(corpora.train)
    sources = [source for source, weight in zip(corpora.train.values(), weights, strict=True) if weight]
    wanted = (train.epochs or 0) * sum(len(source) for source in sources)
    used = sum(math.ceil(used_tokens.get(source.fingerprint, 0) / seq_len) for source in sources)
    return (wanted - used) / config.global_batch


def _steps_left_in_lines(
    config: Config, corpora: LineCorpora, step: int, state: Mapping[str, Any] | None
) -> float:
    """Batches may differ in size here, so the steps that are left go by the mean batch."""
    position = LinePosition(config, corpora)
    if state is not None:
        position.load_state_dict(state)
    examples_per_step, tokens_per_step = position.typical()
    if config.train.tokens:
        return (config.train.tokens - position.consumed(step)[1]) / tokens_per_step
    outlook, epochs = position.outlook(step), config.train.epochs or 0
    left = sum((epochs - outlook[lines.fingerprint][1]) * len(lines) for lines in corpora.train.values())
    return left / examples_per_step


def check_schedule(config: Config, steps: int, saved: Config | None) -> list[str]:
    """Refuse a schedule that would not be followed as it is written. Returns notices.

    A run that was `saved` with this very schedule goes on with it.
    """
    optim = config.optim
    end = optim.decay_steps or steps
    keys = ("warmup_steps", "decay_steps", "cooldown_steps", "schedule")
    is_stored = saved is not None and all(getattr(saved.optim, key) == getattr(optim, key) for key in keys)
    # pretrain-gpt2 lays a whole number of decay steps after a warm-up that may be a fraction of a step.
    decay_is_shifted = end % 1 != 0 and end > 1
    for key, value in (("warmup_steps", optim.warmup_steps), ("decay_steps", optim.decay_steps or 0)):
        if 0 < value < 1 and not (is_stored or decay_is_shifted):
            raise UserError(
                f"optim.{key} is {value:g}, which is less than one step. It counts steps, not a share of the run: "
                f"for {value:.0%} of these {steps:,} steps, set optim.{key}={max(1, round(value * steps))}."
            )
    cooldown, room = cooldown_length(optim, steps), max(0, end - optim.warmup_steps)
    if optim.schedule != "wsd" or cooldown <= room:
        return []
    overlap = (
        f"The wsd cool-down of {cooldown:,} steps overlaps the warm-up, which leaves {room:,g} of the schedule's "
        f"{end:,g} steps."
    )
    if optim.cooldown_steps is None or is_stored:
        return [f"{overlap} The rate falls over those."]
    raise UserError(f"{overlap} Lower optim.cooldown_steps or optim.warmup_steps, or make the run longer.")


def budget_notices(config: Config) -> list[str]:
    budget, taken = config.train.global_tokens, config.global_batch * config.data.seq_len
    if not budget or config.batch_varies or budget == taken:
        return []
    return [
        f"train.global_tokens is {budget:,}, which is not a multiple of data.seq_len. A step takes {taken:,}."
    ]
