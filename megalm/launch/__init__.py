"""Starting ranks, joining them into a job, and ending the job when one of them fails."""

from megalm.launch._local import launch_local
from megalm.launch._rank import run_as_rank

__all__ = ["launch_local", "run_as_rank"]
