"""Choosing the checkpoints to average: consecutive saves of a run, with none pruned in between."""

from data_utils.errors import option_name
from megalm.checkpoint import Checkpoint, CheckpointFolder
from megalm.config import Config, stored_config
from megalm.runtime.errors import UserError


def earlier_saves(last: Checkpoint, count: int) -> list[str]:
    """Return the paths of the `count - 1` checkpoints that the run saved just before `last`, oldest first."""
    if count < 1:
        raise UserError(f"{option_name('average')} is {count}, but it must be at least 1.")
    folder = CheckpointFolder(last.path.resolve().parent)
    steps = [step for step in folder.steps() if step > 0]  # Step 0 holds the untrained weights.
    earlier = [step for step in steps if step < last.step]
    config = stored_config(last.manifest.config)
    keep_last = config.checkpoint.keep_last
    newest = steps[-keep_last:]  # Nothing between these was pruned. With a keep_last of 0, they are all.

    consecutive = [last.step]
    later_config = config
    for step in reversed(earlier):
        if len(consecutive) == count:
            break
        own_config = stored_config(Checkpoint(folder.of_step(step)).manifest.config)
        if step in newest:
            intervals = _save_intervals(later_config)
        else:  # It was kept as a milestone or as the best, so any kind of save may have followed it.
            intervals = [*_save_intervals(own_config), *_save_intervals(later_config)]
            if later_config.checkpoint.best_by:
                intervals.append(later_config.best_every)
        next_saves = [(step // interval + 1) * interval for interval in intervals if interval]
        if any(next_save < consecutive[0] for next_save in next_saves):
            break
        consecutive.insert(0, step)
        later_config = own_config

    if len(consecutive) < count:
        raise UserError(_too_few(folder, count, consecutive, earlier, keep_last, [last.step] == steps[-1:]))
    return [str(folder.of_step(step)) for step in consecutive[:-1]]


def _save_intervals(config: Config) -> list[int]:
    return [config.train.save_every, config.checkpoint.keep_every]


def _too_few(
    folder: CheckpointFolder,
    count: int,
    consecutive: list[int],
    earlier: list[int],
    keep_last: int,
    is_newest: bool,
) -> str:
    option = option_name("average")
    message = (
        f"{option} is {count}, and {folder.path} has {len(consecutive)} checkpoint(s) in a row up to step "
        f"{consecutive[-1]}: {', '.join(map(str, consecutive))}."
    )
    if apart := [step for step in earlier if step < consecutive[0]]:
        shown = ", ".join(map(str, apart[-5:]))
        message += f" Earlier ones ({shown}) do not count, since the saves that followed them are gone."
    if keep_last and not is_newest:
        return f"{message} Lower {option}, or train with checkpoint.keep_last=0, which keeps every save."
    if 0 < keep_last < count:
        return f"{message} Lower {option}, or train with checkpoint.keep_last={count}."
    return f"{message} Lower {option}, or save more often by train.save_every."
