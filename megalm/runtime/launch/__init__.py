"""Starting ranks, joining them into a job, and ending the job when one of them fails."""

from megalm.runtime.launch.devices import hidden_gpus
from megalm.runtime.launch.hostfile import Host, read_hostfile
from megalm.runtime.launch.jobs import launch_cluster, launch_local, launch_node
from megalm.runtime.launch.rank import SetHangTimeout, Work, join_job, run_as_rank
from megalm.runtime.launch.ssh import Cluster
from megalm.runtime.launch.survivors import Elasticity, UsableRanks
