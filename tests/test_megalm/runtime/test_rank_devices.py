"""Which GPU each rank takes, and which settings reach the other hosts."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megalm.runtime.environment import RankEnvironment
from megalm.runtime.errors import UserError
from megalm.runtime.launch import Cluster, Host, hidden_gpus
from megalm.runtime.launch.devices import check_devices, choose_device


def _join(visible_by_rank, launcher="slurm"):
    """The GPU that each rank of one host takes, and rank 0's message about hidden ones."""
    gathered = {}

    def act(rank, action):
        visible = visible_by_rank[rank]
        with mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: len(visible),
            get_device_properties=lambda index: SimpleNamespace(uuid=visible[index]),
        ):
            size = len(visible_by_rank)
            device = choose_device(RankEnvironment(rank, size, rank, launcher=launcher))
            world = SimpleNamespace(
                device=device,
                size=size,
                gather_on_first=lambda own: gathered.update({rank: own}) or gathered.values(),
                first=lambda action: action(),
            )
            check_devices(world)
            return action(world)

    taken = [act(rank, lambda world: world.device.index) for rank in range(len(visible_by_rank))]
    return "".join(visible[index] for visible, index in zip(visible_by_rank, taken, strict=True)), act(
        0, hidden_gpus
    )


@pytest.mark.parametrize("launcher", ["slurm", "openmpi", "torchrun"])
def test_ranks_that_see_all_gpus_take_one_each(launcher):
    assert _join(["abc"] * 3, launcher) == ("abc", None)


@pytest.mark.parametrize(("visible", "expected"), [(["a", "b", "c"], "abc"), (["ab", "cd", "ef"], "ade")])
def test_tasks_that_are_bound_to_gpus_take_their_own(visible, expected):
    taken, message = _join(visible)
    assert taken == expected
    assert "--gpu-bind=none" in message


def test_two_tasks_on_one_gpu_are_refused():
    with pytest.raises(UserError, match="Ranks 0 and 2 would share a GPU"):
        _join(["ab"] * 3)


def test_ssh_forwards_what_tunes_the_gpus_and_the_network():
    forwarded = [
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUBLAS_WORKSPACE_CONFIG",
        "FI_PROVIDER",
        "UCX_TLS",
        "HF_HOME",
    ]
    local = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "FILE", "HOME"]
    cluster = Cluster([Host("a", "a", range(1))], "a")
    with mock.patch.dict(os.environ, dict.fromkeys(forwarded + local, "1"), clear=True):
        assert sorted(cluster.variables()) == sorted(forwarded)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert cluster.variables()["CUDA_VISIBLE_DEVICES"] == ""
