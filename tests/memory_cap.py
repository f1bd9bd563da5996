"""A real limit on the last rank's memory, and blocks that need 150 MiB for each row once a checkpoint exists.

Import it, or run it in the place of the megalm command.
"""

import os
import resource
from pathlib import Path

import torch

from megalm.nn import Block

ROW_BYTES = 150 * 2**20
_forward = Block.forward


def cap(spare=2**30):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(
        resource.RLIMIT_AS, (in_use + spare if spare else resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    )


def greedy_forward(self, x, *arguments):
    # Asked here, since a rank may be a fork of a launcher that has already imported this module.
    is_last_rank = int(os.getenv("RANK", 0)) == int(os.getenv("WORLD_SIZE", 1)) - 1
    if is_last_rank and any(Path(os.environ["CAP_AFTER"]).glob("*/manifest.json")):
        cap()
        try:
            torch.empty(len(x), ROW_BYTES, dtype=torch.uint8)
        finally:
            cap(0)
    return _forward(self, x, *arguments)


if "CAP_AFTER" in os.environ:
    Block.forward = greedy_forward

if __name__ == "__main__":
    from megalm.cli import main

    main()
