"""Which of a run's checkpoints are kept.

A checkpoint is kept by the present config, and also by the config of every earlier job that left a checkpoint at
or after its step. So a resume that leaves out `keep_every`, or lowers `keep_last`, deletes nothing that was meant
to stay.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from megalm.checkpoint.manifest import Manifest
from megalm.config import CheckpointConfig

_RULE_KEYS = ("keep_last", "keep_every", "keep_best", "best_by")


@dataclass(frozen=True)
class SavedWith:
    """What pruning needs to know of one checkpoint.

    Validation metrics can be compared only within a `series`, which ends when the validation data changes.
    `clean_step` is that of the last check which found all ranks sound.
    """

    rules: CheckpointConfig | None
    series: str
    metrics: Mapping[str, Any]
    ends_phase: bool = False
    clean_step: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        stored = manifest.config.get("checkpoint")
        rules = stored and CheckpointConfig(**{key: stored[key] for key in _RULE_KEYS if key in stored})
        series = manifest.state.get("validation", {}).get("series", "")
        ends_phase = manifest.state.get("phase", {}).get("is_border", False)
        clean_step = manifest.state.get("callbacks", {}).get("RankCheck", {}).get("clean_step")
        metrics = {"valid_loss": manifest.valid_loss, **manifest.metrics}
        return cls(rules or None, series, metrics, ends_phase, clean_step)


def best_step(saved: Mapping[int, SavedWith], rules: CheckpointConfig) -> int | None:
    """The best of the checkpoints that were validated on the same data as the newest."""
    scored = [
        (badness, step)
        for step, checkpoint in saved.items()
        if checkpoint.series == saved[max(saved)].series
        and (badness := rules.badness(checkpoint.metrics)) is not None
    ]
    return min(scored)[1] if scored else None


def permanent_steps(saved: Mapping[int, SavedWith], present: CheckpointConfig) -> set[int]:
    """The checkpoints that are never pruned: milestones, ends of phases, and those saved with `keep_last` 0."""
    reach_by_interval: dict[int, int] = {}
    for step, rules in _rules_by_step(saved, present):
        if interval := rules.keep_every if rules.keep_last else 1:
            reach_by_interval[interval] = step
    return {step for step in saved if saved[step].ends_phase} | {
        step
        for interval, reach in reach_by_interval.items()
        for step in saved
        if step <= reach and step % interval == 0
    }


def _rules_by_step(
    saved: Mapping[int, SavedWith], present: CheckpointConfig
) -> list[tuple[int, CheckpointConfig]]:
    """Each set of rules with a step up to which it applies. The current rules apply to every step."""
    steps = sorted(saved)
    stored = [(step, saved[step].rules or present) for step in steps]
    return [*stored, *((step, present) for step in steps[-1:])]


def steps_to_keep(saved: Mapping[int, SavedWith], present: CheckpointConfig) -> set[int]:
    steps = sorted(saved)
    last_reach: dict[int, int] = {}
    best_reach: dict[tuple[str, str], tuple[int, CheckpointConfig]] = {}
    for step, rules in _rules_by_step(saved, present):
        if rules.keep_last:
            last_reach[rules.keep_last] = step
        if rules.keep_best:
            best_reach[rules.best_by or "valid_loss", saved[step].series] = (step, rules)

    keep = permanent_steps(saved, present)
    for count, reach in last_reach.items():
        keep.update(step for step in steps[-count:] if step <= reach)
    for reach, rules in best_reach.values():
        if (best := best_step({step: saved[step] for step in steps if step <= reach}, rules)) is not None:
            keep.add(best)
    if steps and (clean_step := saved[steps[-1]].clean_step) is not None:  # The way back from a bad rank.
        keep.update([step for step in steps if step <= clean_step][-1:])
    return keep
