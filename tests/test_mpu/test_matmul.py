"""The linear layers' matmuls: gradients added to `main_grad` now or later, and fp8."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mpu
from mpu import cpu_matmul, matmuls
from mpu import fp8 as fp8_module
from tests.cuda_emulation import CudaArgumentRules
from tests.ranks import on_ranks


class _Mlp(nn.Module):
    def __init__(self, fp8=False, sequence=False):
        super().__init__()
        torch.manual_seed(0)
        self.sequence = sequence
        self.up = mpu.ColumnParallelLinear(24, 80, gather_output=False)
        self.down = mpu.RowParallelLinear(80, 24, bias=False, input_is_parallel=True)
        self.up.fp8 = self.down.fp8 = fp8
        nn.init.constant_(self.up.bias, 0.1)

    def forward(self, x):
        inner = self.up(x * 2, sequence_parallel=self.sequence).relu()
        return self.down(inner, sequence_parallel=self.sequence)


def _inputs(dtype=torch.float32):
    return torch.randn(3, 6, 24, generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()


def _loss(model, x, sequence):
    if not sequence:
        return model(x).float().sin().sum()
    y = model(mpu.scatter_to_sequence_parallel_region(x))
    return mpu.gather_from_sequence_parallel_region(y).float().sin().sum()


def _main_grads_equal_ordinary_ones(sequence, fp8, compiler, deferred):
    torch.compiler.reset()
    model, x = _Mlp(fp8, sequence), _inputs()
    weights = [model.up.weight, model.down.weight]
    *wanted, wanted_x, wanted_bias = torch.autograd.grad(
        _loss(model, x, sequence), [*weights, x, model.up.bias]
    )
    for weight in weights:
        weight.main_grad = torch.ones_like(weight)
    run = torch.compile(model, fullgraph=True, backend=compiler) if compiler else model
    losses = [_loss(run, x, sequence) for _ in range(2)]  # Two are in flight at once, as in a pipeline.
    with mpu.defer_weight_gradients() if deferred else nullcontext([]) as pending:
        for loss in losses:
            loss.backward()
    assert len(pending) == 4 * deferred
    assert all(bool((weight.main_grad == 1).all()) == deferred for weight in weights)
    for _, add in pending:
        add()
    assert [weight.grad for weight in weights] == [None, None]
    assert_close(
        [weight.main_grad for weight in weights], [1 + 2 * grad for grad in wanted], atol=1e-4, rtol=1e-4
    )
    assert_close((x.grad, model.up.bias.grad), (2 * wanted_x, 2 * wanted_bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("ranks", "sequence"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("compiler", "deferred"), [(None, False), (None, True), ("aot_eager", True)])
def test_gradients_go_straight_into_main_grad(ranks, sequence, fp8, compiler, deferred):
    on_ranks(ranks, _main_grads_equal_ordinary_ones, sequence, fp8, compiler, deferred, tensor=ranks)


@pytest.mark.slow
def test_inductor_keeps_the_accumulation_and_lends_it_no_buffer():
    on_ranks(1, _main_grads_equal_ordinary_ones, False, True, "inductor", True, tensor=1)


def test_a_compiled_layer_whose_input_needs_no_gradient_still_gives_its_weight_one():
    weight, x = nn.Parameter(torch.ones(2, 3)), torch.ones(4, 3)
    weight.main_grad = torch.zeros(2, 3)
    torch.compile(mpu.linear, fullgraph=True, backend="aot_eager")(x, weight).sum().backward()
    assert_close(weight.grad + weight.main_grad, torch.full((2, 3), 4.0))


@pytest.mark.parametrize("native", [False, True])
def test_half_gradients_add_up_in_fp32(native):
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    weight.main_grad = torch.zeros(2, 2)
    with mock.patch.object(cpu_matmul, "NATIVE_TYPES", {torch.float32, *[torch.bfloat16] * native}):
        for _ in range(301):
            mpu.linear(torch.ones(1, 2, dtype=torch.bfloat16), weight).sum().backward()
    assert weight.main_grad.tolist() == [[301, 301], [301, 301]]  # bf16 has no such number.


@pytest.mark.parametrize("chunk_size", [4, 8], ids=["summed in forward", "logits kept"])
def test_a_tied_table_gets_both_gradients_in_its_main_grad(chunk_size):
    torch.manual_seed(0)
    table, ids = mpu.VocabParallelEmbedding(11, 8), torch.randint(11, (3, 5))
    labels = ids.roll(1).masked_fill(ids < 3, -100)
    assert mpu.loss_keeps_logits(15, 8, chunk_size, torch.float32) == (chunk_size == 8)

    def loss():
        return 0.3 * mpu.linear_cross_entropy(table(ids).tanh(), table.weight, labels, chunk_size=chunk_size)

    (wanted,) = torch.autograd.grad(loss(), table.weight)
    table.weight.main_grad = torch.zeros_like(table.weight)
    loss().backward()
    assert table.weight.grad is None
    assert_close(table.weight.main_grad, wanted)


def _rounded(x, dtype):
    """By hand: scaled by the largest power of two that keeps it in range, rounded, and scaled back."""
    scale = 1.0
    while x.abs().max() * scale * 2 <= torch.finfo(dtype).max:
        scale *= 2
    return (x.detach() * scale).to(dtype).float() / scale


@pytest.mark.parametrize("shape", [(16, 32, 48), (7, 10, 21)], ids=["aligned", "padded"])
def test_fp8_is_three_matmuls_of_rounded_operands_within_cudas_rules(shape):
    tokens, inputs, outputs = shape
    torch.manual_seed(0)
    x, weight = (
        torch.randn(tokens, inputs, requires_grad=True),
        nn.Parameter(torch.randn(outputs, inputs) / 50),
    )
    grad = torch.randn(tokens, outputs) * 1e-6
    with CudaArgumentRules() as rules:
        y = mpu.linear(x, weight, fp8=True)
        y.backward(grad)
    assert rules.calls == 3
    x8, weight8 = (_rounded(own, torch.float8_e4m3fn) for own in (x, weight))
    grad8 = _rounded(grad, torch.float8_e5m2)
    assert_close(y, F.linear(x8, weight8))
    assert_close((x.grad * 1e6, weight.grad * 1e6), (grad8 @ weight8 * 1e6, grad8.t() @ x8 * 1e6))
    assert not torch.allclose(y, F.linear(x, weight), rtol=1e-3)


def test_the_check_of_cudas_rules_refuses_what_the_cpu_accepts():
    a, one = torch.ones(16, 24).to(torch.float8_e4m3fn), torch.ones(())
    with CudaArgumentRules(), pytest.raises(RuntimeError, match="divisible by 16"):
        torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_fp8_hides_no_overflow(value):
    x = torch.ones(2, 16).index_fill(1, torch.tensor([3]), value)
    assert not mpu.linear(x, torch.ones(16, 16), fp8=True).isfinite().any()


def test_fp8_takes_a_tensor_of_zeros():
    values, scale = fp8_module.quantize(torch.zeros(4, 4, dtype=torch.bfloat16), fp8_module.GRADIENT_TYPE)
    assert (values.float() * scale).tolist() == [[0] * 4] * 4


def _fp8_results(sequence):
    model, x = _Mlp(True, sequence), _inputs()
    with CudaArgumentRules():
        loss = _loss(model, x, sequence)
        return loss.detach(), *torch.autograd.grad(loss, [x, model.up.weight])


@pytest.mark.parametrize("sequence", [False, True])
def test_power_of_two_scales_round_alike_on_any_number_of_ranks(sequence):
    loss, grad_x, grad_weight = _fp8_results(False)
    ranks = on_ranks(2, _fp8_results, sequence, tensor=2)
    assert_close(ranks[0][:2], (loss, grad_x), atol=1e-4, rtol=1e-4)
    assert_close(torch.cat([own[2] for own in ranks]), grad_weight, atol=1e-4, rtol=1e-4)


def test_layers_evaluate_without_fp8():
    x = _inputs()
    assert torch.equal(_Mlp(fp8=True).eval()(x), _Mlp().eval()(x))


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpus_branches_run_on_the_meta_device(rows, dtype):
    a, b = torch.empty(rows, 8, dtype=dtype, device="meta"), torch.empty(8, 3, dtype=dtype, device="meta")
    total = torch.empty(rows, 3, device="meta")
    assert mpu.matmul(a, b, add_to=total) is total
    assert mpu.matmul(a, b, bias=b[0]).dtype == dtype
    assert mpu.matmul(a, b, bias=b[0], out_dtype=torch.float32).dtype == torch.float32
    # torch 2.11's meta kernel mistakes `out_dtype` for `beta`. Its CUDA kernel does not.
    assert mpu.FUSED_ACCUMULATION.error is None or torch.__version__ < "2.12"


def test_a_device_without_the_fused_accumulation_takes_its_reference():
    total, a, switch = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bfloat16), mpu.FastPath("it")
    with mock.patch.object(matmuls, "FUSED_ACCUMULATION", switch):
        matmuls._gpu_accumulate(total, a, a)  # The CPU is such a device.
    assert total.tolist() == [[3, 3], [3, 3]]
    assert "addmm" in switch.error
