"""Starting an agent on each host over ssh, and ending them all together. agent.py is the other side."""

import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megalm.runtime.environment import TAKES_OVER, host_timeout, tuning_variables
from megalm.runtime.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_MISTAKE, UserError
from megalm.runtime.files import raise_open_file_limit
from megalm.runtime.launch.hostfile import Host
from megalm.runtime.launch.network import LOOPBACK_NAMES
from megalm.runtime.launch.status_store import Failure
from megalm.runtime.launch.watchdog import report
from megalm.runtime.signals import handle_stop_signals, restore_handlers

# This prefix tells the agent's replies from the output of the ranks and the login shell.
MARK = "\x1emegalm "

_HEARTBEAT_SECONDS = 1.0
_GRACE_SECONDS = 5.0
_START_SECONDS = 300.0  # An agent imports torch before it answers, which a shared disk may make slow.
_FORWARDED_PREFIXES = ("HF_", "WANDB_", "MEGALM_")  # Beside the tuning variables.
_NEEDED_TO_START = ("PYTHONPATH", "LD_LIBRARY_PATH")

_Inbox = queue.Queue[tuple[Host, dict[str, Any]]]  # The replies of all agents.


@dataclass(frozen=True)
class Cluster:
    """The hosts of a job. `address` is the master address, and `export` names more variables to forward."""

    hosts: Sequence[Host]
    address: str
    port: int = 0
    ssh: Sequence[str] = ("ssh",)
    export: Sequence[str] = ()

    def __post_init__(self) -> None:
        remote = [host.name for host in self.hosts if host.name not in LOOPBACK_NAMES]
        if remote and self.address in LOOPBACK_NAMES:
            raise UserError(
                f"{remote[0]} cannot reach the first host as {self.address}. Give that host's name on the network, "
                "in the hostfile or as --master-addr."
            )

    @property
    def size(self) -> int:
        return self.hosts[-1].ranks.stop

    def command(self, host: Host) -> list[str]:
        variables = [f"{name}={os.environ[name]}" for name in _NEEDED_TO_START if name in os.environ]
        agent = shlex.join(["env", *variables, sys.executable, "-m", "megalm.runtime.launch.agent"])
        # The user's options come first, and ssh keeps the first value that it gets.
        timeouts = (f"ConnectTimeout={host_timeout()}", f"ServerAliveInterval={host_timeout() // 4}")
        defaults = ("BatchMode=yes", *timeouts, "ServerAliveCountMax=3")
        options = [word for option in defaults for word in ("-o", option)]
        return [*self.ssh, *options, "-T", host.target, f"cd {shlex.quote(os.getcwd())} && exec {agent}"]

    def variables(self) -> dict[str, str]:
        names = {"PATH", *self.export}
        forwarded = [name for name in os.environ if name in names or name.startswith(_FORWARDED_PREFIXES)]
        return tuning_variables() | {name: os.environ[name] for name in forwarded}


class _Connection:
    """An ssh session with one agent. Commands go to its stdin, where no shell reads them and `ps` cannot show them."""

    def __init__(self, cluster: Cluster, host: Host, inbox: _Inbox) -> None:
        pipe = subprocess.PIPE
        try:  # A new session keeps Ctrl-C from killing ssh. The launcher forwards it to the ranks instead.
            self.process = subprocess.Popen(
                cluster.command(host), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise UserError(
                f"{cluster.ssh[0]} cannot be run: {error.strerror}. Install it, or fix --ssh."
            ) from None
        self._commands: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        self.error_relay = threading.Thread(target=self._relay_errors, daemon=True)
        self.error_relay.start()
        threading.Thread(target=self._read, args=(host, inbox), daemon=True).start()

    def send(self, command: dict[str, Any] | None) -> None:
        """Queue a command. None closes the connection, which ends the agent and its ranks."""
        self._commands.put(command)

    def _write(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as commands:
            while True:
                try:
                    if (command := self._commands.get(timeout=_HEARTBEAT_SECONDS)) is None:
                        return
                except queue.Empty:
                    command = {}
                commands.write(json.dumps(command).encode() + b"\n")
                commands.flush()

    def _relay_errors(self) -> None:
        """Copy ssh's stderr to ours. If ssh inherited ours and it closed, ranks that write to it could stall."""
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                with suppress(OSError):
                    print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _read(self, host: Host, inbox: _Inbox) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                text, marked, message = line.decode(errors="replace").partition(MARK)
                with suppress(OSError):
                    print(text, end="", flush=True)
                if marked:
                    inbox.put((host, json.loads(message)))
        self.error_relay.join(_HEARTBEAT_SECONDS)  # ssh's own reason comes before the launcher's message.
        inbox.put((host, {"gone": self.process.wait()}))


class RemoteRanks:
    """One attempt at a job on several hosts. Unless it `is_restart`, a host that it cannot start on is a mistake.

    After a crash, `lost` has the hosts that no longer answer, each with the cause. The caller reports those.
    """

    def __init__(self, cluster: Cluster, hang_timeout: float, *, is_restart: bool) -> None:
        self._is_restart = is_restart
        self.lost: dict[Host, str] = {}
        self.signalled = False
        self._cluster = cluster
        self._hang_timeout = hang_timeout
        self._inbox: _Inbox = queue.Queue()
        self._connections: dict[Host, _Connection] = {}
        self._ready: set[Host] = set()
        self._unreported: Failure | None = None  # An agent's. It may be only the symptom of a lost host.

    def run(self, arguments: Sequence[str], started: float) -> int | Failure:
        raise_open_file_limit()  # Each host takes three pipes.
        handlers = handle_stop_signals(self._forward)
        try:
            for host in self._cluster.hosts:
                self._connections[host] = _Connection(self._cluster, host, self._inbox)
            outcome = self._watch({"arguments": list(arguments), "started": started})
            if isinstance(outcome, Failure) and outcome.crashed:
                self._call_roll()
            if self._unreported and not self.lost:
                report(self._unreported)
            return outcome
        finally:
            self._hang_up()
            restore_handlers(handlers)

    def _forward(self, received: signal.Signals) -> None:
        self.signalled = True
        for connection in self._connections.values():
            connection.send({"signal": received.name})

    def _watch(self, job: dict[str, Any]) -> int | Failure:
        first, *others = self._cluster.hosts
        self._send_setup(first, self._cluster.port)
        waiting = set(self._connections)
        status: int | None = None
        while True:
            if self.signalled and self._ready != set(self._connections):
                return _reported(Failure(EXIT_INTERRUPTED, "Interrupted before training began."))
            try:
                host, message = self._inbox.get(timeout=0.1)
            except queue.Empty:
                continue
            if "port" in message:
                self._ready.add(host)
                if host == first:
                    for other in others:
                        self._send_setup(other, message["port"])
                if self._ready == waiting:
                    for connection in self._connections.values():
                        connection.send(job)
            elif "failure" in message and status is None:
                failure = Failure(**message["failure"])
                self._unreported = None if message["reported"] else failure
                return failure
            elif "status" in message or status is not None:
                # A host that is lost after the job's end fails nothing.
                waiting.discard(host)
                status = message.get("status", status)
                if not waiting:
                    assert status is not None
                    return status
            else:
                return self._disconnected(host, message["gone"])

    def _call_roll(self) -> None:
        """Find the lost hosts. The ranks that fail first are often the peers of such a host, and not its own."""
        silent = set(self._connections) - set(self.lost)
        for host in silent:
            self._connections[host].send({"roll_call": True})
        began, timeout = time.monotonic(), host_timeout()
        while silent and not self.signalled:
            if time.monotonic() - began > (timeout if silent <= self._ready else _START_SECONDS):
                self.lost |= {host: "it does not answer" for host in self._connections if host in silent}
                return
            with suppress(queue.Empty):
                host, message = self._inbox.get(timeout=0.1)
                if "gone" in message:
                    self.lost[host] = f"ssh ended with status {message['gone']}"
                if "gone" in message or "alive" in message:
                    silent.discard(host)

    def _send_setup(self, host: Host, port: int) -> None:
        cluster = self._cluster
        options = {"size": cluster.size, "address": cluster.address, "port": port}
        options["hang_timeout"] = self._hang_timeout
        ranks = [host.ranks.start, host.ranks.stop]
        variables = cluster.variables() | ({TAKES_OVER: "1"} if self._is_restart else {})
        self._connections[host].send({"ranks": ranks, "options": options, "variables": variables})

    def _disconnected(self, host: Host, status: int) -> Failure:
        cause = f"ssh ended with status {status}"
        if host in self._ready or self._is_restart:
            self.lost[host] = cause
            return Failure(EXIT_FAILED, cause, crashed=True)
        needs = f"It must log in without asking, and find {os.getcwd()} and {sys.executable} there."
        return _reported(Failure(EXIT_MISTAKE, f"Could not start on {host}: {cause}. {needs}"))

    def _hang_up(self) -> None:
        for host, connection in self._connections.items():
            connection.send(None)
            if host in self.lost:
                connection.process.kill()
        deadline = time.monotonic() + _GRACE_SECONDS
        for connection in self._connections.values():
            try:
                connection.process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                connection.process.kill()
                connection.process.wait()
            connection.error_relay.join(max(0.0, deadline - time.monotonic()))


def _reported(failure: Failure) -> Failure:
    report(failure)
    return failure
