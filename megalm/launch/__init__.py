"""Starting ranks, joining them into a job, and ending the job when one of them fails."""

from megalm.launch._devices import hidden_gpus
from megalm.launch._hostfile import Host, read_hostfile
from megalm.launch._jobs import launch_cluster, launch_local, launch_node
from megalm.launch._rank import SetHangTimeout, Work, join_job, run_as_rank
from megalm.launch._ssh import Cluster

__all__ = [
    "Cluster",
    "Host",
    "SetHangTimeout",
    "Work",
    "hidden_gpus",
    "join_job",
    "launch_cluster",
    "launch_local",
    "launch_node",
    "read_hostfile",
    "run_as_rank",
]
