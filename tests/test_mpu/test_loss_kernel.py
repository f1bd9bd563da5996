"""The loss in half precision, and its Triton kernel: in the interpreter, compiled for each GPU, and on a real one."""

import importlib
import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mpu
from mpu import cross_entropy
from tests.ranks import on_device, on_ranks


@contextmanager
def _interpreted_kernel():
    """On ranks of the "interpreter" backend. A row takes several blocks."""
    kernels, switch = importlib.import_module("mpu.loss_kernels"), mpu.FastPath("the kernel")
    cross_entropy._fused_rows.cache_clear()
    with (
        mock.patch.object(kernels, "_WIDEST_BLOCK", 64),
        mock.patch.object(cross_entropy, "runs_triton", lambda device: True),
        mock.patch.object(cross_entropy, "FUSED_LOSS", switch),
    ):
        try:
            yield switch
        finally:
            cross_entropy._fused_rows.cache_clear()


def _relative_error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


def _compare_with_the_dense_formula(kernel, dtype, vocab_size, offset, softcap=None):
    """`offset` is added to every logit, through one feature that all rows of the head share."""
    torch.manual_seed(0)
    table = mpu.VocabParallelEmbedding(vocab_size, 16, pad_to_multiple_of=80)
    whole, hidden = torch.randn(vocab_size, 16).div(2).to(dtype), torch.randn(9, 16).to(dtype)
    whole[:, 0], hidden[:, 0] = 1, offset
    target = torch.randint(vocab_size, (9,)).index_fill(0, torch.tensor([2]), -100)
    dense = [own.double().requires_grad_() for own in (hidden, whole)]
    logits = dense[0] @ dense[1].t()
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    wanted = F.cross_entropy(logits, target, reduction="sum", label_smoothing=0.1)
    wanted.backward()

    rows = slice(table.vocab_start_index, table.vocab_end_index)
    weight = F.pad(whole[rows], (0, 0, 0, len(table.weight) - len(whole[rows]))).requires_grad_()
    with _interpreted_kernel() if kernel == "interpreted" else nullcontext(mpu.FUSED_LOSS) as switch:
        options = {"vocab_size": vocab_size, "label_smoothing": 0.1, "chunk_size": 5, "softcap": softcap}
        loss = mpu.linear_cross_entropy(hidden.requires_grad_(), weight, target, **options)
        with torch.no_grad():
            evaluated = mpu.linear_cross_entropy(hidden, weight, target, **options)
        assert bool(cross_entropy._fused_rows(hidden.device, dtype)) == (kernel != "reference"), switch.error
    loss.backward()
    # Sums are fp32, so half precision costs only the rounding of each logit and gradient.
    assert _relative_error(evaluated, wanted.detach()) < 1e-5
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[dtype]
    assert _relative_error(loss.detach(), wanted.detach()) < tolerance / 5
    assert _relative_error(hidden.grad, dense[0].grad) < tolerance
    assert not weight.grad[len(whole[rows]) :].any()
    if len(whole[rows]):
        assert _relative_error(weight.grad[: len(whole[rows])], dense[1].grad[rows]) < tolerance


# Shards have 80 rows or a multiple, so the real tokens end within the last one, at its start and before it.
CASES = [(1, 150, 0), (1, 150, -82), (2, 150, -82), (2, 80, 0), (2, 70, -82)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(("ranks", "vocab_size", "offset"), CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", ["reference", "interpreted"])
def test_the_loss_equals_the_dense_formula_even_where_the_logits_lie_near_minus_82(
    kernel, dtype, ranks, vocab_size, offset
):
    arguments, backend = (
        (kernel, dtype, vocab_size, offset),
        "gloo" if kernel == "reference" else "interpreter",
    )
    on_ranks(ranks, _compare_with_the_dense_formula, *arguments, tensor=ranks, backend=backend)


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(1, torch.float32), (2, torch.float32), (2, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("kernel", ["reference", "interpreted"])
def test_the_soft_capped_loss_equals_the_dense_formula(kernel, ranks, dtype):
    backend = "gloo" if kernel == "reference" else "interpreter"
    on_ranks(
        ranks, _compare_with_the_dense_formula, kernel, dtype, 150, 1, 3.0, tensor=ranks, backend=backend
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "vocab_size", "offset"), [*CASES, (1, 50257, -82)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernel_on_a_gpu(dtype, ranks, vocab_size, offset):
    arguments = ("compiled", dtype, vocab_size, offset)
    on_ranks(ranks, on_device, _compare_with_the_dense_formula, *arguments, tensor=ranks, backend="nccl")


def _with_a_wrong_kernel():
    torch.manual_seed(0)
    logits, target = torch.randn(4, 30), torch.arange(4)
    with _interpreted_kernel() as switch:
        kernels = sys.modules["mpu.loss_kernels"]
        right = kernels.cross_entropy_rows

        def wrong(logits, columns, *arguments, **options):
            return right(logits, columns + 1, *arguments, **options)

        with mock.patch.object(kernels, "cross_entropy_rows", wrong):
            losses = mpu.vocab_parallel_cross_entropy(logits, target)
    assert_close(losses, F.cross_entropy(logits, target, reduction="none"))
    return switch.error


def test_a_wrong_kernel_is_noticed_at_its_first_use_and_left_out():
    assert on_ranks(1, _with_a_wrong_kernel, tensor=1, backend="interpreter") == [
        "its results differ from the reference's"
    ]


def test_a_half_table_gives_fp32_logits():
    table = mpu.VocabParallelEmbedding(3, 2).bfloat16()
    table.weight.data = torch.tensor([[1, 0.125], [1, 0.25], [1, 0.0]]).bfloat16()
    assert table.logits(torch.tensor([-82, 1.0]).bfloat16()).tolist() == [-81.875, -81.75, -82]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "logits", "measure", "overwrite"),
    [
        (80, "fp16", True, True),
        (90, "bf16", True, True),
        (90, "fp32", True, False),
        (90, "bf16", False, True),
        (100, "bf16", True, True),
    ],
)
def test_the_kernel_compiles_and_spills_no_register(tmp_path, capability, logits, measure, overwrite):
    import triton
    from triton.backends.compiler import GPUTarget

    from mpu.loss_kernels import cross_entropy_kernel, launch_options

    options = launch_options(50304)
    constants = {
        "SOFTCAP": 30.0 * (capability == 100),
        "MEASURE": measure,
        "OVERWRITE": overwrite,
        "BLOCK": options.pop("BLOCK"),
    }
    types = [f"*{logits}", "*i64", "*fp32", "*fp32", "i32", "i32", "fp32", "fp32", "fp32", *["constexpr"] * 4]
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(5)}
    source = triton.compiler.ASTSource(
        cross_entropy_kernel,
        dict(zip(cross_entropy_kernel.arg_names, types, strict=True)),
        constants,
        aligned,
    )
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path)):
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    dump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([dump, "-res-usage", tmp_path / "kernel.cubin"], text=True)
    assert re.search(r"STACK:0 .*LOCAL:0", usage), usage
    assert re.search(r"ld\.global\.v[48]", compiled.asm["ptx"])  # Wide loads, without which memory is slow.
