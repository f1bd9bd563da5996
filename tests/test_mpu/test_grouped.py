"""The grouped linear layer against one matmul for each group, in its reference form and through torch's kernel."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import mpu
from tests.cuda_emulation import CudaArgumentRules, grouped_kernel


def _compare(kernel, transposed, accumulates, device="cpu"):
    draw, dtype = random.Random(0), torch.bfloat16 if kernel else torch.float64
    torch.manual_seed(0)
    for _ in range(8):
        sizes = [draw.choice([0, 0, 1, 5, 8, 19]) for _ in range(draw.randint(1, 5))]
        ends = torch.tensor(sizes, device=device).cumsum(0).int()
        x, grad = (torch.randn(sum(sizes), width, device=device).to(dtype) for width in (16, 24))
        matrices = torch.randn(len(sizes), 16, 24, device=device).to(dtype)
        dense = [own.double().detach().requires_grad_() for own in (x, matrices)]
        expected = torch.cat(
            [rows @ matrix for rows, matrix in zip(dense[0].split(sizes), dense[1], strict=True)]
        )
        expected.backward(grad.double())

        def stored(matrices):
            return (matrices if transposed else matrices.mT).flatten(0, 1).clone()

        weight = stored(matrices).requires_grad_()
        if accumulates:
            weight.main_grad = torch.ones_like(weight, dtype=torch.float32 if kernel else dtype)
        y = mpu.grouped_linear(x.requires_grad_(), weight, ends, transposed=transposed)
        with mpu.defer_weight_gradients() as deferred:
            y.backward(grad)
        assert len(deferred) == accumulates == (weight.grad is None)
        for _, add in deferred:
            add()
        found = y, x.grad, weight.main_grad - 1 if accumulates else weight.grad
        tolerance = {"rtol": 0.02, "atol": 0.05} if kernel else {}
        assert_close(
            [own.double() for own in found], [expected, dense[0].grad, stored(dense[1].grad)], **tolerance
        )


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kernel", [False, True])
def test_each_group_is_multiplied_by_its_own_matrix(kernel, transposed, accumulates):
    with grouped_kernel() if kernel else nullcontext(), CudaArgumentRules() as rules:
        _compare(kernel, transposed, accumulates)
    assert bool(rules.calls) == kernel and mpu.GROUPED_MATMUL.error is None


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernel_on_a_gpu(transposed):
    _compare(True, transposed, True, "cuda")
    assert mpu.GROUPED_MATMUL.error is None
