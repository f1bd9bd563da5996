import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mpu
from tests.ranks import on_ranks


def _own_columns(whole, width):
    """This rank's columns, padded with values so large that a leak would show."""
    size = mpu.get_model_parallel_world_size()
    padded = F.pad(whole.detach(), (0, width * size - whole.shape[-1]), value=50.0)
    return padded.chunk(size, -1)[mpu.get_model_parallel_rank()].clone()


def _padding(width):
    logits = _own_columns(torch.zeros(3, 5), width).requires_grad_()
    losses = mpu.vocab_parallel_cross_entropy(logits, torch.tensor([0, 2, 4]), vocab_size=5)
    losses.sum().backward()
    assert_close(losses, torch.full((3,), math.log(5)))
    assert not mpu.gather_from_model_parallel_region(logits.grad)[:, 5:].any()


@pytest.mark.parametrize("width", [3, 4])
def test_padding_is_not_in_the_softmax(on_any_ranks, width):
    on_any_ranks(2, _padding, width)


def _against_torch(vocab, scale, smoothing):
    size = mpu.get_model_parallel_world_size()
    whole = (torch.randn(2, 6, vocab) * scale).requires_grad_()
    target = torch.randint(vocab, (2, 6))
    target[0, 1] = -100
    logits = _own_columns(whole, -(-vocab // size)).requires_grad_()
    before = logits.detach().clone()
    ours = mpu.vocab_parallel_cross_entropy(logits, target, smoothing, vocab_size=vocab)
    theirs = F.cross_entropy(whole.transpose(1, 2), target, reduction="none", label_smoothing=smoothing)
    upstream = torch.rand(2, 6)
    ours.backward(upstream)
    theirs.backward(upstream)
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    assert_close(mpu.gather_from_model_parallel_region(logits.grad)[..., :vocab], whole.grad)
    assert torch.equal(logits, before)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(
    ("ranks", "vocab", "scale"), [(1, 8, 1), (2, 8, 1), (2, 8, 1000), (2, 7, 1), (4, 5, 1)]
)
def test_loss_and_gradient_equal_torchs(on_any_ranks, ranks, vocab, scale, smoothing):
    on_any_ranks(ranks, _against_torch, vocab, scale, smoothing)


def _gathered():
    x, target = torch.zeros(2, 4), torch.tensor([0, 7])
    sharded = mpu.ColumnParallelLinear(4, 8, gather_output=False)(x)
    gathered = mpu.ColumnParallelLinear(4, 8)(x)
    assert_close(mpu.vocab_parallel_cross_entropy(sharded, target), torch.full((2,), math.log(8)))
    assert_close(F.cross_entropy(gathered, target).item(), math.log(8))
    with pytest.raises(ValueError, match="gathered"):
        mpu.vocab_parallel_cross_entropy(gathered, target)
    with pytest.raises(ValueError, match="gathered"):
        mpu.vocab_parallel_cross_entropy(gathered.clone(), target, vocab_size=8)
    with pytest.raises(ValueError, match="cannot hold 9 tokens"):
        mpu.vocab_parallel_cross_entropy(sharded, target, vocab_size=9)


def test_logits_of_the_wrong_width_are_refused():
    on_ranks(2, _gathered, tensor=2)


def _bad_labels():
    width = 8 // mpu.get_model_parallel_world_size()
    for bad in (8, -1):
        message = f"Token id {bad} is outside the vocabulary of 8 tokens"
        with pytest.raises(IndexError, match=message):
            mpu.vocab_parallel_cross_entropy(torch.zeros(1, width), torch.tensor([bad]))
        with pytest.raises(IndexError, match=message):
            mpu.linear_cross_entropy(torch.zeros(1, 2), torch.zeros(width, 2), torch.tensor([bad]))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_label_gives_one_error_on_any_layout(ranks):
    on_ranks(ranks, _bad_labels, tensor=ranks)


def _fused_and_dense(vocab, rows, features, dtype=None, scale=1.0, **options):
    hidden, weight = torch.randn(rows, features, requires_grad=True), torch.randn(vocab, features) / 4
    target = torch.randint(vocab, (rows,)).masked_fill(torch.rand(rows) < 0.2, -100)
    width = -(-vocab // mpu.get_model_parallel_world_size())
    shard = _own_columns(weight.t(), width).t().contiguous().requires_grad_()
    with torch.autocast(hidden.device.type, dtype, enabled=dtype is not None):
        ours = mpu.linear_cross_entropy(hidden, shard, target, vocab_size=vocab, **options)
    for_hidden, for_shard = torch.autograd.grad(ours * scale, [hidden, shard])
    for_weight = mpu.gather_from_model_parallel_region(for_shard.t()).t()
    assert not for_weight[vocab:].any()
    smoothing = options.get("label_smoothing", 0.0)
    theirs = F.cross_entropy(
        hidden @ weight.requires_grad_().t(), target, reduction="sum", label_smoothing=smoothing
    )
    return (ours, for_hidden, for_weight[:vocab]), (
        theirs,
        *torch.autograd.grad(theirs * scale, [hidden, weight]),
    )


def _fused():
    draw = random.Random(0)
    for _ in range(30):
        options = {"chunk_size": draw.choice([None, 1, 3, 64]), "label_smoothing": draw.choice([0.0, 0.2])}
        ours, theirs = _fused_and_dense(draw.randint(2, 40), draw.randint(1, 12), 6, scale=0.3, **options)
        assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_fused_loss_equals_a_projection_and_torchs_loss(on_any_ranks, ranks):
    on_any_ranks(ranks, _fused)


def _fused_half(dtype, tolerance):
    # Most of these gradients lie below fp16's range until the loss scale has lifted them.
    ours, theirs = _fused_and_dense(20000, 8, 16, dtype, scale=1024.0)
    for mine, exact in zip(ours, theirs, strict=True):
        assert mine.dtype == torch.float32
        assert (mine - exact).norm() < tolerance * exact.norm()
    assert ((ours[2] - theirs[2]).norm(dim=1) / theirs[2].norm(dim=1)).max() < 10 * tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_the_fused_loss_keeps_small_gradients_in_half_precision(on_any_ranks, dtype, tolerance):
    on_any_ranks(1, _fused_half, dtype, tolerance)


def test_the_full_logits_never_exist():
    largest = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden = torch.empty(8192, 16, device="meta", requires_grad=True)
    weight = torch.empty(200_000, 16, device="meta", requires_grad=True)
    with Watch():
        mpu.linear_cross_entropy(
            hidden, weight, torch.empty(8192, dtype=torch.long, device="meta")
        ).backward()
    assert max(largest) <= 8192 * 200_000 / 6
