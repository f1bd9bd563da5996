import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megalm.cli.launch_options import Launch
from megalm.frontends import Flags, print_config
from megalm.frontends.pretrain_nmt import parse
from megalm.runtime.environment import STARTED, rank_environment
from megalm.runtime.errors import EXIT_FINISHED, UserError
from megalm.runtime.restarts import job_start_time

if TYPE_CHECKING:
    from megalm.runtime.launch import SetHangTimeout
    from megalm.runtime.world import World


def command() -> None:
    """Train mBART with the flags of YANMTT's pretrain_nmt.py."""


def main(arguments: Sequence[str]) -> int:
    started, is_rank = job_start_time(), rank_environment() is not None

    def work(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
        from megalm.frontends.pretrain_nmt import job

        flags = parse(arguments)
        with flags.own_words():
            _check_ranks(flags, world.size if is_rank and STARTED not in os.environ else None)
            if flags.print_config and world.rank != 0:
                return EXIT_FINISHED
            if flags.print_config:
                return print_config(job.translate(flags, world.size), flags)
            return job.run_job(flags, world, set_hang_timeout, started)

    if is_rank:
        return Launch().join(work)
    flags = parse(arguments)
    _check_ranks(flags)
    if (size := flags.nodes * flags.gpus) == 1 and not flags.print_config:
        return Launch().join(work)

    from megalm.frontends.pretrain_nmt import job
    from megalm.runtime.launch import launch_node
    from megalm.training.run import check_run

    with flags.own_words():
        config = job.translate(flags, size)
        if flags.print_config:
            return print_config(config, flags)
        check_run(config, size, prepare=flags.nr == 0)
    timeout = config.run.hang_timeout
    if flags.nodes == 1:
        return Launch(size).start(["pretrain-nmt", *arguments], timeout, started)
    ranks = range(flags.nr * flags.gpus, (flags.nr + 1) * flags.gpus)
    command = ["-m", "megalm", "pretrain-nmt", *arguments]
    return launch_node(command, ranks, size, flags.ipaddr, flags.port, hang_timeout=timeout, started=started)


def _check_ranks(flags: Flags, launched: int | None = None) -> None:
    """`launched` is the number of ranks that another launcher has started."""
    if min(flags.nodes, flags.gpus) < 1 or not 0 <= flags.nr < flags.nodes or not 0 < flags.port < 2**16:
        raise UserError(
            "--nodes and --gpus must be at least 1, --nr from 0 and below --nodes, and --port a port."
        )
    if launched:
        circumstance = f"under a launcher, which has started {launched} rank(s)"
        flags.unused(circumstance, "nodes", "gpus", "nr", "ipaddr", "port")
    elif flags.nodes == 1:
        flags.unused("on one host, whose ranks meet on a free loopback port", "ipaddr", "port")
