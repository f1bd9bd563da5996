"""The megalm command as users start it: a process of its own, which may start ranks."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from megalm.config import dump_config
from tests.forks import Fork, can_fork
from tests.runs import tiny
from tests.shared_data import REPO

MEGALM = [sys.executable, "-m", "megalm"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def start(command, stdout, stderr, cwd, env, fork):
    """Start `command` with the changes `env` to the environment, where None unsets a variable."""
    command = list(map(str, command))
    env = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    with open(stdout, "a") as out, open(stderr, "a") as err:
        if fork and can_fork(command):
            return Fork(command, stdout=stdout, stderr=stderr, cwd=cwd, env=env)
        return subprocess.Popen(command, stdout=out, stderr=err, cwd=cwd, env=env)


def finish(*command, cwd=None, env=None, fork=True, check=False):
    """Like `subprocess.run`, with the output captured. See tests/forks.py for `fork`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = start(command, *outputs, os.path.abspath(cwd or "."), env, fork)
        try:
            status = process.wait(500)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(command, status, *(path.read_text() for path in outputs))
    assert not (check and status), done.stdout + done.stderr
    return done


def python(*arguments, **options):
    return finish(sys.executable, *arguments, **options)


def megalm(*arguments, **options):
    return finish(*MEGALM, *arguments, **options)


def write_config(folder, **sections):
    """The tiny config as a file, for a run in `folder`/run."""
    path = Path(folder) / "tiny.yaml"
    path.write_text(dump_config(tiny(Path(folder) / "run", **sections)))
    return path


def assert_one_message(done, *words, status=2):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("megalm: ")]
    assert "Traceback" not in done.stderr
    assert all(word in message for word in words), message


def free_port():
    """One that stays free until a job binds it: the kernel hands out none so low, and each worker has its own."""
    worker = int(os.getenv("PYTEST_XDIST_WORKER", "gw0")[2:])
    workers = int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1"))
    for port in random.SystemRandom().sample(range(10_000 + worker, 20_000, workers), 50):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def rank_of(pid):
    if (name := Path(f"/proc/{pid}/comm").read_text()).startswith("rank "):  # It is a fork.
        return int(name.removeprefix("rank "))
    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return next(int(v.removeprefix(b"RANK=")) for v in variables if v.startswith(b"RANK="))


class Job:
    """A command in the background. Leaving the block kills what is left of it."""

    def __init__(self, folder, *command, cwd=REPO, env=None, fork=True):
        self.run_dir, self._log = Path(folder) / "run", Path(folder) / f"job-{time.monotonic_ns()}.log"
        self.process = start(command, self._log, self._log, cwd, env, fork)
        self._seen = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        for pid in filter(is_alive, self._seen):
            os.kill(pid, signal.SIGKILL)

    @property
    def log(self):
        return self._log.read_text()

    def ranks(self):
        """The process id of each rank that runs now."""
        found = {}
        for pid in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
            with suppress(OSError, StopIteration):
                found[rank_of(pid)] = int(pid)
        self._seen.update(dict.fromkeys(found.values()))
        return found

    def wait_for(self, words, count=1):
        wait_until(lambda: self.log.count(words) >= count or self.process.poll() is not None)
        assert self.log.count(words) >= count, self.log
        self.ranks()

    def wait(self, seconds=120):
        """The exit status. No rank may outlive the job."""
        status = self.process.wait(seconds)
        wait_until(lambda: not any(map(is_alive, self._seen)), 10)
        return status
