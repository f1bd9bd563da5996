import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megalm.cli.launch_options import Launch
from megalm.frontends import print_config
from megalm.frontends.pretrain_gpt2 import parse
from megalm.runtime.environment import STARTED, rank_environment
from megalm.runtime.errors import EXIT_FINISHED, UserError
from megalm.runtime.restarts import job_start_time

if TYPE_CHECKING:
    from megalm.runtime.launch import SetHangTimeout
    from megalm.runtime.world import World

_DEFAULT_PORT = "6000"
_HANG_SECONDS = 600


def command() -> None:
    """Train GPT-2 or Transformer-XL with the flags of the early Megatron-LM."""


def main(arguments: Sequence[str]) -> int:
    started = job_start_time()
    if "RANK" in os.environ:
        os.environ.setdefault("MASTER_PORT", _DEFAULT_PORT)
    is_rank = rank_environment() is not None

    def work(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
        from megalm.frontends.pretrain_gpt2 import job

        flags = parse(arguments)
        with flags.own_words():
            if flags.print_config and world.rank != 0:
                return EXIT_FINISHED
            if flags.print_config:
                return print_config(job.translate(flags, world.size), flags)
            if (flags.nproc or flags.hostfile) and is_rank and STARTED not in os.environ:
                raise UserError(
                    "A launcher started this process already, so leave out --nproc and --hostfile."
                )
            return job.run_job(flags, world, set_hang_timeout, started)

    if is_rank:
        return Launch().join(work)
    flags = parse(arguments)
    if flags.max_restarts < 0 or (flags.nproc is not None and flags.nproc < 1):
        raise UserError("--nproc must be at least 1, and --max-restarts at least 0.")
    launch = Launch(flags.nproc, flags.hostfile, max_restarts=flags.max_restarts)
    if not (launch.starts_ranks or flags.print_config):
        return launch.join(work)

    from megalm.frontends.pretrain_gpt2 import job
    from megalm.training.run import check_run

    with flags.own_words():
        if flags.print_config:
            ranks = launch.ranks if launch.starts_ranks else flags.model_parallel_size
            return print_config(job.translate(flags, ranks), flags)
        if job.generates(flags):
            return launch.start(["pretrain-gpt2", *arguments], _HANG_SECONDS, started)
        config = job.prepared_config(flags, launch.ranks)
        check_run(config, launch.ranks)
    # Pass the run folder's name on, so that a restart finds the same folder.
    run_dir = ["--set", f"run.dir={json.dumps(config.run.dir, ensure_ascii=False)}"]
    return launch.start(["pretrain-gpt2", *arguments, *run_dir], config.run.hang_timeout, started)
