"""How many ranks a run can go on with, after its job has lost a host."""

from megalm.config import Config
from megalm.runtime.errors import UserError
from megalm.training.run.auto_layout import Devices, choose_layouts
from megalm.training.run.course import Course


def why_not_on(config: Config, ranks: int, per_host: int | None = None) -> str | None:
    """Return why the config, or one of its phases, cannot run on this many ranks. It is None if they all can."""
    try:
        Course(config, ranks, choose_layouts(config, Devices.expected(ranks, per_host)))
    except UserError as error:
        return str(error)
    return None


def usable_ranks(config: Config, available: int, per_host: int) -> int:
    """Return the largest number of the `available` ranks that the config can run on, or 0 if there is none."""
    shards_by_host = config.fsdp.sharding.startswith("hybrid") and config.fsdp.shard_size is None
    unit = per_host if shards_by_host and available > per_host else 1  # Such shard groups are whole hosts.
    counts = range(available - available % unit, 0, -unit)
    return next((ranks for ranks in counts if why_not_on(config, ranks, per_host) is None), 0)
