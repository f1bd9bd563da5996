"""Running one rank: it joins the job and does its work, and any failure is reported once for all ranks."""

import ctypes
import os
import signal
import socket
import sys
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
import torch.distributed as dist

from megalm.runtime.environment import (
    LAUNCHER_PID,
    ROUND,
    RankEnvironment,
    rank_environment,
    skip_in_collections,
)
from megalm.runtime.errors import EXIT_FAILED, EXIT_FINISHED, StartAgain, exit_status
from megalm.runtime.files import raise_open_file_limit
from megalm.runtime.hardware import cpu_cores
from megalm.runtime.launch.devices import check_devices, choose_device
from megalm.runtime.launch.network import connect
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.launch.survivors import UsableRanks
from megalm.runtime.launch.torchrun import ElasticRank
from megalm.runtime.launch.watchdog import Watchdog
from megalm.runtime.logs import tolerate_closed_output
from megalm.runtime.restarts import earlier_final_exit
from megalm.runtime.signals import ignore_stop_signals, run_at_exit
from megalm.runtime.world import World, join_ranks

_PR_SET_PDEATHSIG = 1
_LEAVE_SECONDS = 30.0


class SetHangTimeout(Protocol):
    def __call__(self, seconds: float, run_dir: str | None = None) -> None:
        """End the job after `seconds` without progress. Its dumps go under `run_dir`, or the working folder."""


Work = Callable[[World, SetHangTimeout], int]


def run_as_rank(work: Work, usable_ranks: UsableRanks | None = None) -> int:
    """Run `work(world, set_hang_timeout)`, which returns an exit status, alone or under any launcher.

    An error on any rank ends all their processes, and is reported once. In torchrun's elastic mode, only the
    `usable_ranks` do the work.
    """
    skip_in_collections()
    tolerate_closed_output()
    raise_open_file_limit()  # This rank may serve the store, which holds two sockets for each rank.
    env = rank_environment() or RankEnvironment()
    launched = LAUNCHER_PID in os.environ
    if launched:
        _die_with_launcher()
    store, hosts_store = connect(env) if env.size > 1 or launched else (dist.HashStore(), False)
    status_store = StatusStore(store.clone(), _round())  # type: ignore[attr-defined]
    elastic = ElasticRank(store, status_store, usable_ranks)
    env = elastic.take_place(env)
    watchdog = Watchdog(status_store, env.rank, env.size, hosts_store)
    if final := earlier_final_exit():
        message = f"torchrun has restarted a job that had ended for good, so it ends again. {final.message}"
        watchdog.end(Failure(final.status, message))
    try:
        world = watchdog.world = _join(env, store)
        status = work(world, watchdog.set_hang_timeout)
        status_store.barrier("worked", env.size)  # No rank leaves while another could still fail.
        status_store.post_result(status)
        _keep_exit_status(env)
        elastic.leave()
        watchdog.stop()
        if dist.is_initialized():  # Keep the store alive until every rank's watchdog has stopped.
            world.barrier()
    except BaseException as error:
        if not isinstance(error, StartAgain):
            _keep_exit_status(env)
        watchdog.end(_explain(error, env, watchdog))
    world.close()  # This joins gloo's threads, which would abort if they freed a tensor as Python exits.
    if dist.is_initialized():
        dist.destroy_process_group()
    return EXIT_FINISHED if launched else status


def join_job() -> World:
    """Join the job from a user's script. The launcher that started it must end the job if a rank fails."""
    tolerate_closed_output()
    raise_open_file_limit()
    env = rank_environment() or RankEnvironment()
    world = _join(env, connect(env)[0] if env.size > 1 else dist.HashStore())
    # An exit handler cannot tell the script's end from a `sys.exit(1)` on this rank alone, so its wait is bounded.
    run_at_exit(_leave_job, timeout=_LEAVE_SECONDS)
    return world


def _leave_job() -> None:
    """Destroy the process group at exit, but not after an error: NCCL would wait for peers and hide the failure."""
    if not dist.is_initialized():
        return
    if hasattr(sys, "last_value") and dist.get_world_size() > 1:  # Python has printed an uncaught error.
        sys.stdout.flush()
        os._exit(EXIT_FAILED)
    dist.destroy_process_group()


def _keep_exit_status(env: RankEnvironment) -> None:
    """Ignore stop signals, now that this rank knows its exit status.

    When one rank exits with a status other than 0, `srun --kill-on-bad-exit` sends SIGTERM to the rest. srun
    reports the highest status, so that signal would turn 75 into 143, and 2 into 75.
    """
    if env.size > 1:
        ignore_stop_signals()


def _round() -> int:
    return int(os.environ.get(ROUND, 0))


def _die_with_launcher() -> None:
    with suppress(OSError, AttributeError):  # Outside Linux, the watchdog notices that the store is gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[LAUNCHER_PID]):
        os._exit(EXIT_FAILED)


def _join(env: RankEnvironment, store: dist.Store) -> World:
    device = choose_device(env)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if env.size > 1:
        join_ranks(device, dist.PrefixStore(f"round{_round()}", store), env.rank, env.size)
    world = World(device)
    check_devices(world)
    cores = cpu_cores()
    sharing = world.place_among([socket.gethostname(), zlib.crc32(str(cores).encode())]).size
    if sharing > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(cores) // sharing))
    return world


def _explain(error: BaseException, env: RankEnvironment, watchdog: Watchdog) -> Failure:
    if (status := exit_status(error)) is not None:
        return Failure(status, str(error))
    if isinstance(error, StartAgain):
        return Failure(EXIT_FAILED, str(error), again={**error.variables, ROUND: str(_round() + 1)})
    if isinstance(error, SystemExit):  # A user's script called sys.exit.
        if not isinstance(error.code, int):
            return Failure(EXIT_FAILED, str(error.code))
        return Failure(error.code, f"Rank {env.rank} exited with status {error.code}.")
    # A broken connection means that another rank has ended, so look for the cause there.
    if env.size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
        with suppress(dist.DistError):
            if (cause := watchdog.explain_broken_connection()) is not None:
                return cause
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(EXIT_FAILED, f"Rank {env.rank} on {socket.gethostname()} failed.\n{trace}", crashed=True)
