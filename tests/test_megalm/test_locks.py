import errno
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from megalm.checkpoint import CheckpointFolder, Lock, _locks
from megalm.config import CheckpointConfig
from megalm.errors import RunFailed, UserError
from megalm.experiment import Callback
from tests.experiments import experiment

HOLDER = """
import sys
from pathlib import Path
from megalm.checkpoint import CheckpointFolder, Lock

folder = Path(sys.argv[1])
lock = Lock(folder / "lock", "it")
lock.acquire(1)
with CheckpointFolder(folder).reading("step_00000001"):
    print(flush=True)
    input()
"""


@contextmanager
def _no_locks():
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")),
        mock.patch.object(_locks, "_LEASE_SECONDS", 0.5),
    ):
        yield


def _pruned(folder):
    CheckpointFolder(folder).prune(CheckpointConfig(keep_last=1))
    return CheckpointFolder(folder).steps()


@pytest.fixture
def folder(tmp_path):
    for step in (1, 2):
        CheckpointFolder(tmp_path).of_step(step).mkdir()
    return tmp_path


def test_a_live_holder_is_named_and_a_killed_one_lets_go(folder):
    lock = Lock(folder / "lock", "the folder")
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(
            UserError, match=f"process {holder.pid} .* holds {folder / 'lock'}.* within 0.1 s"
        ):
            lock.acquire(0.1)
        assert _pruned(folder) == [1, 2]
        holder.kill()
    lock.acquire(0.1)
    assert _pruned(folder) == [2]


def test_without_file_locks_a_lease_holds_and_says_so(folder, caplog):
    first, second = Lock(folder / "lock", "the folder"), Lock(folder / "lock", "the folder")
    with _no_locks():
        first.acquire(0.1, announce_lease=True)
        assert "heartbeat lease" in caplog.text
        with pytest.raises(UserError, match=f"process {os.getpid()} "):
            second.acquire(1.5)  # Three leases long, so the heartbeat must have renewed it.
        first.check()
        first.release()
        second.acquire(0.1)
        second.release()
        with CheckpointFolder(folder).reading("step_00000001"):
            assert _pruned(folder) == [1, 2]
        assert _pruned(folder) == [2]


def test_the_lease_of_a_killed_holder_runs_out(folder):
    no_locks = (
        "from tests.test_megalm.test_locks import _no_locks\npatches = _no_locks()\npatches.__enter__()\n"
    )
    with subprocess.Popen([sys.executable, "-c", no_locks + HOLDER, folder], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        holder.kill()
    with _no_locks():
        lock = Lock(folder / "lock", "the folder")
        lock.acquire(5)
        assert f"process {os.getpid()} " in (folder / "lock.holder").read_text()
        lock.release()


@Callback.register("lose_lease", exist_ok=True)
class LoseLease(Callback):
    def __init__(self, folder: str):
        self.folder = Path(folder)

    def after_step(self, loop, result):
        if loop.progress.step == 3:
            for lease in self.folder.rglob(".*lock.lease"):
                lease.unlink()
            time.sleep(4 * _locks._LEASE_SECONDS)


def test_a_job_that_lost_its_lease_commits_nothing_more(tmp_path):
    callbacks = [{"type": "lose_lease", "folder": str(tmp_path)}]
    with _no_locks(), pytest.raises(RunFailed, match="lost its lease"):
        experiment(tmp_path, {"trainer": {"callbacks": callbacks}}).train()
    assert CheckpointFolder.at(tmp_path / "tiny").steps() == [2]
