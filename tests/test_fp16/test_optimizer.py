import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import mpu
from fp16 import FP16_Module, FP16_Optimizer
from megalm.optim import AnnealingLR
from tests.ranks import on_ranks

HALVES = [torch.float16, torch.bfloat16]


def _network():
    return nn.Sequential(
        mpu.ColumnParallelLinear(8, 16, gather_output=False),
        nn.Tanh(),
        mpu.RowParallelLinear(16, 4, input_is_parallel=True),
    )


def _step(model, optimizer, x, at_once=False):
    optimizer.zero_grad()
    optimizer.backward(model(x).square().mean(), update_master_grads=not at_once)
    if at_once:
        norm, overflow = optimizer.clip_and_step(0.1)
        optimizer.update_scale(bool(overflow))
        return float(norm)
    norm = optimizer.clip_master_grads(0.1)
    optimizer.step()
    return norm


def _tracks(dtype, at_once, fused):
    exact = _network()
    half = FP16_Module(copy.deepcopy(exact), dtype)
    plain = torch.optim.SGD(exact.parameters(), 0.5, fused=fused)
    optimizer = FP16_Optimizer(torch.optim.SGD(half.parameters(), 0.5, fused=fused), 128)
    for x in torch.randn(5, 6, 8):
        plain.zero_grad()
        exact(x).square().mean().backward()
        norm = float(mpu.clip_grad_norm(exact.parameters(), 0.1))
        plain.step()
        assert _step(half, optimizer, x, at_once) == pytest.approx(norm, rel=0.02)
    assert_close(half.state_dict(), exact.state_dict(), atol=0.01, rtol=0, check_dtype=False)
    assert (half(x).dtype, next(half.parameters()).dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("at_once", "fused"), [(False, False), (True, False), (True, True)])
def test_half_training_tracks_fp32(on_any_ranks, dtype, at_once, fused):
    on_any_ranks(2, _tracks, dtype, at_once, fused)


def test_masters_keep_updates_that_half_weights_would_lose():
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], 1e-4))
    for _ in range(100):
        optimizer.zero_grad()
        optimizer.backward(weight.sum())
        optimizer.step()
    assert weight.item() == pytest.approx(0.99, abs=5e-4)


@pytest.mark.parametrize("update_master_grads", [False, True])
def test_gradients_add_up_in_fp32(update_master_grads):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], 1), 4)
    for _ in range(512):
        optimizer.backward(weight.sum(), update_master_grads)
    assert optimizer.clip_master_grads(1000) == 512


def _accumulate_under_ddp():
    model = FP16_Module(nn.Linear(1, 1, bias=False), torch.bfloat16)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), 1))
    x = torch.full((1, 1), 1.0 + 2 * dist.get_rank())
    with ddp.no_sync():
        optimizer.backward(ddp(x).sum(), update_master_grads=False)
    optimizer.backward(ddp(10 * x).sum())
    return optimizer.clip_master_grads(1000)


def test_micro_batches_under_no_sync_reach_every_replica():
    assert on_ranks(2, _accumulate_under_ddp, tensor=1) == [22, 22]


def test_computed_positions_are_not_rounded_to_bf16():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("positions", torch.arange(300.0))
            self.linear = nn.Linear(1, 1)

        def forward(self, index):
            return self.linear(self.positions[index].sin().unsqueeze(1))

    first, second = FP16_Module(Positions(), torch.bfloat16)(torch.tensor([256, 257]))
    assert first != second


def _overflow_on_rank_3(at_once):
    model = FP16_Module(_network())
    inner = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    optimizer = FP16_Optimizer(inner, dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 16})
    x = torch.randn(6, 8)
    _step(model, optimizer, x, at_once)
    before = copy.deepcopy((model.state_dict(), inner.state_dict()["state"]))
    poison = math.inf if dist.get_rank() == 3 else 0
    with model.module[0].weight.register_hook(lambda grad: grad + poison):
        norm = _step(model, optimizer, x, at_once)
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 8)
    assert at_once or norm == -1
    assert_close((model.state_dict(), inner.state_dict()["state"]), before, rtol=0, atol=0)
    _step(model, optimizer, x, at_once)
    assert not optimizer.overflow
    assert not torch.equal(model.state_dict()["0.weight"], before[0]["0.weight"])


@pytest.mark.parametrize("at_once", [False, True])
def test_all_ranks_skip_one_ranks_overflow(on_any_ranks, at_once):
    on_any_ranks(4, _overflow_on_rank_3, at_once, tensor=2)


def _load_weights_only(dtype):
    saved = FP16_Module(_network(), dtype).state_dict()
    model = FP16_Module(_network(), dtype)
    optimizer = FP16_Optimizer(torch.optim.AdamW(model.parameters(), lr=0))
    model.load_state_dict(saved)
    _step(model, optimizer, torch.randn(6, 8))
    assert_close(model.state_dict(), saved, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_masters_follow_weights_that_were_loaded_alone(on_any_ranks, dtype):
    on_any_ranks(2, _load_weights_only, dtype)


def test_a_resumed_optimizer_and_schedule_go_on_bit_for_bit():
    def build():
        model = FP16_Module(_network())
        arguments = {"init_scale": 2**21, "scale_window": 3, "delayed_shift": 2}
        optimizer = FP16_Optimizer(torch.optim.AdamW(model.parameters()), 1, True, arguments)
        return model, optimizer, AnnealingLR(optimizer, 0.01, 2, 18, "cosine")

    def advance(parts, batches):
        model, optimizer, schedule = parts
        for x in batches:
            _step(model, optimizer, x)
            if not optimizer.overflow:
                schedule.step()
            yield optimizer.optimizer.param_groups[0]["lr"], optimizer.loss_scale

    torch.manual_seed(0)
    batches, first, second, file = torch.randn(20, 6, 8), build(), build(), io.BytesIO()
    list(advance(first, batches[:8]))
    assert 0 < first[1].loss_scaler.skipped_steps < 8
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    assert list(advance(second, batches[8:])) == list(advance(first, batches[8:]))
    assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)
