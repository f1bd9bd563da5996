"""The kernels that large products get on a CPU, against plain ones in fp64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import mpu
from mpu import cpu_matmul, linear
from tests.ranks import on_ranks


def _onednn(wanted=True):
    return mock.patch.object(cpu_matmul, "_onednn_beats_mkl", lambda at_logits: wanted)


def _ran_on_onednn(profiler):
    return {event.name for event in profiler.events() if "mkldnn" in event.name and "linear" in event.name}


def _with_gradients(function, *inputs):
    inputs = [own.detach().requires_grad_() for own in inputs]
    result = function(*inputs)
    return [own.double() for own in (result, *torch.autograd.grad(result.sin().sum(), inputs))]


@pytest.mark.parametrize(
    ("rows", "form", "onednn"),
    [
        (64, "plain", True),
        (64, "transposed", True),
        (64, "gaps", False),
        (65, "plain", False),
        (4, "plain", False),
    ],
)
def test_a_large_linear_equals_torchs(rows, form, onednn):
    torch.manual_seed(0)
    weights = {
        "plain": torch.randn(512, 256),
        "transposed": torch.randn(256, 512).t(),
        "gaps": torch.randn(512, 300),
    }
    inputs = torch.randn(rows, 2, 256).transpose(0, 1), (weights[form] / 16)[:, :256], torch.randn(512)
    wanted = _with_gradients(F.linear, *(own.double() for own in inputs))
    with _onednn(), profile() as profiler:
        assert_close(_with_gradients(linear, *inputs), wanted, atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            assert_close(linear(*inputs).double(), wanted[0], atol=1e-4, rtol=1e-4)
    # The weight's gradient does not read the weight, so gaps in that do not matter to it.
    assert len(_ran_on_onednn(profiler)) == 2 * onednn + (form == "gaps")


def _layers_and_loss(onednn, sequence):
    torch.manual_seed(0)
    up, down = (
        mpu.ColumnParallelLinear(256, 1024, gather_output=False),
        mpu.RowParallelLinear(1024, 256, True, True),
    )
    table, x = mpu.VocabParallelEmbedding(1201, 256), torch.randn(2, 320, 256, requires_grad=True)
    labels = torch.randint(1201, (2, 320)).masked_fill(torch.rand(2, 320) < 0.2, -100)
    with _onednn(onednn), profile() as profiler:
        own = mpu.scatter_to_sequence_parallel_region(x) if sequence else x
        y = down(up(own, sequence_parallel=sequence).relu(), sequence_parallel=sequence)
        y = mpu.gather_from_sequence_parallel_region(y) if sequence else y
        loss = mpu.linear_cross_entropy(y, table.weight, labels, vocab_size=1201)
        grads = torch.autograd.grad(loss, [x, *up.parameters(), *down.parameters(), table.weight])
    assert len(_ran_on_onednn(profiler)) == 2 * onednn
    return loss, *grads


def _compare_kernels(sequence):
    first, again, plain = (_layers_and_loss(onednn, sequence) for onednn in (True, True, False))
    assert_close(first, again, atol=0, rtol=0)
    assert_close(first, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("ranks", "sequence"), [(1, False), (2, False), (2, True)])
def test_split_layers_and_the_loss_agree_on_either_kernel_and_repeat_exactly(ranks, sequence):
    on_ranks(ranks, _compare_kernels, sequence, tensor=ranks)


def test_the_loss_chunk_follows_the_devices_memory():
    sizes = [
        mpu.loss_chunk_size(50304, 768, memory) for memory in (None, 16 * 2**30, 80 * 2**30, 141 * 2**30)
    ]
    assert sizes == [512, 2560, 10624, 10624]


@pytest.mark.parametrize(("outputs", "expected"), [(4096, {"mkldnn::_linear_pointwise"}), (2048, set())])
def test_without_avx512_onednn_makes_the_logits_and_nothing_else(monkeypatch, outputs, expected):
    monkeypatch.setattr(cpu_matmul, "_HAS_ONEDNN_ON_AMD", True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    x, weight, grad = torch.randn(128, 64), torch.randn(outputs, 64), torch.randn(128, outputs)
    with torch.profiler.profile() as forward:
        found = mpu.matmul(x, weight.t())
    with torch.profiler.profile() as backward:
        mpu.matmul(grad, weight)
        mpu.matmul(grad.t(), x, add_to=torch.zeros_like(weight))
    torch.testing.assert_close(found.double(), x.double() @ weight.double().t(), rtol=1e-4, atol=1e-4)
    assert (_ran_on_onednn(forward), _ran_on_onednn(backward)) == (expected, set())


@pytest.mark.parametrize(("fewest", "rows", "is_split"), [(1, 1, True), (4, 3, False), (4, 4, True)])
def test_a_decoding_step_is_split_between_threads_where_mkl_is_slow(monkeypatch, fewest, rows, is_split):
    monkeypatch.setattr(cpu_matmul, "_FEWEST_ROWS_TO_SPLIT", fewest)
    x, weight, bias = torch.randn(rows, 256), torch.randn(512, 256), torch.randn(512)
    with profile() as profiler:
        found = mpu.matmul(x, weight.t(), bias=bias)
    assert_close(found.double(), F.linear(x.double(), weight.double(), bias.double()), atol=1e-4, rtol=1e-4)
    assert any(event.name == "aten::bmm" for event in profiler.events()) == is_split


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_half_operands_are_summed_in_fp32_however_they_are_widened(rows, out_dtype):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in [(rows, 300), (1000, 300), (1000,)])
    found = mpu.matmul(x, weight.t(), bias=bias, out_dtype=out_dtype)
    wanted = F.linear(x.double(), weight.double(), bias.double())
    assert found.dtype == out_dtype
    assert_close(found.double(), wanted, atol=1e-4, rtol=1e-5 if out_dtype == torch.float32 else 2**-8)
