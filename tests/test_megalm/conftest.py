import logging
import signal
import subprocess
from unittest import mock

import pytest

import mpu
from megalm.cli import main
from megalm.runtime.launch.watchdog import Watchdog, report
from megalm.runtime.signals import STOP_SIGNALS, restore_handlers
from tests.runs import run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder of the tiny config's unbroken run in one process."""
    folder = tmp_path_factory.mktemp("reference")
    run(folder)
    return folder


def _end_without_exiting(watchdog, failure):
    watchdog.stop()
    report(failure)
    raise SystemExit(failure.status)


@pytest.fixture
def megalm(capsys):
    """The command, run in this process. It may start no rank."""

    def call(*arguments):
        with (
            pytest.raises(SystemExit) as ended,
            mock.patch("megalm.runtime.launch.launch_local", side_effect=AssertionError),
            mock.patch.object(Watchdog, "end", _end_without_exiting),
        ):
            main(list(map(str, arguments)))
        mpu.destroy_model_parallel()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield call
    restore_handlers(handlers)
    for logger in map(logging.getLogger, ("megalm", "data_utils", "fp16")):
        logger.handlers, logger.propagate, logger.level = [], True, logging.NOTSET
