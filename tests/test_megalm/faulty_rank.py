"""A job in which one rank misbehaves after step 2: python -m THIS CONFIG FAULT RANK RANKS."""

import os
import signal
import sys
import time

from megalm.config import load_config
from megalm.runtime.environment import rank_environment
from megalm.runtime.launch import launch_local, run_as_rank
from megalm.training.run import train
from tests.runs import At


def _misbehave(loop, fault):
    if fault == "raise":
        raise ZeroDivisionError("on purpose")
    if fault == "hang":
        time.sleep(600)
    if fault == "suspend":
        os.kill(os.getpid(), signal.SIGSTOP)
    os._exit(int(fault))


def _work(world, set_hang_timeout):
    # Only from step 1 on, since starting up may take longer than a test's timeout on a busy machine.
    watch = At([1], lambda _: set_hang_timeout(config.run.hang_timeout, config.run.dir))
    train(config, world, callbacks=[watch, At([2], _misbehave, fault, rank=int(rank))])
    return 0


if __name__ == "__main__":
    path, fault, rank, ranks = sys.argv[1:]
    config = load_config(path)
    if rank_environment():
        sys.exit(run_as_rank(_work))
    arguments = ["-m", __spec__.name, *sys.argv[1:]]
    sys.exit(launch_local(arguments, int(ranks), hang_timeout=config.run.hang_timeout))
