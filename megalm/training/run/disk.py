"""Whether the run's disk has room for the checkpoints that a job will keep."""

import logging
import shutil

from megalm.config import Config
from megalm.runtime.errors import UserError
from megalm.runtime.formatting import format_size
from megalm.training.run.folder import RunFolder

_log = logging.getLogger(__name__)


def check_disk(
    folder: RunFolder,
    config: Config,
    steps: range,
    checkpoint_bytes: int,
    frozen_bytes: int,
    *,
    ranks: int = 1,
) -> None:
    """Refuse a job that would fill the disk before pruning begins to free it. `steps` are those that it will run.

    Checkpoints that are kept for ever only get a warning, since a user may move them away as the run goes on.
    `frozen_bytes` are written once.
    """
    rules, save_every = config.checkpoint, config.train.save_every
    if not save_every:
        return
    milestones = _multiples(rules.keep_every, steps)
    # The last step is saved too, and with `best_by` any validated step may be.
    saves = _multiples(save_every, steps[:-1]) + 1 + milestones + rules.at_start
    saves += _multiples(config.best_every, steps) if rules.best_by or config.train.patience else 0
    # A save is complete before the oldest checkpoint is pruned, and the best may be older still.
    retained = rules.keep_last + 1 + rules.keep_best if rules.keep_last else 1
    # So may the last one before a clean check of the ranks.
    retained += ranks > 1 and config.guard.check_every > save_every * (rules.keep_last - 1) >= 0
    at_once = max(1, min(saves, retained - len(folder.checkpoints.replaceable_steps(rules))))

    free = shutil.disk_usage(folder.path).free
    needed = at_once * checkpoint_bytes + frozen_bytes
    if free < needed:
        raise UserError(
            f"The disk of {folder.path} has {format_size(free)} free, and this job needs {format_size(needed)}: "
            f"{at_once} more checkpoint(s) of {format_size(checkpoint_bytes)}, counting the one being written. Make "
            "room, lower checkpoint.keep_last, or change run.dir."
        )
    in_the_end = min(saves, at_once + milestones) if rules.keep_last else saves
    if free < in_the_end * checkpoint_bytes + frozen_bytes:
        _log.warning(
            "This job will keep up to %d more checkpoints of %s, and the disk of %s has room for %d. Move some "
            "away as the run goes on.",
            in_the_end,
            format_size(checkpoint_bytes),
            folder.path,
            (free - frozen_bytes) // checkpoint_bytes,
        )


def _multiples(interval: int, steps: range) -> int:
    return (steps.stop - 1) // interval - (steps.start - 1) // interval if interval and steps else 0
