"""The options of every command that starts ranks."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from megalm.runtime.environment import rank_environment
from megalm.runtime.errors import EXIT_FINISHED, UserError

if TYPE_CHECKING:
    from megalm.config import ParallelConfig
    from megalm.runtime.launch import Cluster, SetHangTimeout, Work
    from megalm.runtime.world import World

Nproc = Annotated[int | None, Option(min=1, help="Start this many ranks on this host.")]
Hostfile = Annotated[
    str | None, Option(metavar="FILE", help="Start ranks over ssh, by lines of `[user@]host slots=N`.")
]
MasterAddr = Annotated[
    str | None,
    Option(metavar="HOST", help="How all hosts reach the first. By default its name in the hostfile."),
]
MasterPort = Annotated[int | None, Option(min=1, max=65535, help="Where they meet. By default a free port.")]
Ssh = Annotated[str | None, Option(metavar="COMMAND", help="With its options, such as 'ssh -p 2222'.")]
Export = Annotated[
    list[str] | None, Option(metavar="NAME", help="Forward this variable too. It may be repeated.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the rank map as JSON, and start nothing.")]


@dataclass(frozen=True)
class Launch:
    nproc: int | None = None
    hostfile: str | None = None
    master_addr: str | None = None
    master_port: int | None = None
    ssh: str | None = None
    export: list[str] | None = None
    dry_run: bool = False
    max_restarts: int = 0

    @property
    def is_rank(self) -> bool:
        return rank_environment() is not None

    @property
    def starts_ranks(self) -> bool:
        return not self.is_rank and any(option != "--nproc" or self.nproc != 1 for option in self._given())

    def _given(self) -> list[str]:
        names = [
            name for name in self.__dataclass_fields__ if getattr(self, name) or getattr(self, name) == ""
        ]
        return [f"--{name.replace('_', '-')}" for name in names]

    @cached_property
    def _cluster(self) -> "Cluster | None":
        from megalm.runtime.launch import Cluster, read_hostfile

        if self.hostfile is None:
            if idle := {"--master-addr", "--master-port", "--ssh", "--export"} & set(self._given()):
                raise UserError(f"{min(idle)} means nothing without --hostfile.")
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
        return Cluster(
            hosts, self.master_addr or hosts[0].name, self.master_port or 0, ssh, self.export or ()
        )

    @property
    def ranks(self) -> int:
        return self._cluster.size if self._cluster else self.nproc or 1

    def start(
        self,
        arguments: Sequence[str],
        hang_timeout: float,
        started: float,
        parallel: "ParallelConfig | None" = None,
    ) -> int:
        """Run `megalm ARGUMENTS` as ranks, and return the job's exit status."""
        from megalm.runtime import launch

        if self.dry_run:
            print(json.dumps(self._rank_map(arguments, parallel), indent=2))
            return EXIT_FINISHED
        command = ["-m", "megalm", *arguments]
        options: dict[str, Any] = {"hang_timeout": hang_timeout, "max_restarts": self.max_restarts}
        if self._cluster is None:
            return launch.launch_local(command, self.ranks, started=started, **options)
        return launch.launch_cluster(command, self._cluster, started=started, **options)

    def _rank_map(self, arguments: Sequence[str], parallel: "ParallelConfig | None") -> dict[str, Any]:
        from megalm.config import ParallelConfig

        places = (parallel or ParallelConfig()).places
        cluster, facts = self._cluster, {}
        hosts = (
            {host.target: host.ranks for host in cluster.hosts}
            if cluster
            else {"localhost": range(self.ranks)}
        )
        if cluster is not None:
            facts = {
                "master_addr": cluster.address,
                "variables": sorted(cluster.variables()),
                "commands": [shlex.join(cluster.command(host)) for host in cluster.hosts],
            }
        ranks = [
            {"rank": rank, "host": name, "local_rank": local, **places(rank, self.ranks)}
            for name, numbers in hosts.items()
            for local, rank in enumerate(numbers)
        ]
        return {"ranks": ranks, "arguments": list(arguments), **facts}

    def join(self, work: "Work") -> int:
        """Do `work` in this process, alone or as the rank that a launcher made it."""
        from megalm.runtime.launch import run_as_rank

        def checked(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
            if self.is_rank and (given := self._given()):
                raise UserError(f"A launcher started this process already, so leave out {given[0]}.")
            return work(world, set_hang_timeout)

        return run_as_rank(checked)
