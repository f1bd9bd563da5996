import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mpu
from tests.ranks import on_ranks


def _compare(layer, dense, x):
    """`dense` holds the whole weights. Outputs and all gradients must be its own."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for _ in range(2)]
    ours, theirs = layer(inputs[0]), dense(inputs[1])
    upstream = torch.randn_like(theirs)
    ours.backward(upstream)
    theirs.backward(upstream)
    assert_close((ours, inputs[0].grad), (theirs, inputs[1].grad))
    for name, placement in mpu.shard_map(layer).items():
        for box in placement.boxes:
            assert_close(
                box.of_local(layer.get_parameter(name).grad), box.of_whole(dense.get_parameter(name).grad)
            )


def _linear(kind, stride):
    layer = kind(8, 16, stride=stride, keep_master_weight_for_test=True)
    dense = nn.Linear(8, 16)
    with torch.no_grad():
        dense.weight.copy_(layer.master_weight)
        for box in mpu.shard_map(layer)["bias"].boxes:
            box.of_local(layer.bias).copy_(box.of_whole(dense.bias))
    assert layer.weight.model_parallel
    _compare(layer, dense, torch.randn(3, 5, 8))


@pytest.mark.parametrize("kind", [mpu.ColumnParallelLinear, mpu.RowParallelLinear])
@pytest.mark.parametrize(("ranks", "stride"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_linears_equal_a_dense_one(on_any_ranks, kind, ranks, stride):
    on_any_ranks(ranks, _linear, kind, stride)


def _embedding(kind, vocab):
    dense = nn.Embedding(vocab, 8)
    layer = kind(vocab, 8, lambda whole: whole.copy_(dense.weight))
    _compare(layer, dense, torch.randint(vocab, (3, 9)))
    for bad in (vocab, -1) if dense.weight.is_cpu else ():
        with pytest.raises(IndexError, match=f"Token id {bad} is outside the vocabulary of {vocab} tokens"):
            layer(torch.tensor([0, bad]))


@pytest.mark.parametrize("kind", [mpu.VocabParallelEmbedding, mpu.ParallelEmbedding])
@pytest.mark.parametrize(("ranks", "vocab"), [(1, 8), (2, 8), (2, 7), (4, 5)])
def test_embeddings_equal_a_dense_one_and_refuse_bad_ids(on_any_ranks, kind, ranks, vocab):
    on_any_ranks(ranks, _embedding, kind, vocab)


def _overlap():
    events = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            events.append(func.__name__.split(".")[0])
            return func(*args, **kwargs or {})

    y = mpu.ColumnParallelLinear(4, 8, gather_output=False)(torch.randn(2, 4, requires_grad=True))
    with Watch():
        y.sum().backward()
    return [event for event in events if event in ("mm", "allreduce_")]


def test_the_input_gradient_is_summed_while_the_weight_gradient_is_computed():
    assert on_ranks(2, _overlap, tensor=2)[0] == ["mm", "allreduce_", "mm"]


def _autocast():
    column, row = (
        mpu.ColumnParallelLinear(8, 8, gather_output=False),
        mpu.RowParallelLinear(8, 8, input_is_parallel=True),
    )
    x = torch.randn(4, 8, requires_grad=True)
    (exact,) = torch.autograd.grad(row(column(x)).sum(), column.weight)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = row(column(x))
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, column.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close(column.weight.grad, exact, atol=0.1, rtol=0.05)


def test_linears_follow_autocast(on_any_ranks):
    on_any_ranks(2, _autocast)


def _coverage():
    size, draw = mpu.get_model_parallel_world_size(), random.Random(0)
    for _ in range(25):
        parts = {name: size * draw.randint(1, 3) for name in "qkv"}
        stride = draw.randint(1, 3)
        model = nn.ModuleDict(
            {
                "fused": mpu.ColumnParallelLinear(3, sum(parts.values()), parts=parts),
                "column": mpu.ColumnParallelLinear(3, size * stride * 2, stride=stride),
                "row": mpu.RowParallelLinear(size * stride, 5, stride=stride),
                "table": mpu.VocabParallelEmbedding(
                    draw.randint(1, 20), 3, pad_to_multiple_of=draw.randint(1, 8)
                ),
            }
        )
        for placement in mpu.shard_map(model).values():
            covered = {box.name: torch.zeros(box.shape) for box in placement.boxes}
            for box in placement.boxes:
                box.of_whole(covered[box.name]).add_(1)
            for counts in covered.values():
                dist.all_reduce(counts)
                assert (counts == (1 if placement.split else size)).all()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_ranks_boxes_cover_each_whole_tensor_once(ranks):
    on_ranks(ranks, _coverage, tensor=ranks)


def test_shards_keep_their_mark_when_torch_replaces_parameters():
    with torch.device("meta"):
        layer = mpu.ColumnParallelLinear(4, 4)
    layer.to_empty(device="cpu")
    assigned = copy.deepcopy(layer)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    assert all(each.weight.model_parallel for each in (layer, copy.deepcopy(layer), assigned))


def test_fused_parts_have_the_names_of_separate_layers():
    model = nn.ModuleDict({"qkv": mpu.ColumnParallelLinear(2, 6, parts={"query": 4, "key": 2})})
    boxes = mpu.shard_map(model)["qkv.weight"].boxes
    assert [(box.name, box.shape) for box in boxes] == [("query.weight", (4, 2)), ("key.weight", (2, 2))]
    x = torch.randn(1, 2)
    assert_close(model["qkv"](x), F.linear(x, model["qkv"].weight))
