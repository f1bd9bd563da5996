"""Which of a job's ranks see the same folder."""

from dataclasses import dataclass
from pathlib import Path

from megalm.runtime.files import replace_file
from megalm.runtime.world import World


@dataclass(frozen=True)
class Disks:
    """`leads` is true on the first rank of each disk. Rank 0's disk is the only one if it `is_shared`."""

    leads: bool
    is_shared: bool = True


def find_disks(world: World, probe: Path, sees_probe: bool) -> Disks:
    """`probe` is a folder that rank 0 has made. The ranks that do not see it make one on their own host's disk."""
    if not world.any(not sees_probe):
        return Disks(world.rank == 0)

    def sign() -> None:
        if not sees_probe:
            probe.mkdir(parents=True, exist_ok=True)
            replace_file(probe / f"rank-{world.rank}", "")

    world.each(sign)
    first = 0 if sees_probe else min(int(path.name.removeprefix("rank-")) for path in probe.glob("rank-*"))
    world.barrier()  # The probes may be removed after this.
    return Disks(first == world.rank, is_shared=False)
