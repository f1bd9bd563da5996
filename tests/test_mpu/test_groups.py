import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import mpu
from tests.ranks import on_ranks


def _groups():
    return (
        dist.get_process_group_ranks(mpu.get_model_parallel_group()),
        dist.get_process_group_ranks(mpu.get_data_parallel_group()),
        (mpu.get_model_parallel_rank(), mpu.get_data_parallel_rank(), mpu.get_model_parallel_src_rank()),
    )


def test_consecutive_ranks_share_a_model():
    assert on_ranks(4, _groups, tensor=2) == [
        ([0, 1], [0, 2], (0, 0, 0)),
        ([0, 1], [1, 3], (1, 0, 0)),
        ([2, 3], [0, 2], (0, 1, 2)),
        ([2, 3], [1, 3], (1, 1, 2)),
    ]


def _misuse():
    with pytest.raises(RuntimeError, match="initialize_model_parallel"):
        mpu.ColumnParallelLinear(4, 4)
    with pytest.raises(ValueError, match="size 2 does not divide the 3"):
        mpu.initialize_model_parallel(2)
    mpu.initialize_model_parallel(3)
    with pytest.raises(RuntimeError, match="already"):
        mpu.initialize_model_parallel(1)
    dist.barrier()  # No rank may hang up on one that is still connecting.
    mpu.destroy_model_parallel()
    assert not mpu.model_parallel_is_initialized()


def test_a_layout_is_never_guessed():
    on_ranks(3, _misuse)


def _mappings():
    rank = mpu.get_model_parallel_rank()
    own = torch.tensor([1.0, 2.0]) + 10 * rank
    summed, joined = torch.tensor([12.0, 14.0]), torch.tensor([1.0, 2.0, 11.0, 12.0])
    cases = [  # (mapping, input, output, gradient of the output, gradient of the input)
        (mpu.copy_to_model_parallel_region, summed, summed, own, summed),
        (mpu.reduce_from_model_parallel_region, own, summed, summed, summed),
        (mpu.scatter_to_model_parallel_region, joined, own, own, joined),
        (mpu.gather_from_model_parallel_region, own, joined, joined, own),
    ]
    for mapping, given, output, upstream, gradient in cases:
        x, upstream_copy = given.clone().requires_grad_(), upstream.clone()
        y = mapping(x)
        y.backward(upstream_copy)
        assert_close((y, x.grad, x, upstream_copy), (output, gradient, given, upstream))


def test_the_four_mappings(on_any_ranks):
    on_any_ranks(2, _mappings)


def _broadcast():
    replica = mpu.get_data_parallel_rank()
    data = {"a": torch.arange(6).view(2, 3) + replica, "b": torch.tensor(7), "c": torch.zeros(0, 2).long()}
    own = data if mpu.get_model_parallel_rank() == 0 else None
    assert_close(mpu.broadcast_data(list(data), own, torch.int64), data)
    with pytest.raises(ValueError, match="'d' is missing"):
        mpu.broadcast_data(["a", "d"], own, torch.int64)
    with pytest.raises(ValueError, match=r"'a' is not of type torch\.float32"):
        mpu.broadcast_data(["a"], own, torch.float32)


def test_broadcast_data_stays_in_its_group_and_fails_on_every_rank(on_any_ranks):
    on_any_ranks(4, _broadcast, tensor=2)


def test_tensor_helpers():
    assert mpu.divide(6, 3) == 2
    with pytest.raises(ValueError, match="7 is not divisible by 2"):
        mpu.divide(7, 2)
    parts = mpu.split_tensor_along_last_dim(torch.arange(8).view(2, 4), 2, contiguous_split_chunks=True)
    assert [part.tolist() for part in parts] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert all(part.is_contiguous() for part in parts)
