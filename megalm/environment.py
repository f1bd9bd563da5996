"""What a launcher tells a rank through its environment."""

import os
from dataclasses import dataclass

from megalm.errors import UserError

# Set by megalm's own launcher.
LAUNCHER_PID = "MEGALM_LAUNCHER_PID"
STARTED = "MEGALM_STARTED"


@dataclass(frozen=True)
class RankEnvironment:
    rank: int
    size: int
    local_rank: int


def rank_environment() -> RankEnvironment | None:
    """None in a process that no launcher started."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        place = RankEnvironment(rank, size, int(os.environ.get("LOCAL_RANK", 0)))
    except ValueError as error:
        raise UserError(f"RANK, WORLD_SIZE and LOCAL_RANK must be whole numbers: {error}.") from None
    if not 0 <= rank < size:
        raise UserError(f"RANK is {rank}, outside a WORLD_SIZE of {size}.")
    if size > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            f"WORLD_SIZE is {size}, so MASTER_ADDR and MASTER_PORT must say where rank 0 listens."
        )
    return place
