import errno
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from megalm.checkpoint import CheckpointFolder, Lock
from megalm.checkpoint.manifest import Manifest, write_manifest
from megalm.config import CheckpointConfig
from megalm.experiment import Callback
from megalm.optim import build
from megalm.runtime import locks
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import train
from tests.experiments import experiment
from tests.jobs import wait_until
from tests.runs import tiny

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
        mock.patch.object(locks, "_LEASE_SECONDS", 0.5),
    ):
        yield


@contextmanager
def _host_local_locks():
    """As a second host sees Lustre's localflock: every lock is granted."""
    with (
        mock.patch("fcntl.flock"),
        mock.patch.object(locks, "_boot_id", lambda: uuid.uuid4().hex),
        mock.patch.object(locks, "_LEASE_SECONDS", 0.5),
    ):
        yield


def _pruned(folder):
    CheckpointFolder(folder).prune(CheckpointConfig(keep_last=1))
    return CheckpointFolder(folder).steps()


@pytest.fixture
def folder(tmp_path):
    for step in (1, 2):
        path = CheckpointFolder(tmp_path).of_step(step)
        path.mkdir()
        write_manifest(path, Manifest(step=step, tensors={}, files={}))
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


@pytest.mark.parametrize("file_system", [_no_locks, _host_local_locks])
def test_where_file_locks_fail_the_lease_holds(folder, file_system):
    with file_system():
        first, second = Lock(folder / "lock", "the folder"), Lock(folder / "lock", "the folder")
        first.acquire(0.1)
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
    no_locks = f"from {__name__} import _no_locks\npatches = _no_locks()\npatches.__enter__()\n"
    with subprocess.Popen([sys.executable, "-c", no_locks + HOLDER, folder], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        holder.kill()
    with _no_locks():
        lock = Lock(folder / "lock", "the folder")
        lock.acquire(5)
        assert f"process {os.getpid()} " in (folder / "lock.holder").read_text()
        lock.release()


@pytest.mark.parametrize("written", [0, 1, 20, -1], ids="{} bytes".format)
def test_a_lease_whose_holder_was_killed_while_writing_it_runs_out(folder, written):
    with _host_local_locks():
        (whole := Lock(folder / "other", "it")).acquire(0.1)
        (folder / "lock.lease").write_bytes((folder / "other.lease").read_bytes()[:written])
        whole.release()
        (lock := Lock(folder / "lock", "the folder")).acquire(5)
        lock.check()
        lock.release()


def test_a_live_holders_lease_is_respected_even_if_it_looks_empty(folder):
    """As it may on another host, before the holder's write has reached the file server."""
    with _host_local_locks():
        (live := Lock(folder / "lock", "the folder")).acquire(0.1)
        os.truncate(folder / "lock.lease", 0)
        with pytest.raises(UserError, match="Another job is using"):
            Lock(folder / "lock", "the folder").acquire(0.1)
        live.check()
        live.release()


def test_a_job_on_another_host_leaves_a_live_jobs_staging_alone(tmp_path):
    with _host_local_locks():
        live = Lock(tmp_path / ".lock", "the run")
        live.acquire(0.1)
        staging = CheckpointFolder.of_run(tmp_path).new_staging()
        with pytest.raises(UserError, match="Another job is using the run folder"):
            train(tiny(tmp_path, run={"lock_timeout": 0.1}))
        live.release()
    assert staging.is_dir()


def test_a_copy_of_a_held_folder_is_free_at_once(folder, tmp_path_factory):
    live = Lock(folder / "lock", "the folder")
    live.acquire(0.1)
    copy = Lock(shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "run") / "lock", "the copy")
    with mock.patch("time.sleep", side_effect=AssertionError("it waited")):
        copy.acquire(0.1)
    assert not (copy.is_lost() or live.is_lost())
    copy.release()
    live.release()


def test_a_folder_without_a_manifest_is_never_pruned(folder):
    (folder / "step_00000001/manifest.json").unlink()
    assert _pruned(folder) == [1, 2]


def test_the_lock_of_cpu_adams_build_times_out_and_names_its_holder(tmp_path):
    stuck = Lock(tmp_path / "lock", "the build")
    stuck.acquire(0.1)
    with (
        mock.patch.object(build, "_BUILD_SECONDS", 0.1),
        pytest.raises(UserError, match=f"process {os.getpid()}"),
    ):
        build._wait_for_turn(Lock(tmp_path / "lock", "the build"))
    stuck.release()


@Callback.register("lose_lease", exist_ok=True)
class LoseLease(Callback):
    def __init__(self, folder: str):
        self.folder = Path(folder)

    def after_step(self, loop, result):
        if loop.progress.step == 3:
            wait_until(lambda: any(self.folder.rglob("checkpoint-2")))
            for lease in self.folder.rglob(".*lock.lease"):
                lease.unlink()


def test_a_job_that_lost_its_lease_commits_nothing_more(tmp_path):
    callbacks = [{"type": "lose_lease", "folder": str(tmp_path)}]
    with _no_locks(), pytest.raises(RunFailed, match="has lost the experiment"):
        experiment(tmp_path, {"trainer": {"callbacks": callbacks}}).train()
    assert CheckpointFolder.at(tmp_path / "tiny").steps() == [2]
