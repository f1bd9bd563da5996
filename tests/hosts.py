"""Hosts of the tests' own making: network namespaces with their own names, which reach only each other."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from tests import forks
from tests.jobs import Job, is_alive, rank_of, wait_until
from tests.shared_data import REPO, unavailable

SSH_PORT = 2222
_HOST_FORKS = REPO / "tests/host_forks.py"
_SBIN = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def program(name):
    return shutil.which(name, path=_SBIN) or unavailable(f"needs the program {name}")


class Hosts:
    """node0, node1 and so on, joined by a switch, each with an sshd that takes a throwaway key.

    With `fork`, a login can only start megalm's agent, which is then a fork, as its ranks are.
    """

    def __init__(self, folder, count=2, fork=False):
        self.addresses = [f"10.213.0.{number + 1}" for number in range(count)]
        self._fork = fork and forks.ENABLED
        self.folder = Path(folder)
        self.ssh_config = self.folder / "ssh_config"
        self._spaces = [f"megalm-{uuid.uuid4().hex[:8]}" for _ in range(count + 1)]  # The last is the switch.
        self._ip, self._sshd = program("ip"), program("sshd")
        self._daemons = []

    def __enter__(self):
        made = subprocess.run([self._ip, "netns", "add", self._spaces[0]], capture_output=True, text=True)
        if made.returncode:
            unavailable(f"may not make network namespaces: {made.stderr.strip()}")
        try:
            self._connect()
            self._serve_ssh()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for number, space in enumerate(self._spaces):
            self.kill(self.processes(number))
            subprocess.run([self._ip, "netns", "delete", space])
        for daemon in self._daemons:
            daemon.wait()

    def ip(self, host, *arguments):
        subprocess.run([self._ip, "-n", self._spaces[host], *arguments], check=True)

    def on(self, host):
        """The start of a command that runs on a host."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname node{host} && exec "$@"', "-"]
        return [self._ip, "netns", "exec", self._spaces[host], *named]

    def python_on(self, host):
        """Like `on`, followed by Python. A `Job` runs it as a fork."""
        return [sys.executable, _HOST_FORKS, "on", self._spaces[host], f"node{host}"]

    def cut_off(self, host):
        """Pull the host's cable at the switch. Its processes live on, and still see the disk."""
        self.ip(-1, "link", "set", f"port{host}", "down")

    def serve(self, host, *command, **options):
        self._daemons.append(subprocess.Popen([*self.on(host), *map(str, command)], **options))

    def listens(self, host, port):
        command = [self._ip, "netns", "exec", self._spaces[host], program("ss"), "-Hltn", f"sport = :{port}"]
        return bool(subprocess.run(command, capture_output=True, check=True).stdout)

    def processes(self, host):
        """The ids of those on a host. The tests started them all."""
        listed = subprocess.run(
            [self._ip, "netns", "pids", self._spaces[host]], capture_output=True, text=True
        )
        return list(filter(is_alive, map(int, listed.stdout.split())))

    def ranks(self, host):
        found = []
        for pid in self.processes(host):
            with suppress(OSError, StopIteration):
                rank_of(pid)
                found.append(pid)
        return found

    @staticmethod
    def kill(pids, number=signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _connect(self):
        for space in self._spaces[1:]:
            subprocess.run([self._ip, "netns", "add", space], check=True)
        self.ip(-1, "link", "add", "switch", "up", "type", "bridge")
        for host, address in enumerate(self.addresses):
            port = f"port{host}"
            self.ip(
                host, "link", "add", "eth0", "type", "veth", "peer", "name", port, "netns", self._spaces[-1]
            )
            self.ip(-1, "link", "set", port, "master", "switch", "up")
            self.ip(host, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                self.ip(host, "link", "set", link, "up")

    def _serve_ssh(self):
        key = self.folder / "key"
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        client = [f"IdentityFile {key}", f"Port {SSH_PORT}", "LogLevel ERROR", "StrictHostKeyChecking no"]
        self.ssh_config.write_text("\n".join([*client, "UserKnownHostsFile /dev/null"]))
        server = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PasswordAuthentication=no", "UseDNS=no"]
        os.makedirs("/run/sshd", exist_ok=True)
        for host in range(len(self.addresses)):
            pid_file = self.folder / f"sshd{host}.pid"
            options = [f"-o{option}" for option in (*server, f"PidFile={pid_file}")]
            if self._fork:
                options.append(
                    f"-oForceCommand={sys.executable} -IS {_HOST_FORKS} login {self._serve_forks(host)}"
                )
            self.serve(host, self._sshd, "-D", "-f", os.devnull, "-h", key, "-p", SSH_PORT, *options)
            wait_until(pid_file.exists, 20)

    def _serve_forks(self, host):
        path = self.folder / f"forks{host}"
        self._daemons.append(Job(self.folder, *self.python_on(host), _HOST_FORKS, "serve", path).process)
        wait_until(path.exists)
        return path
