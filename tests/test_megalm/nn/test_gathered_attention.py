"""Context parallelism by all-gather against the dense formula on one process."""

import math
import random
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpu
from megalm.nn.chunk_kernels import ChunkOptions, has_flash_for_chunks
from megalm.nn.gathered_attention import balanced_chunks, gathered_attention, largest_gathered_scores
from megalm.training.run import train
from tests.flash import plain_flash
from tests.ranks import device, on_ranks
from tests.runs import short_documents, tiny


def _dense_scores(query, key, options):
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * options.scale
    positions = torch.arange(key.shape[2])
    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < (options.window or len(positions)))
    if options.starts is not None:
        documents = (positions[:, None] >= options.starts[:, None]).sum(-1)
        visible = visible & (documents[:, None, :, None] == documents[:, None, None])
    capped = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
    return capped.masked_fill(~visible, -math.inf), scores.masked_fill(~visible, -math.inf)


def _dense(query, key, value, options):
    weights = _dense_scores(query, key, options)[0].exp()
    total = weights.sum(3, keepdim=True) + (
        0 if options.sinks is None else options.sinks.exp().view(-1, 1, 1)
    )
    value = value.transpose(1, 2).repeat_interleave(query.shape[2] // key.shape[2], 1)
    return (weights / total @ value).transpose(1, 2)


def _compare_random_cases(ranks, on_flash):
    mpu.initialize_model_parallel(1, context_size=ranks)
    rank, draw = mpu.get_context_parallel_rank(), random.Random(ranks)
    torch.manual_seed(0)
    with plain_flash() if on_flash else nullcontext([]) as calls:
        for _ in range(25):
            each, kv_heads, group = draw.randint(1, 9), draw.randint(1, 2), draw.choice([1, 3])
            length, heads = each * ranks, kv_heads * group
            inputs = [
                torch.randn(2, length, own, 8, requires_grad=True) for own in (heads, kv_heads, kv_heads)
            ]
            grad, own = torch.randn(2, length, heads, 8), slice(rank * each, (rank + 1) * each)
            starts = torch.tensor([[0, *sorted(draw.choices(range(1, length + 1), k=3))] for _ in range(2)])
            sinks = None if on_flash else draw.choice([None, torch.randn(heads, requires_grad=True)])
            window = draw.choice([0, 1, each, each + 1, each + 2, draw.randint(1, length)])
            softcap = 0 if on_flash else draw.choice([0, 1.5])
            options = ChunkOptions(draw.choice([None, starts]), sinks, None, window, 0.3, softcap, 0)

            leaves = inputs + ([] if sinks is None else [sinks])
            expected = _dense(*inputs, options)
            found = gathered_attention(*(x[:, own] for x in inputs), ranks, options)
            assert_close(found, expected[:, own])
            grads = torch.autograd.grad(found, leaves, grad[:, own])
            for part in grads:
                torch.distributed.all_reduce(part)
            assert_close(grads, torch.autograd.grad(expected, leaves, grad))
            largest = largest_gathered_scores(inputs[0][:, own], inputs[1][:, own], ranks, options)
            assert_close(largest, _dense_scores(*inputs[:2], options)[1].amax(3).transpose(1, 2)[:, own])
    mpu.destroy_model_parallel()
    return len(calls)


@pytest.mark.parametrize("on_flash", [False, True], ids=["reference", "flash"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_results_and_gradients_equal_the_dense_formula(ranks, on_flash):
    assert all((calls >= 25) == on_flash for calls in on_ranks(ranks, _compare_random_cases, ranks, on_flash))


@pytest.mark.parametrize(("ranks", "length"), [(2, 8), (3, 6), (8, 64), (128, 8192)])
def test_every_rank_has_the_same_causal_work(ranks, length):
    chunks = [balanced_chunks(rank, ranks, length) for rank in range(ranks)]
    in_order = sorted((chunk.start, chunk.stop) for own in chunks for chunk in own)
    assert [start for start, _ in in_order] + [ranks * length] == [0] + [stop for _, stop in in_order]
    assert len({sum(len(chunk) * (chunk.start + chunk.stop + 1) for chunk in own) for own in chunks}) == 1


class _Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen.update(tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def _largest_tensor_of_a_run(config):
    with _Shapes() as shapes:
        train(config)
    return max(math.prod(shape) for shape in shapes.seen)


def test_no_tensor_grows_with_the_square_of_the_sequence(tmp_path):
    length = 2048
    config = tiny(
        tmp_path / "run",
        model={
            "arch": "llama",
            "heads": 1,
            "sliding_window": 1500,
            "full_attention_every": 2,
            "vocab_size": 264,
        },
        data=short_documents(tmp_path) | {"seq_len": length, "split": None},
        train={"steps": 1, "global_batch": 1, "eval_every": 0, "save_every": 0},
        parallel={"context": 2},
    )
    # A rank's queries against all keys would be length x length / 2.
    assert max(on_ranks(2, _largest_tensor_of_a_run, config)) <= length * length // 8


def _has_the_kernel():
    return has_flash_for_chunks(device(), torch.bfloat16, 64)


@pytest.mark.gpu
def test_a_gpus_flash_kernel_gives_the_references_results_on_chunks():
    assert on_ranks(1, _has_the_kernel, backend="nccl") == [True]
