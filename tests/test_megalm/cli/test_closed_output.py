"""A closed stdout or stderr costs neither the checkpoint nor the exit status."""

import os
import signal
import subprocess
import sys

import pytest

from tests.jobs import MEGALM, write_config
from tests.runs import curve, saved_steps


@pytest.mark.slow
def test_ctrl_c_under_tee(tmp_path):
    command = [*MEGALM, "train", write_config(tmp_path, train={"steps": 10**6, "save_every": 0})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        assert any(line.startswith("step 2/") for line in job.stdout)
        job.stdout.close()  # Ctrl-C ends tee first.
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 75
    assert saved_steps(tmp_path / "run") == curve(tmp_path / "run", "step")[-1:]


_PRINTS = """
import sys, megalm.runtime.logs
megalm.runtime.logs.log_to_stderr(True)
print("a result")
print("progress", file=sys.stderr, flush=sys.stderr.isatty())
sys.exit(75)
"""


@pytest.mark.parametrize(
    ("redirection", "status"),
    [("2>&1", 75), (">&- 2>&-", 75), ("2>/dev/full", 75), (">/dev/full", 120)],
)
def test_only_results_that_do_not_fit_change_the_status(redirection, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "-", sys.executable, "-E", "-c", _PRINTS]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.DEVNULL).returncode == status
    os.close(writer)
