import math

import pytest
import torch
from torch.testing import assert_close

import mpu
from tests.ranks import on_ranks


def _clip(norm_type, expected):
    replicated, shard = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    shard.model_parallel = True
    own = [4.0, 0.0][mpu.get_model_parallel_rank()]
    replicated.grad, shard.grad = torch.tensor([3.0]), torch.tensor([own])
    assert float(mpu.clip_grad_norm([replicated, shard], 10, norm_type)) == pytest.approx(expected)
    assert float(mpu.clip_grad_norm([replicated, shard], 1, norm_type)) == pytest.approx(expected)
    assert_close(torch.cat([replicated.grad, shard.grad]), torch.tensor([3, own]) / expected)


@pytest.mark.parametrize(("norm_type", "expected"), [(2, 5), (1, 7), (math.inf, 4)])
def test_the_norm_counts_a_replicated_parameter_once(on_any_ranks, norm_type, expected):
    on_any_ranks(2, _clip, norm_type, expected)


def test_the_norm_of_a_large_gradient_is_accurate():
    parameter = torch.zeros(50_000, 256, requires_grad=True)
    parameter.grad = torch.rand(parameter.shape, generator=torch.Generator().manual_seed(0))
    assert float(mpu.grad_norm(parameter)) == pytest.approx(float(parameter.grad.double().norm()), rel=1e-6)


def _clip_under_fsdp():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(mpu.ColumnParallelLinear(1, 2, bias=False), torch.nn.Linear(1, 1, bias=False))
    fully_shard(model, mesh=DeviceMesh.from_group(mpu.get_data_parallel_group(), "cpu"))
    for parameter, value in zip(
        model.parameters(), (4 * (mpu.get_model_parallel_rank() == 0), 3), strict=True
    ):
        parameter.grad = torch.full_like(parameter, value)
    norm = mpu.clip_grad_norm(model.parameters(), 1)
    return norm.item(), model[1].weight.grad.full_tensor().item()


def test_the_norm_counts_each_element_once_under_fsdp():
    assert on_ranks(4, _clip_under_fsdp, tensor=2) == [pytest.approx((5, 0.6))] * 4
