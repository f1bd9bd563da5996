"""Flat gradient buckets: their layout, the order of their reductions, and the sharded update."""

import copy
import math
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mpu
from fp16 import BucketMember, FP16_Module, FP16_Optimizer, GradientBuckets
from fp16 import buckets as buckets_module
from fp16.bucket_layout import bucket_capacity, plan_buckets, row_length
from tests.ranks import on_ranks

SHAPES = st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=3).map(tuple), min_size=1, max_size=12)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SHAPES, st.integers(1, 9), st.integers(1, 10**5))
def test_each_row_of_each_parameter_lies_in_exactly_one_shard(shapes, shards, capacity):
    kinds = [number % 2 for number in range(len(shapes))]
    buckets = plan_buckets(shapes, kinds, [shards] * len(shapes), capacity)
    assert sorted(index for bucket in buckets for index in bucket.offsets) == list(range(len(shapes)))
    assert all(min(a.offsets) > min(b.offsets) for a, b in pairwise(buckets))
    for bucket in buckets:
        assert len({kinds[index] for index in bucket.offsets}) == 1
        spans = sorted(
            (offset, offset + math.prod(shapes[index])) for index, offset in bucket.offsets.items()
        )
        assert all(a[1] <= b[0] for a, b in pairwise([*spans, (bucket.size, 0)]))
        for index, offset in bucket.offsets.items():
            own = [bucket.rows_in_shard(index, shapes[index], shard) for shard in range(shards)]
            assert [row for rows in own for row in rows] == list(range(shapes[index][0]))
            for shard, rows in enumerate(own):
                start, stop = (offset + row * row_length(shapes[index]) for row in (rows.start, rows.stop))
                assert (
                    not rows or shard * bucket.shard_size <= start < stop <= (shard + 1) * bucket.shard_size
                )
            assert offset % 64 == 0


@pytest.mark.parametrize(
    ("hidden", "inner", "ranks"), [(4096, 14336, 1024), (4096, 11008, 512), (768, 3072, 8)]
)
def test_real_models_need_little_padding(hidden, inner, ranks):
    shapes = [(hidden,), (3 * hidden, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] * 32
    buckets = plan_buckets(shapes, [0] * 160, [ranks] * 160, bucket_capacity(ranks))
    assert sum(bucket.size for bucket in buckets) < 1.02 * sum(map(math.prod, shapes))


def _layers(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(mpu.ColumnParallelLinear(16, 16) for _ in range(count)))


def _buckets_of(model, capacity=200, **options):
    members = [
        BucketMember(name, own, mpu.get_data_parallel_group()) for name, own in model.named_parameters()
    ]
    with mock.patch.object(buckets_module, "bucket_capacity", lambda ranks: capacity):
        return GradientBuckets(members, **options)


def _train_on_shards(dtype, shard, as_on_nccl):
    """Beside the same three steps on the whole batch, with no buckets and no other ranks."""
    model, batch = _layers().to(dtype), torch.randn(6, 2, 16).to(dtype)
    plain = copy.deepcopy(model)
    masters = [own.detach().float().clone() for own in plain.parameters()]
    reference = torch.optim.SGD(masters, 0.1, momentum=0.9)
    buckets = _buckets_of(model, shard=shard)
    own_masters = [buckets.master_of(parameter)[0] for parameter in model.parameters()]
    optimizer = FP16_Optimizer(torch.optim.SGD(own_masters, 0.1, momentum=0.9), 8, masters=buckets)
    with mock.patch("mpu.collectives._travels_by_gloo", lambda *_: not as_on_nccl):
        for _ in range(3):
            optimizer.zero_grad()
            for number in range(2):
                with buckets.accumulating(last=number == 1):
                    loss = model(batch[2 * dist.get_rank() + number]).float().sin().sum()
                    optimizer.backward(loss, update_master_grads=False)
            norm = optimizer.clip_master_grads(1.0)
            optimizer.step()
            buckets.wait_for_weights()

            grads = torch.autograd.grad(plain(batch).float().sin().sum(), list(plain.parameters()))
            for master, grad in zip(masters, grads, strict=True):
                master.grad = grad.float()
            wanted = nn.utils.clip_grad_norm_(masters, 1.0)
            reference.step()
            for parameter, master in zip(plain.parameters(), masters, strict=True):
                parameter.data.copy_(master)
            assert norm == pytest.approx(float(wanted), rel=1e-5 if dtype == torch.float32 else 1e-2)
    assert_close(
        list(model.parameters()),
        list(plain.parameters()),
        atol=1e-5 if dtype == torch.float32 else 5e-3,
        rtol=0,
    )
    return sum(master.numel() for master in own_masters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shard", "as_on_nccl"), [(False, False), (True, False), (True, True)])
def test_three_ranks_train_as_one_process_and_each_master_exists_once(dtype, shard, as_on_nccl):
    held = on_ranks(3, _train_on_shards, dtype, shard, as_on_nccl, tensor=1)
    assert sum(held) == 4 * 17 * 16 * (1 if shard else 3)


def _events_of_a_backward_pass(order, deferred):
    model, events = _layers(), []
    buckets, all_reduce = _buckets_of(model), dist.all_reduce
    addresses = [bucket.grads.data_ptr() for bucket in buckets._buckets]

    def noting(flat, **options):
        events.append(f"r{3 - addresses.index(flat.data_ptr())}")
        return all_reduce(flat, **options)

    buckets.clear_gradients()
    with mock.patch.object(dist, "all_reduce", noting):
        with buckets.accumulating(last=True), mpu.defer_weight_gradients() if deferred else nullcontext():
            x = torch.ones(1, 16, requires_grad=True)
            for number in order:
                x = model[number](x)
                x.register_hook(lambda grad, number=number: events.append(f"b{number}"))
            x.sum().backward()
        events.append("end")
        buckets.take_gradients(last=True)
    return " ".join(events)


@pytest.mark.parametrize(
    ("order", "deferred", "expected"),
    [
        ("0123", False, "b3 r3 b2 r2 b1 r1 b0 r0 end"),
        ("02123", False, "b3 r3 b2 b1 b2 r2 r1 b0 r0 end"),  # A bucket waits for a weight's last use.
        ("013", False, "b3 r3 b1 b0 end r2 r1 r0"),  # An unused one holds up those behind it.
        ("0123", True, "b3 b2 b1 b0 end r3 r2 r1 r0"),
    ],
)
def test_buckets_are_reduced_during_the_backward_pass_and_in_one_order(order, deferred, expected):
    """Each layer has a bucket. In `expected`, b2 is the start of layer 2's backward pass, and r2 of its reduction."""
    assert (
        on_ranks(2, _events_of_a_backward_pass, list(map(int, order)), deferred, tensor=1) == [expected] * 2
    )


def _reentrant_twice():
    model = _layers(1)
    buckets = _buckets_of(model, direct=False)
    buckets.clear_gradients()
    with buckets.accumulating(last=True), pytest.raises(RuntimeError, match="second gradient"):
        x = checkpoint(model, torch.ones(1, 16, requires_grad=True), use_reentrant=True)
        checkpoint(model, x, use_reentrant=True).sum().backward()
    buckets.take_gradients(last=True)


def test_a_gradient_that_comes_after_its_bucket_has_left_is_not_lost_in_silence():
    on_ranks(2, _reentrant_twice, tensor=1)


def test_outside_an_accumulation_autograd_gets_ordinary_gradients():
    model = FP16_Module(_layers(1), torch.bfloat16)
    buckets = _buckets_of(model)
    buckets.clear_gradients()
    grads = torch.autograd.grad(model(torch.ones(1, 16)).sum(), list(model.parameters()))
    buckets.take_gradients(last=True)
    assert all(bool((grad == 1).all()) for grad in grads)
    assert not any(master.grad.any() for _, master in buckets.pairs)


def test_a_weight_that_is_changed_in_place_reaches_its_master():
    model = _layers(1).bfloat16()
    buckets = _buckets_of(model)
    master = buckets.master_of(model[0].bias)[0].detach().fill_(1.001)
    buckets.update_model()
    with torch.no_grad():
        model[0].bias[0] = 5
    buckets.follow_model()
    assert master[:2].tolist() == pytest.approx([5, 1.001])
