"""Runs `python -m MODULE` or `python SCRIPT` in a fork of a process that has already imported torch and megalm.

Those imports take five seconds in each launcher and each rank, and a tiny run takes one. A fork is still a real
process, with its own signals, exit status and children. The ranks that it starts are forks too.

A fork cannot show a fault in the imports or in the interpreter's shutdown. So the tests of the shell scripts, of
each cluster launcher, of the installed package and of missing extras start new interpreters.
MEGALM_TEST_NO_FORKS=1 makes every test do that.
"""

import atexit
import contextvars
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

ENABLED = not os.getenv("MEGALM_TEST_NO_FORKS")
# What the fork server imports. It passes over a module that is not installed.
SLOW_IMPORTS = [
    "tests.ranks",
    "tests.runs",
    "megalm.cli",
    "megalm.experiment",
    "megalm.frontends.trainer",
    "megalm.runtime.launch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.utils.cpp_extension",
    "rich.progress",
    "sacrebleu",
    "tensorboardX",
    "deepspeed.runtime.engine",
    "cpuinfo",
    "transformers.models.gpt2.modeling_gpt2",
]
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(SLOW_IMPORTS)

gc.set_threshold(50_000)  # As the command does, for quicker imports.
_popen_init = subprocess.Popen.__init__


def can_fork(command):
    """Whether `command` runs a module or a script with this Python."""
    if not ENABLED or not isinstance(command, list | tuple) or command[0] != sys.executable:
        return False
    first = next(str(word) for word in command[1:] if word != "-u")
    return first == "-m" or not first.startswith("-")


class Fork:
    """Like `subprocess.Popen`, for a command that `can_fork`. It appends to the files `stdout` and `stderr`."""

    def __init__(self, command, *, stdout, stderr, cwd, env):
        self.args = command
        self._process = SERVER.Process(target=_start, args=(command, stdout, stderr, cwd, env))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _start(command, stdout, stderr, cwd, env):
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    fork_subprocesses()
    become(command, env)


def fork_subprocesses():
    """From now on, `subprocess.Popen` runs a command that `can_fork` in a fork of this process."""
    subprocess.Popen.__init__ = _popen_that_forks


def _popen_that_forks(self, args, *more, **options):
    """Popen forks as usual, and the child runs the program from `preexec_fn`, which never returns to the exec."""
    if can_fork(args):
        options["preexec_fn"] = partial(_become_child, args, dict(options.get("env") or os.environ))
    _popen_init(self, args, *more, **options)


def _become_child(command, env):
    # Let go of the parent's files and sockets. The numbers stay taken, since its objects still hold them.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.dup2(null, descriptor)
    become(command, env)


def become(command, env):
    """Do what exec and a new interpreter would: reset the process, run the program, and exit with its status."""
    status = 1
    try:
        _reset(command, env)
        status = contextvars.Context().run(_run, sys.orig_argv[1:])
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _reset(command, env):
    gc.freeze()
    gc.enable()
    atexit._clear()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = list(map(str, command))
    sys.stdout = sys.__stdout__ = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    if "RANK" in env:  # For `Job.ranks`, since /proc shows the environment that the server started with.
        Path("/proc/self/comm").write_text(f"rank {env['RANK']}")


def _run(arguments):
    if arguments[0] == "-u":
        arguments = arguments[1:]
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
        return 1
    return 0
