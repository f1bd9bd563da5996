"""What a self-launched rank runs: the user's script, inside a job that ends as one if any rank fails."""

import os
import runpy
import sys
from collections.abc import Callable

from megalm.frontends.trainer import launching
from megalm.runtime.errors import EXIT_FINISHED
from megalm.runtime.launch import run_as_rank
from megalm.runtime.signals import handle_stop_signals, interrupt
from megalm.runtime.world import World


def _run_script(world: World, set_hang_timeout: Callable[[float], None]) -> int:
    launching.adopt_world(world)
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        if leaving.code:
            raise
    finally:
        sys.stdout.flush()
    return EXIT_FINISHED


if __name__ == "__main__":
    handle_stop_signals(interrupt)
    sys.exit(run_as_rank(_run_script))
