"""A script that starts its own ranks, and how each of them finds its place."""

import argparse
import logging
import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import mpu
from megalm.frontends.trainer.arguments import Arguments, is_stated, tensor_size
from megalm.runtime.environment import rank_environment, take_local_rank
from megalm.runtime.errors import UserError
from megalm.runtime.launch import Cluster, Host, join_job, launch_cluster, launch_local, read_hostfile
from megalm.runtime.world import PATIENCE, World

_log = logging.getLogger(__name__)

_WORKER_FLAG = "--not_call_launch"
_EXPECTS_THE_FLAG = re.compile(rb"not_call_launch|parse_known_args")
_HERE = ("localhost", "127.0.0.1")

_adopted: list[World] = []


def adopt_world(world: World) -> None:
    """Of a rank that has joined its job before the script began."""
    _adopted[:] = [world]


def take_place(arguments: Arguments) -> World:
    """This rank's world. A process that has to start the ranks first waits for them, and exits."""
    flags = take_local_rank(sys.argv[1:])
    place = rank_environment()
    if arguments.env_type == "pytorch":
        if (size := dist.get_world_size() if dist.is_initialized() else place.size if place else 1) > 1:
            raise UserError(
                f"env_type=pytorch is one process, and this job has {size} ranks. Use pytorchDDP."
            )
        return World(_device(arguments.pytorch_device), alone=True)
    launched = place or _WORKER_FLAG in flags or "LOCAL_RANK" in os.environ
    if not (_adopted or dist.is_initialized() or launched):
        _launch(arguments, flags)
    world = _adopted[0] if _adopted else _join()
    _check_size(arguments, world.size)
    if world.size > 1 and not mpu.model_parallel_is_initialized():
        mpu.initialize_model_parallel(tensor_size(arguments), timeout=PATIENCE)
    if (present := mpu.get_model_parallel_world_size()) != tensor_size(arguments):
        raise UserError(
            f"mpu has groups of {present} ranks already, and Trainer needs {tensor_size(arguments)}."
        )
    return world


def _join() -> World:
    if dist.is_initialized():
        return World(
            torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else "cpu"
        )
    return join_job()


def _device(name: str | torch.device) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UserError(
            f"pytorch_device is {name!r}, which cannot be used: {str(error).splitlines()[0]}"
        ) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _check_size(arguments: Arguments, ranks: int) -> None:
    if ranks % tensor_size(arguments):
        raise UserError(
            f"model_parallel_size is {tensor_size(arguments)}, which does not divide the {ranks} rank(s) of this "
            "job. Change it or num_gpus."
        )


def _launch(arguments: Arguments, flags: list[str]) -> None:
    """It returns only if this process is itself the one rank."""
    hosts, running = _hosts(arguments), getattr(sys.modules["__main__"], "__file__", None)
    ranks, script = arguments.num_nodes * arguments.num_gpus, os.fspath(arguments.training_script)
    _check_size(arguments, ranks)
    os.environ.update(NUM_NODES=str(arguments.num_nodes), GPUS_PER_NODE=str(arguments.num_gpus))
    if not is_stated(arguments, "training_script"):
        script = running or script
    local = len(hosts) == 1 and hosts[0].name in _HERE
    if local and ranks == 1 and (not running or Path(script).resolve() == Path(running).resolve()):
        return
    if not os.path.isfile(script):
        raise UserError(
            f"training_script is {script}, and there is no such file. Name the script that the ranks run."
        )
    # A rank knows itself by its environment, and most scripts would refuse a flag that is not theirs.
    marker = [_WORKER_FLAG] if _EXPECTS_THE_FLAG.search(Path(script).read_bytes()) else []
    command = ["-m", f"{__package__}.worker", script, *flags, *marker]
    _log.info("Starting %s on %d rank(s).", script, ranks)
    sys.stdout.flush()
    # A script may work for any time between its steps, so nothing counts as a hang.
    if local:
        port = arguments.master_port if is_stated(arguments, "master_port") else 0
        sys.exit(launch_local(command, ranks, hang_timeout=math.inf, port=port))
    address = arguments.master_ip if is_stated(arguments, "master_ip") else hosts[0].name
    cluster = Cluster(hosts, address, arguments.master_port, export=("NUM_NODES", "GPUS_PER_NODE"))
    sys.exit(launch_cluster(command, cluster, hang_timeout=math.inf))


def _hosts(arguments: Arguments) -> list[Host]:
    nodes, each, path = arguments.num_nodes, arguments.num_gpus, arguments.hostfile
    if path and nodes == 1 and not os.path.exists(os.path.expanduser(path)):
        _log.info("There is no hostfile %s, so the one node is this machine.", path)
        path = None
    listed = read_hostfile(path) if path else [Host("localhost", "localhost", range(each))]
    if len(listed) < nodes:
        has = f"{path} names {len(listed)} host(s)" if path else "there is no hostfile to name them"
        raise UserError(f"num_nodes is {nodes}, and {has}.")
    for host in listed[:nodes]:
        if len(host.ranks) < each:
            raise UserError(f"num_gpus is {each}, and {path} gives {host.name} {len(host.ranks)} slot(s).")
    return [replace(host, ranks=range(n * each, (n + 1) * each)) for n, host in enumerate(listed[:nodes])]


def parse_extra(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line with the script's own parser. Flags that it does not know are no error."""
    flags = [flag for flag in take_local_rank(sys.argv[1:]) if flag != _WORKER_FLAG]
    return parser.parse_known_args(flags)[0]
