"""Whole jobs: how they are started, steered and ended."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from megalm.runtime.launch.torchrun import is_elastic
from tests.jobs import (
    MEGALM,
    TORCHRUN,
    Job,
    assert_one_message,
    free_port,
    megalm,
    start,
    wait_until,
    write_config,
)
from tests.runs import assert_same_run, curve, run, saved_steps

pytestmark = pytest.mark.slow

ENDLESS = {"steps": 10**6, "eval_every": 0, "save_every": 0}
HANG_TIMEOUT = 3


def _endless(folder, *options, **sections):
    return Job(folder, *MEGALM, "train", write_config(folder, train=ENDLESS, **sections), *options)


def test_nproc_trains_and_the_same_command_resumes(reference, tmp_path):
    command = ("train", write_config(tmp_path), "parallel.tensor=2", "--nproc", 2)
    first, second = megalm(*command, "train.stop_at=7"), megalm(*command)
    assert (first.returncode, json.loads(first.stdout)["status"]) == (0, "stopped")
    assert (second.returncode, json.loads(second.stdout)["step"]) == (0, 20)
    assert second.stderr.count("Resuming from") == second.stderr.count("step 8/20 | loss") == 1
    assert "\x1b" not in second.stderr
    assert_same_run(tmp_path / "run", reference)


def test_ranks_of_another_launcher(reference, tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = (*MEGALM, "train", write_config(tmp_path))
    with (
        Job(tmp_path, *command, env={**shared, "RANK": "0"}) as first,
        Job(tmp_path, *command, env={**shared, "RANK": "1"}) as second,
    ):
        assert (first.wait(), second.wait(), second.log) == (0, 0, "")
    assert_same_run(tmp_path / "run", reference)


def test_under_torchrun_a_mistake_is_told_once(tmp_path):
    command = (*TORCHRUN, "--nproc-per-node", 2, "-m", "megalm", "train", write_config(tmp_path))
    with Job(tmp_path, *command, "optim.lrr=1") as job:
        assert job.wait() != 0
        assert job.log.count("Did you mean optim.lr?") == 1


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("optim.lr=1e30", "The run diverged"),
        ("run.time_limit=0.001", "It stopped because of the time limit."),
    ],
)
def test_torchrun_does_not_resume_a_job_that_has_ended_for_good(tmp_path, setting, words):
    command = (*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", f"--log-dir={tmp_path / 'logs'}")
    config = write_config(tmp_path, guard={"max_rollbacks": 0})
    with Job(tmp_path, *command, "-m", "megalm", "train", config, setting) as job:
        assert job.wait() != 0
    assert job.log.count(f"ended for good, so it ends again. {words}") == 1, job.log
    assert len((job.run_dir / "job-history.jsonl").read_text().splitlines()) == 1


def test_torchrun_resumes_a_job_that_a_signal_has_stopped(tmp_path):
    """torchrun sends one itself when a host joins."""
    command = (*TORCHRUN, "--max-restarts=1", f"--log-dir={tmp_path / 'logs'}", "-m", "megalm", "train")
    with Job(tmp_path, *command, write_config(tmp_path, train=ENDLESS)) as job:
        job.wait_for("step 3/")
        os.kill(job.ranks()[0], signal.SIGTERM)
        job.wait_for("Resuming from")


@pytest.mark.parametrize(
    ("nodes", "expected"), [("--nnodes=1:4", True), ("--nnodes 2:3", True), ("--nnodes 2", False)]
)
def test_a_rank_finds_the_elastic_mode_in_the_arguments_of_torchrun(nodes, expected):
    with subprocess.Popen(
        ["sh", "-c", "read line", "torchrun", *nodes.split()], stdin=subprocess.PIPE
    ) as torchrun:
        parent = psutil.Process(torchrun.pid)
        wait_until(lambda: "torchrun" in parent.cmdline())
        with mock.patch.object(psutil.Process, "parents", return_value=[parent]):
            assert is_elastic() == expected


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command, terminal = [*MEGALM, "train", write_config(tmp_path)], os.ttyname(theirs)
    process = start(command, terminal, terminal, tmp_path, {"TERM": "xterm"}, fork=True)
    shown = os.read(ours, 4096)  # The job has opened the terminal by now, and its exit will close it.
    os.close(theirs)
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert all(
        words in shown.decode() for words in ("20/20", "━", "loss ", "tokens/s", " left", "valid_loss")
    )
    assert "| norm" not in shown.decode()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_exits(tmp_path, number):
    with _endless(tmp_path, "--nproc", 2, "--max-restarts", 1) as job:
        job.wait_for("step 3/")
        os.kill(job.ranks()[1] if number == signal.SIGUSR1 else job.process.pid, number)
        assert job.wait() == 75
        assert f"because of {number.name}" in job.log
    assert saved_steps(job.run_dir) == curve(job.run_dir, "step")[-1:]


def test_the_time_limit_saves_and_exits(tmp_path):
    with _endless(tmp_path, run={"time_limit": "1s"}) as job:
        assert job.wait() == 75
        assert "because of the time limit" in job.log
    assert saved_steps(job.run_dir) == curve(job.run_dir, "step")[-1:]


def _listening(pids):
    links = [os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()]
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


def test_a_live_job_holds_its_folder_listens_on_loopback_and_obeys_files(tmp_path):
    with _endless(tmp_path, "--nproc", 2) as job:
        job.wait_for("step 3/")
        assert _listening([job.process.pid, *job.ranks().values()]) == {"0100007F"}
        second = megalm("train", tmp_path / "tiny.yaml", "run.lock_timeout=0.2")
        assert_one_message(second, "Another job", f"process {job.ranks()[0]} ", socket.gethostname())
        (job.run_dir / "SAVE").touch()
        wait_until(lambda: saved_steps(job.run_dir))
        assert job.process.poll() is None
        (job.run_dir / "STOP").touch()
        assert job.wait() == 75
    assert len(saved_steps(job.run_dir)) == 2
    assert not {"SAVE", "STOP"} & set(os.listdir(job.run_dir))


@pytest.mark.parametrize(
    ("fault", "ranks", "words"),
    [
        ("raise", 4, "failed.\nTraceback"),
        ("3", 3, "exited with status 3"),
        ("0", 3, "exited with status 0"),
        ("hang", 3, f"made no progress for {HANG_TIMEOUT} s"),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named(tmp_path, fault, ranks, words):
    config = write_config(
        tmp_path, train=ENDLESS, run={"hang_timeout": HANG_TIMEOUT if fault == "hang" else 600}
    )
    with Job(tmp_path, sys.executable, "-m", "tests.test_megalm.faulty_rank", config, fault, 2, ranks) as job:
        wait_until(lambda: len(job.ranks()) == ranks)
        assert job.wait() == 1
        assert job.log.count("megalm: ") == job.log.count("megalm: Rank 2 ") == 1, job.log
        assert words in job.log
        assert "Rank 2, " not in job.log
    if fault == "hang":
        (dumps,) = job.run_dir.glob("hang-*")
        assert f"{socket.gethostname()}) {words}" in job.log and job.log.count("(process ") == 1
        assert f"of 3 rank(s) are in {dumps}." in job.log
        assert "_misbehave" in (dumps / "stacks_rank_2.txt").read_text()


def test_a_suspended_rank_ends_the_job(tmp_path):
    config = write_config(tmp_path, train=ENDLESS, run={"hang_timeout": HANG_TIMEOUT})
    with Job(tmp_path, sys.executable, "-m", "tests.test_megalm.faulty_rank", config, "suspend", 0, 2) as job:
        wait_until(lambda: len(job.ranks()) == 2)
        assert job.wait(60) == 1
        assert "megalm: Rank 0 (process" in job.log


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    with _endless(tmp_path, "--nproc", 2) as job:
        job.wait_for("step 3/")
        job.process.kill()
        assert job.wait() == -signal.SIGKILL
    assert run(job.run_dir, train={"steps": 1}, run={"lock_timeout": 0.1}).status == "finished"


def test_max_restarts_goes_on_from_the_last_checkpoint(tmp_path):
    settings = {"steps": 60, "save_every": 5}
    with Job(
        tmp_path, *MEGALM, "train", write_config(tmp_path, train=settings), "--nproc=2", "--max-restarts=1"
    ) as job:
        job.wait_for("Saved ")
        time.sleep(0.03)
        os.kill(job.ranks()[1], signal.SIGKILL)
        assert job.wait() == 0
        assert all(words in job.log for words in ("Rank 1 ", "SIGKILL", "restart 1 of 1", "Resuming from"))
    run(tmp_path / "whole", 2, train=settings)
    assert_same_run(job.run_dir, tmp_path / "whole", tolerance=0)
