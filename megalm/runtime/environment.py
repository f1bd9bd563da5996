"""The environment variables that a launcher gives a rank: torchrun, deepspeed, srun, mpirun or megalm's own."""

import gc
import os
import re
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from megalm.runtime.errors import UserError

# Set by megalm's own launcher.
LAUNCHER_PID = "MEGALM_LAUNCHER_PID"
STARTED = "MEGALM_STARTED"
# How many times the ranks have restarted themselves in place. See `StartAgain`.
ROUND = "MEGALM_ROUND"
# Set for ranks that may follow an attempt which lost a host. That host's ranks may still hold the run folder.
TAKES_OVER = "MEGALM_TAKES_OVER"

LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
_HOST_TIMEOUT_SECONDS, _SHORTEST_HOST_TIMEOUT_SECONDS = 20, 4
_LOCAL_RANK_OPTION = re.compile(r"--local[_-]rank(?:=(.*))?")

# Each launcher's rank, world size and local rank. The first match wins, since torchrun or mpirun may run under srun.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}

# Prefixes of the variables that tune the network, the GPU libraries, the compilers and the thread pools.
_TUNING_PREFIXES = (
    *("NCCL_", "GLOO_", "FI_", "OFI_", "UCX_", "UCC_", "NVSHMEM_", "SHARP_", "RDMAV_", "IBV_", "MLX5_"),
    *("CUDA_", "CUBLAS_", "CUBLASLT_", "CUDNN_", "NVIDIA_TF32_", "RCCL_", "HIP_", "HSA_"),
    *("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "TRITON_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "TOKENIZERS_"),
)


@dataclass(frozen=True)
class RankEnvironment:
    """A rank's numbers within its job, and the master address and port."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = LOOPBACK
    port: int = _DEFAULT_PORT
    launcher: str | None = None


def take_local_rank(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` without the --local_rank that some launchers add, and move its value to LOCAL_RANK."""
    kept, rest = [], iter(arguments)
    for argument in rest:
        if match := _LOCAL_RANK_OPTION.fullmatch(argument):
            value = next(rest, "") if match[1] is None else match[1]
            if value != "-1":  # By convention, -1 means that there is no launcher.
                os.environ["LOCAL_RANK"] = str(_number("--local_rank", value))
        else:
            kept.append(argument)
    return kept


def rank_environment() -> RankEnvironment | None:
    """Read this rank's environment variables. Return None if no launcher started this process."""
    for launcher, names in _VARIABLES.items():
        if names[0] not in os.environ or names[1] not in os.environ:
            continue
        rank, size, local_rank = (_number(name, os.environ.get(name, "0")) for name in names)
        if rank >= size:
            raise UserError(f"{names[0]} is {rank}, outside a {names[1]} of {size}.")
        if size == 1 and launcher != "torchrun":  # Such as a shell under srun, which may start its own ranks.
            return None
        return RankEnvironment(rank, size, local_rank, _address(launcher, size), _port(), launcher)
    return None


def is_under_torchrun() -> bool:
    """Return whether torchrun itself started this process. Other launchers set some of its variables too."""
    return "TORCHELASTIC_RUN_ID" in os.environ and LAUNCHER_PID not in os.environ


def host_timeout() -> int:
    """Return for how many seconds a host may be silent before it counts as lost."""
    name = "MEGALM_HOST_TIMEOUT"
    seconds = _number(name, os.environ.get(name, str(_HOST_TIMEOUT_SECONDS)))
    if seconds < _SHORTEST_HOST_TIMEOUT_SECONDS:
        raise UserError(
            f"{name} is {seconds}, but it must be at least {_SHORTEST_HOST_TIMEOUT_SECONDS} seconds."
        )
    return seconds


def _number(name: str, value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value.strip()):
        raise UserError(f"{name} is {value!r}, but it must be a whole number.")
    return int(value)


def _address(launcher: str, size: int) -> str:
    if address := os.environ.get("MASTER_ADDR"):
        return address
    one_host = {
        "openmpi": os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size),
        "slurm": os.environ.get("SLURM_STEP_NUM_NODES") == "1",
    }
    if size == 1 or one_host.get(launcher):
        return LOOPBACK
    nodes = {"slurm": "SLURM_STEP_NODELIST", "openmpi": "SLURM_JOB_NODELIST"}.get(launcher, "")
    if os.environ.get(nodes):
        return first_host(os.environ[nodes])
    hint = ", as by mpirun -x MASTER_ADDR=HOST" if launcher == "openmpi" else ""
    raise UserError(f"This job has {size} ranks, so set MASTER_ADDR to the host of rank 0{hint}.")


def _port() -> int:
    if text := os.environ.get("MASTER_PORT"):
        if not 0 < (port := _number("MASTER_PORT", text)) < 2**16:
            raise UserError(f"MASTER_PORT is {port}, but it must lie from 1 to 65535.")
        return port
    # Jobs may share a host, so derive a port from the job's id, below Linux's range of ephemeral ports.
    job = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
    return 20000 + zlib.crc32(repr(job).encode()) % 10000 if any(job) else _DEFAULT_PORT


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list, such as rack[1-2]-gpu[07,09],login."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def tuning_variables() -> dict[str, str]:
    """Return the environment variables that all hosts of a job should share.

    A list of visible GPUs applies to one host only, so it is left out. An empty list is kept: it asks for the CPU.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_TUNING_PREFIXES) and not (name.endswith("_VISIBLE_DEVICES") and value)
    }


def skip_in_collections() -> None:
    """Exempt all existing objects from garbage collection, such as the million that importing torch creates."""
    if "triton" not in sys.modules:  # Its bindings would report their frozen objects as leaks at exit.
        gc.freeze()
