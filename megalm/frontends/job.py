"""The start of a job whose config is a translation of older flags."""

import logging
from collections.abc import Callable

from megalm.config import Config, config_from_dict
from megalm.frontends.flags import Flags
from megalm.runtime.launch import SetHangTimeout
from megalm.runtime.world import World
from megalm.training.run import tune_allocator

_log = logging.getLogger(__name__)


def begin_job(
    flags: Flags,
    world: World,
    translate: Callable[[Flags, int], Config],
    set_hang_timeout: SetHangTimeout,
) -> Config:
    """On every rank. Rank 0 reads the flags, so that the run is named once."""
    with world.taking_its_time():
        values = world.first(lambda: translate(flags, world.size).model_dump(mode="json", exclude_unset=True))
    for notice in flags.notices:
        _log.warning(notice)
    config = config_from_dict(values)
    set_hang_timeout(config.run.hang_timeout, config.run.dir)
    tune_allocator(config, world.device)
    return config
