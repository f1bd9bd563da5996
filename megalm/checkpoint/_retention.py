"""Which of a run's checkpoints are kept.

A checkpoint is kept by the present config, and also by the config of every earlier job that left a checkpoint at
or after its step. So a resume that leaves out `keep_every`, or lowers `keep_last`, deletes nothing that was meant
to stay.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from megalm.checkpoint._manifest import Manifest
from megalm.config import CheckpointConfig

_RULE_KEYS = ("keep_last", "keep_every", "keep_best", "best_by")


@dataclass(frozen=True)
class SavedWith:
    """What pruning needs to know of one checkpoint.

    Validation metrics can be compared only within a `series`, which ends when the validation data changes.
    """

    rules: CheckpointConfig | None
    series: str
    metrics: Mapping[str, Any]

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        stored = manifest.config.get("checkpoint")
        rules = stored and CheckpointConfig(**{key: stored[key] for key in _RULE_KEYS if key in stored})
        series = manifest.state.get("validation", {}).get("series", "")
        return cls(rules or None, series, {"valid_loss": manifest.valid_loss, **manifest.metrics})


def best_step(saved: Mapping[int, SavedWith], rules: CheckpointConfig) -> int | None:
    """The best of the checkpoints that were validated on the same data as the newest."""
    scored = [
        (badness, step)
        for step, checkpoint in saved.items()
        if checkpoint.series == saved[max(saved)].series
        and (badness := rules.badness(checkpoint.metrics)) is not None
    ]
    return min(scored)[1] if scored else None


def steps_to_keep(saved: Mapping[int, SavedWith], present: CheckpointConfig) -> set[int]:
    steps = sorted(saved)
    # Each rule reaches up to the last step that was saved under it. The present ones reach every step.
    last_reach: dict[int, int] = {}
    every_reach: dict[int, int] = {}
    best_reach: dict[tuple[str, str], tuple[int, CheckpointConfig]] = {}
    stored_rules = [(step, saved[step].rules or present) for step in steps]
    for step, rules in [*stored_rules, *((step, present) for step in steps[-1:])]:
        last_reach[rules.keep_last] = step
        if rules.keep_every:
            every_reach[rules.keep_every] = step
        if rules.keep_best:
            best_reach[rules.best_by or "valid_loss", saved[step].series] = (step, rules)

    keep: set[int] = set()
    for count, reach in last_reach.items():
        newest = steps[-count:] if count else steps
        keep.update(step for step in newest if step <= reach)
    for interval, reach in every_reach.items():
        keep.update(step for step in steps if step <= reach and step % interval == 0)
    for reach, rules in best_reach.values():
        if (best := best_step({step: saved[step] for step in steps if step <= reach}, rules)) is not None:
            keep.add(best)
    return keep
