import gc
import os
from functools import partial

import pytest
import torch

from tests import ranks

pytest.register_assert_rewrite("tests.runs", "tests.jobs", "tests.trainers")

gc.set_threshold(50_000)  # As the command does, for quicker imports.

# Only ranks under the gpu marker see GPUs, so that every other test means the same on any machine.
_GPUS = torch.cuda.device_count()
_VISIBLE = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(_GPUS))))
os.environ.setdefault("MEGALM_TEST_GPUS", str(_GPUS))  # A worker of pytest-xdist inherits both.
os.environ.setdefault("MEGALM_TEST_VISIBLE_GPUS", _VISIBLE)
os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
torch.set_num_threads(1)  # Tests run side by side, and threads that wait for a busy core spin.
# gloo's threads spin when they wake while their peer holds a lock. Under this policy they do not cut in.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["MEGALM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    yield
    ranks.stop_workers()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def on_any_ranks(request):
    """`on_ranks` on gloo and again on NCCL, with the rank's device as torch's default."""

    def run(count, body, *args, tensor=None):
        body = partial(ranks.on_device, body)
        return ranks.on_ranks(count, body, *args, tensor=tensor or count, backend=request.param)

    return run
