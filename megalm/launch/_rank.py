"""The life of one rank: join the job, do the work, and end with one message for all ranks."""

import ctypes
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megalm.environment import LAUNCHER_PID, RankEnvironment, rank_environment
from megalm.errors import EXIT_FAILED, EXIT_FINISHED, UserError, exit_status
from megalm.hardware import keep_freed_memory
from megalm.launch._board import Board, Failure
from megalm.launch._watchdog import Watchdog
from megalm.world import PATIENCE, World

_PR_SET_PDEATHSIG = 1
_JOIN_TIMEOUT = timedelta(minutes=30)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def run_as_rank(work: Callable[[World, Callable[[float], None]], int]) -> int:
    """Run `work(world, set_hang_timeout)`, which returns an exit status, alone or under any launcher.

    An error on any rank ends all their processes, and is reported once.
    """
    place = rank_environment() or RankEnvironment(0, 1, 0)
    launched = LAUNCHER_PID in os.environ
    if launched:
        _die_with_launcher()
    store, hosts_store = _connect(place) if place.size > 1 or launched else (dist.HashStore(), False)
    board = Board(store.clone())  # type: ignore[attr-defined]
    watchdog = Watchdog(board, place.rank, place.size, hosts_store)
    try:
        world = watchdog.world = _join(place, store)
        status = work(world, lambda seconds: setattr(watchdog, "timeout", seconds))
        world.gather(None)  # No rank leaves while another could still fail.
        board.post_result(status)
        watchdog.stop()
        world.gather(None)  # Nor does the store's host, while a watchdog still uses it.
    except BaseException as error:
        watchdog.end(_explain(error, place, watchdog))
    if dist.is_initialized():
        dist.destroy_process_group()
    return EXIT_FINISHED if launched else status


def _die_with_launcher() -> None:
    with suppress(OSError, AttributeError):  # Elsewhere than on Linux, the watchdog notices the store go.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[LAUNCHER_PID]):
        os._exit(EXIT_FAILED)


def listen_on_loopback(port: int = 0) -> dist.TCPStore:
    """A store that only this host can reach. torch's own listens on every interface."""
    listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _connect(place: RankEnvironment) -> tuple[dist.Store, bool]:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts_store = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if address in _LOOPBACK:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
    try:
        if hosts_store and address in _LOOPBACK[:2]:
            store = listen_on_loopback(port)
        else:
            store = dist.TCPStore(
                address, port, is_master=hosts_store, timeout=_JOIN_TIMEOUT, wait_for_workers=False
            )
    except (OSError, dist.DistError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Rank {place.rank} cannot use MASTER_ADDR {address}, port {port}: {cause}") from None
    # torchrun keeps its store over a restart, and the dead attempt's addresses with it.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), hosts_store


def _join(place: RankEnvironment, store: dist.Store) -> World:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        check_gpus(place.local_rank + 1)
        device = torch.device("cuda", place.local_rank)
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    if place.size > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.size, timeout=PATIENCE
        )
    return World(device)


def check_gpus(ranks_here: int) -> None:
    if torch.cuda.is_available() and ranks_here > torch.cuda.device_count():
        raise UserError(
            f"{socket.gethostname()} has {torch.cuda.device_count()} GPU(s), too few for {ranks_here} ranks. "
            'Start fewer, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def _explain(error: BaseException, place: RankEnvironment, watchdog: Watchdog) -> Failure:
    if (status := exit_status(error)) is not None:
        return Failure(status, str(error))
    # A broken connection is the effect of another rank's end. Look for the cause.
    if place.size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
        with suppress(dist.DistError):
            if (cause := watchdog.silent_ranks()) is not None:
                return cause
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(EXIT_FAILED, f"Rank {place.rank} on {socket.gethostname()} failed.\n{trace}", crashed=True)
