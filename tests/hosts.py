"""Hosts of the tests' own making: network namespaces with their own names, which reach only each other."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

from tests.jobs import is_alive, wait_until
from tests.shared_data import unavailable

SSH_PORT = 2222
_SBIN = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def program(name):
    return shutil.which(name, path=_SBIN) or unavailable(f"needs the program {name}")


class Hosts:
    """node0 and node1, joined by one link, each with an sshd that takes a throwaway key."""

    addresses = ("10.213.0.1", "10.213.0.2")

    def __init__(self, folder):
        self.folder = Path(folder)
        self.ssh_config = self.folder / "ssh_config"
        self._spaces = [f"megalm-{uuid.uuid4().hex[:8]}" for _ in self.addresses]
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

    def serve(self, host, *command, **options):
        self._daemons.append(subprocess.Popen([*self.on(host), *map(str, command)], **options))

    def processes(self, host, *words):
        """The ids of those on a host whose command has all `words`. The tests started them all."""
        listed = subprocess.run(
            [self._ip, "netns", "pids", self._spaces[host]], capture_output=True, text=True
        )
        found = []
        for pid in filter(is_alive, map(int, listed.stdout.split())):
            with suppress(OSError):
                if set(words) <= set(Path(f"/proc/{pid}/cmdline").read_text().split("\0")):
                    found.append(pid)
        return found

    @staticmethod
    def kill(pids):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _connect(self):
        subprocess.run([self._ip, "netns", "add", self._spaces[1]], check=True)
        self.ip(0, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", self._spaces[1])
        for host, address in enumerate(self.addresses):
            self.ip(host, "address", "add", f"{address}/30", "dev", "eth0")
            for link in ("lo", "eth0"):
                self.ip(host, "link", "set", link, "up")

    def _serve_ssh(self):
        key = self.folder / "key"
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        client = [f"IdentityFile {key}", f"Port {SSH_PORT}", "LogLevel ERROR", "StrictHostKeyChecking no"]
        self.ssh_config.write_text("\n".join([*client, "UserKnownHostsFile /dev/null"]))
        server = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PasswordAuthentication=no", "UseDNS=no"]
        os.makedirs("/run/sshd", exist_ok=True)
        for host in range(2):
            pid_file = self.folder / f"sshd{host}.pid"
            options = [f"-o{option}" for option in (*server, f"PidFile={pid_file}")]
            self.serve(host, self._sshd, "-D", "-f", os.devnull, "-h", key, "-p", SSH_PORT, *options)
            wait_until(pid_file.exists, 20)
