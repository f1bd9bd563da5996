"""The options of every command that starts ranks."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from megalm.runtime.environment import rank_environment
from megalm.runtime.errors import EXIT_FINISHED, UserError

if TYPE_CHECKING:
    from megalm.config import ParallelConfig
    from megalm.runtime.launch import Cluster, SetHangTimeout, UsableRanks, Work
    from megalm.runtime.world import World

Nproc = Annotated[int | None, Option(min=1, help="Start this many ranks on this host.")]
Hostfile = Annotated[
    str | None, Option(metavar="FILE", help="Start ranks over ssh. Each line is `[user@]host slots=N`.")
]
MasterAddr = Annotated[
    str | None, Option(metavar="HOST", help="The first host's address. By default its name in the hostfile.")
]
MasterPort = Annotated[int | None, Option(min=1, max=65535, help="Rendezvous port. By default a free one.")]
Ssh = Annotated[str | None, Option(metavar="COMMAND", help="The ssh command to use, such as 'ssh -p 2222'.")]
Export = Annotated[
    list[str] | None, Option(metavar="NAME", help="Forward this environment variable too. Repeatable.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the rank map and any phases' plan as JSON, and start nothing.")
]


@dataclass(frozen=True)
class Launch:
    """A command's launch options. They decide whether this process starts ranks or does the work itself."""

    nproc: int | None = None
    hostfile: str | None = None
    master_addr: str | None = None
    master_port: int | None = None
    ssh: str | None = None
    export: list[str] | None = None
    dry_run: bool = False
    max_restarts: int = 0
    min_ranks: int | None = None

    @property
    def is_rank(self) -> bool:
        return rank_environment() is not None

    @property
    def starts_ranks(self) -> bool:
        """Whether this process is a launcher. `--nproc 1` alone runs the work in this process instead."""
        only_one_rank = self.nproc == 1 and self._given() == ["--nproc"]
        return not self.is_rank and bool(self._given()) and not only_one_rank

    def _given(self) -> list[str]:
        """Return the flags that the user gave. An empty string counts as given."""
        return [f"--{name.replace('_', '-')}" for name, value in asdict(self).items() if value or value == ""]

    @cached_property
    def _cluster(self) -> "Cluster | None":
        from megalm.runtime.launch import Cluster, read_hostfile

        if self.hostfile is None:
            of_hostfiles = {"--master-addr", "--master-port", "--ssh", "--export", "--min-ranks"}
            if unused := of_hostfiles & set(self._given()):
                raise UserError(f"{min(unused)} means nothing without --hostfile.")
            return None
        if self.nproc:
            raise UserError("The hostfile's slots give the number of ranks, so leave out --nproc.")
        if unset := [name for name in self.export or () if name not in os.environ]:
            raise UserError(
                f"--export takes the name of a variable that is set here, and {unset[0]} is none."
            )
        try:
            ssh = shlex.split(self.ssh or "") or ["ssh"]
        except ValueError as error:
            raise UserError(f"--ssh is {self.ssh!r}, which is no command: {error}.") from None
        hosts = read_hostfile(self.hostfile)
        if (self.min_ranks or 1) > (slots := hosts[-1].ranks.stop):
            raise UserError(f"--min-ranks is {self.min_ranks}, but {self.hostfile} has only {slots} slot(s).")
        address = self.master_addr or hosts[0].name
        return Cluster(hosts, address, self.master_port or 0, ssh, self.export or ())

    @property
    def ranks(self) -> int:
        return self._cluster.size if self._cluster else self.nproc or 1

    @property
    def per_host(self) -> int:
        return max(len(host.ranks) for host in self._cluster.hosts) if self._cluster else self.ranks

    def start(
        self,
        arguments: Sequence[str],
        hang_timeout: float,
        started: float,
        parallel: "ParallelConfig | None" = None,
        plan: Mapping[str, Any] | None = None,
        usable_ranks: "UsableRanks | None" = None,
    ) -> int:
        """Run `megalm ARGUMENTS` as ranks, and return the job's exit status. A dry run also prints any `plan`.

        With `usable_ranks`, a job that loses a host goes on with the others.
        """
        from megalm.runtime import launch

        if self.dry_run:
            print(json.dumps(self._rank_map(arguments, parallel) | dict(plan or {}), indent=2))
            return EXIT_FINISHED
        command = ["-m", "megalm", *arguments]
        options: dict[str, Any] = {"hang_timeout": hang_timeout, "max_restarts": self.max_restarts}
        if self._cluster is None:
            return launch.launch_local(command, self.ranks, started=started, **options)
        elasticity = launch.Elasticity(usable_ranks, self.min_ranks or 1) if usable_ranks else None
        return launch.launch_cluster(
            command, self._cluster, started=started, elasticity=elasticity, **options
        )

    def _rank_map(self, arguments: Sequence[str], parallel: "ParallelConfig | None") -> dict[str, Any]:
        from megalm.config import ParallelConfig

        coordinates = (parallel or ParallelConfig()).places
        hosts, ssh_details = {"localhost": range(self.ranks)}, {}
        if cluster := self._cluster:
            hosts = {host.target: host.ranks for host in cluster.hosts}
            ssh_details = {
                "master_addr": cluster.address,
                "variables": sorted(cluster.variables()),
                "commands": [shlex.join(cluster.command(host)) for host in cluster.hosts],
            }
        ranks = [
            {"rank": rank, "host": host, "local_rank": local_rank, **coordinates(rank, self.ranks)}
            for host, host_ranks in hosts.items()
            for local_rank, rank in enumerate(host_ranks)
        ]
        return {"ranks": ranks, "arguments": list(arguments), **ssh_details}

    def join(self, work: "Work", usable_ranks: "UsableRanks | None" = None) -> int:
        """Run `work` in this process, either alone or as one rank of a launcher's job."""
        from megalm.runtime.launch import run_as_rank

        def checked(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
            if self.is_rank and (given := self._given()):
                raise UserError(f"A launcher started this process already, so leave out {given[0]}.")
            return work(world, set_hang_timeout)

        return run_as_rank(checked, usable_ranks)
