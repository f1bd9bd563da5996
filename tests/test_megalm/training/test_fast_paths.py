"""Compiled blocks and CUDA graphs, the choice of them, and the check of them before step 1.

On the CPU the graphs are those of tests/cuda_emulation.py, which replay operators and freeze Python's numbers.
"""

import logging
import math
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mpu
from megalm.checkpoint import open_checkpoint
from megalm.config import load_config
from megalm.models import outline
from megalm.nn import AttentionMask, attention_kernels
from megalm.nn.mlp import MLP
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import rated_flops
from megalm.training import Callback
from megalm.training.run import build_model, fast_path, train
from tests.cuda_emulation import cuda_graphs, grouped_kernel
from tests.models import VARIANTS
from tests.ranks import on_ranks
from tests.runs import (
    SHARDED,
    assert_same_run,
    curve,
    failure,
    merged,
    run,
    short_documents,
    tiny,
    toy_pairs,
    traced_only,
)

SHORT = {"train": {"steps": 6, "eval_every": 3}}


class _Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def _job(config, plants, breaks_on_rank=None, callbacks=()):
    """Train as on a GPU. Returns what happened on this rank, and the warnings that it gave."""
    said, when = _Said(), []

    class Count(Callback):
        def after_step(self, loop, result):
            when.append(len(graphs))

    said.setLevel(logging.WARNING)
    with ExitStack() as stack:
        logging.getLogger("megalm").addHandler(said)
        stack.callback(logging.getLogger("megalm").removeHandler, said)
        record = stack.enter_context(cuda_graphs())
        stack.enter_context(grouped_kernel())
        graphs = stack.enter_context(traced_only(breaks_on_rank))
        stack.enter_context(mock.patch.object(fast_path, "has_gpu_kernels", lambda device: True))
        for plant in plants:
            stack.enter_context(plant())
        try:
            train(config, callbacks=[Count(), *callbacks], console=False)
        finally:
            mpu.FUSED_ACCUMULATION.enabled, mpu.FUSED_ACCUMULATION.error = True, None
    warnings = [line for line in said.lines if "go on without" in line]
    return SimpleNamespace(**vars(record), compiled=when, warnings=warnings)


def job(folder, ranks=1, *layers, plants=(), breaks_on_rank=None, callbacks=()):
    return on_ranks(ranks, _job, tiny(folder, **merged(SHORT, *layers)), plants, breaks_on_rank, callbacks)


def _stored(folder):
    with open_checkpoint(folder) as checkpoint:
        return {key: checkpoint.manifest.state["fast_path"][key] for key in ("compile", "cuda_graphs")}


GRAPHS, COMPILED = {"train": {"cuda_graphs": True}}, {"train": {"compile": True}}
CAPTURED = {
    "dropout and a short micro-batch": (1, {"train": {"micro_batch": 3}}),
    "a moving loss scale": (1, {"train": {"precision": "fp16"}, "fp16": {"initial_scale": 8, "window": 2}}),
    "llama in fp8": (1, {"model": VARIANTS["llama"], "train": {"precision": "fp8"}}),
    "experts and options": (
        1,
        {
            "model": {
                "experts": 3,
                "balance_bias": True,
                "lora_rank": 2,
                "head_gates": True,
                "layer_drop": 0.2,
            },
            "train": {"precision": "bf16"},
        },
    ),
    "a sharded optimizer": (2, {"train": {"precision": "bf16", "micro_batch": 2}}),
    "packed documents": (1, None),
}


def _train_eagerly(config):
    with grouped_kernel():
        train(config, console=False)


@pytest.mark.parametrize(("ranks", "sections"), CAPTURED.values(), ids=CAPTURED)
def test_replayed_micro_batches_give_the_same_run_bit_for_bit(tmp_path, ranks, sections):
    sections = sections or {"data": short_documents(tmp_path)}
    on_ranks(ranks, _train_eagerly, tiny(tmp_path / "eager", **merged(SHORT, sections)))
    for seen in job(tmp_path / "graphs", ranks, sections, GRAPHS):
        assert (seen.warnings, seen.collectives) == ([], 0)
        assert seen.captures <= 3 and seen.replays >= 6 + 3
    assert_same_run(tmp_path / "graphs", tmp_path / "eager", tolerance=0)


def test_a_graph_may_be_asked_to_hold_the_tensor_ranks_collectives(tmp_path):
    sections = {"parallel": {"tensor": 2}}
    run(tmp_path / "eager", **SHORT)
    for seen in job(tmp_path / "graphs", 2, sections, GRAPHS):
        assert (seen.warnings, seen.captures) == ([], 1) and seen.collectives
    assert_same_run(tmp_path / "graphs", tmp_path / "eager")


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"train": {"recompute": True}}, "train.recompute"),
        (SHARDED["fsdp"], "parallel.backend=fsdp"),
        ({"data": {"samples": "document"}}, "shape varies"),
        ({"model": {"experts": 4}}, "experts in fp32"),
    ],
)
def test_what_cannot_be_captured_is_refused(tmp_path, sections, cause):
    assert cause in failure(UserError, tmp_path, **merged(sections, GRAPHS))


COMPILED_LAYOUTS = {
    "experts on their axis": (2, {"parallel": {"expert": 2}, "model": {"experts": 4}}),
    "MLA, sinks and experts on context ranks": (
        2,
        {
            "parallel": {"context": 2},
            "model": {
                "arch": "gpt_oss",
                "experts": 6,
                "expert_hidden": 8,
                "kv_lora_rank": 8,
                "sliding_window": None,
            },
            "loss": {"balance": "sequence"},
            "optim": {"name": "muon", "qk_clip": 0.001},
        },
    ),
    "linear attention": (
        2,
        {"parallel": {"tensor": 2, "sequence": True}, "model": {"linear_attention": True}},
    ),
    "fp8 on sequence ranks": (
        2,
        {"parallel": {"tensor": 2, "sequence": True}, "train": {"precision": "fp8"}},
    ),
    "a pipeline": (2, {"parallel": {"pipeline": 2}, "model": {"layers": 4}, "train": {"precision": "bf16"}}),
    "packed documents under FSDP": (2, SHARDED["fsdp"]),
    "ZeRO-2": (2, SHARDED["zero2"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED_LAYOUTS)
def test_all_blocks_share_one_graph_that_is_never_compiled_again(tmp_path, name):
    ranks, sections = COMPILED_LAYOUTS[name]
    sections = merged(sections, {"data": short_documents(tmp_path)} if "documents" in name else {})
    run(tmp_path / "eager", ranks, sections["parallel"].get("tensor", 1), **merged(SHORT, sections))
    for seen in job(tmp_path / "compiled", ranks, sections, COMPILED):
        assert (seen.warnings, seen.compiled) == ([], [1] * 6)
    assert_same_run(tmp_path / "compiled", tmp_path / "eager", 0.01 if "train" in sections else 1e-4)


@pytest.mark.slow
def test_compiled_blocks_inside_a_graph_give_the_same_run(tmp_path):
    """The default on one GPU."""
    sections = {"train": {"micro_batch": 4}}
    run(tmp_path / "eager", **merged(SHORT, sections))
    (seen,) = job(tmp_path / "fast", 1, sections, COMPILED, GRAPHS)
    assert (seen.warnings, seen.compiled, seen.captures, seen.replays) == ([], [1] * 6, 1, 3 + 2 + 12)
    assert_same_run(tmp_path / "fast", tmp_path / "eager")


class _HookFromStep2(Callback):
    def after_step(self, loop, result):
        if loop.progress.step == 2:
            loop.backend.model.blocks[1].feed_forward.register_forward_hook(lambda module, args, y: y * 0)


@pytest.mark.parametrize("sections", [GRAPHS, pytest.param(COMPILED, marks=pytest.mark.slow)], ids=str)
def test_a_hook_that_a_callback_adds_later_still_runs(tmp_path, sections):
    run(tmp_path / "eager", callbacks=[_HookFromStep2()], **SHORT)
    job(tmp_path / "fast", 1, sections, callbacks=[_HookFromStep2()])
    assert_same_run(tmp_path / "fast", tmp_path / "eager")


def _raising_when_fused():
    right = mpu.matmuls.cpu_accumulate

    def accumulate(*arguments):
        if mpu.FUSED_ACCUMULATION.enabled:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        right(*arguments)

    return mock.patch.object(mpu.matmuls, "cpu_accumulate", accumulate)


def _job_that_fails(config):
    with pytest.raises(RuntimeError, match="CUBLAS") as raised:
        _job(config, [_raising_when_fused])
    return raised.value.__notes__


def test_an_error_within_a_pass_drops_that_part_on_one_rank_and_ends_a_job_of_several(tmp_path):
    (seen,) = job(tmp_path / "one", plants=[_raising_when_fused])
    assert len(curve(tmp_path / "one")) == 6 and "CUBLAS_STATUS_NOT_SUPPORTED" in seen.warnings[0]
    notes = on_ranks(2, _job_that_fails, tiny(tmp_path / "two", **SHORT))
    assert notes == [["It was raised while checking the matmul that accumulates in fp32."]] * 2


@pytest.mark.slow
def test_batches_of_ever_new_shapes_are_not_compiled_again_after_step_1(tmp_path):
    (seen,) = job(
        tmp_path / "run", 1, toy_pairs(tmp_path), COMPILED, {"train": {"steps": 12, "eval_every": 0}}
    )
    assert seen.warnings == []
    assert seen.compiled[0] == seen.compiled[-1] <= 4, seen.compiled


def _wrong_when_compiled():
    right = MLP.forward

    def compute(self, x, *arguments):
        y = right(self, x, *arguments)
        return y + (y - y.detach()) * 0.5 if torch.compiler.is_compiling() else y  # Only backward is wrong.

    return mock.patch.object(MLP, "forward", compute)


def _wrong_accumulation_on_rank_1():
    right = mpu.matmuls.cpu_accumulate

    def accumulate(total, a, b):
        if mpu.FUSED_ACCUMULATION.enabled and dist.get_rank() == 1:
            total.zero_()
        right(total, a, b)

    return mock.patch.object(mpu.matmuls, "cpu_accumulate", accumulate)


def _frozen_dropout_keys():
    right = mpu.fold_keys

    def fold_keys(keys, site):
        with torch.utils._python_dispatch._disable_current_modes():  # As if Python had computed them.
            return right(keys, site)

    return mock.patch.object(mpu, "fold_keys", fold_keys)


def _waiting_for_the_host():
    right = MLP.forward
    return mock.patch.object(
        MLP, "forward", lambda self, x, *rest: right(self, x, *rest) + 0 * x.sum().item()
    )


WRONG_KERNEL = ("the matmul that accumulates in fp32", "the gradient of")
FAULTS = {
    "a wrong backward graph": ([_wrong_when_compiled], COMPILED, ("torch.compile", "feed_forward")),
    "a compile error on one rank": (
        [],
        merged(COMPILED, {"parallel": {"tensor": 2}}),
        ("torch.compile", "rank 1"),
    ),
    "a frozen input": ([_frozen_dropout_keys], GRAPHS, ("CUDA graphs", "the gradient of")),
    "a capture that fails": ([_waiting_for_the_host], GRAPHS, ("CUDA graphs", "waits for the device")),
    "a wrong kernel on one rank": ([_wrong_accumulation_on_rank_1], GRAPHS, WRONG_KERNEL),
}


@pytest.mark.parametrize("name", FAULTS)
def test_all_ranks_name_a_planted_fault_and_go_on_without_that_part(tmp_path, name):
    plants, sections, (part, detail) = FAULTS[name]
    run(tmp_path / "eager", **SHORT)
    first, second = job(tmp_path / "fast", 2, sections, plants=plants, breaks_on_rank=None if plants else 1)
    assert first.warnings == second.warnings
    (warning,) = first.warnings
    assert warning.startswith(f"All ranks go on without {part}:") and detail in warning
    assert _stored(tmp_path / "fast") == {"compile": False, "cuda_graphs": "kernel" in name}
    assert_same_run(tmp_path / "fast", tmp_path / "eager")


@pytest.mark.parametrize("name", ["hsdp", "zero1", "zero3"])
def test_the_check_leaves_no_trace_on_any_backend(tmp_path, name):
    sections = merged(
        SHARDED[name], {"train": {"precision": "fp16", "micro_batch": 2}, "fp16": {"initial_scale": 512}}
    )
    run(tmp_path / "unchecked", 2, **merged(SHORT, sections))
    assert [seen.warnings for seen in job(tmp_path / "checked", 2, sections)] == [[], []]
    assert_same_run(tmp_path / "checked", tmp_path / "unchecked", tolerance=0)


def _runs_are_long_from(seconds):
    return mock.patch.object(fast_path, "_SHORTEST_SECONDS", seconds)


def _never_compiling():
    return mock.patch("megalm.training.run.build.compile_blocks")


def test_auto_is_decided_once_and_again_only_on_another_layout(tmp_path):
    long, short = ([partial(_runs_are_long_from, seconds), _never_compiling] for seconds in (0, math.inf))
    job(tmp_path, 1, {"train": {"stop_at": 2}}, plants=long)
    (seen,) = job(tmp_path, 1, {"train": {"stop_at": 4}}, plants=short)
    assert seen.replays and _stored(tmp_path) == {"compile": True, "cuda_graphs": True}
    assert load_config(tmp_path / "config.yaml").train.compile == "auto"
    job(tmp_path, 2, {"parallel": {"tensor": 2}}, plants=long)
    assert _stored(tmp_path) == {"compile": True, "cuda_graphs": False}
    assert len(curve(tmp_path)) == 6


@pytest.mark.parametrize(
    ("name", "overrides", "ranks", "expected"),
    [
        ("quickstart", [], 1, (False, False)),
        ("quickstart", ["train.steps=200000"], 8, (True, True)),
        ("gpt2_124m", [], 1, (True, True)),
        ("gpt2_124m", [], 8, (True, False)),
        ("gpt2_124m", ["train.tokens=1e7"], 8, (False, False)),
        ("llama_1b", ["parallel.tensor=2"], 2, (True, False)),
    ],
)
def test_what_auto_chooses_on_h100s(name, overrides, ranks, expected):
    config = load_config(name, overrides)
    model = outline(config.model.model_copy(update={"vocab_size": 50257, "max_positions": 2048}))
    steps = config.train.steps or config.train.tokens // (config.global_batch * config.data.seq_len)
    with mock.patch.object(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3"):
        choice = fast_path._automatic_choice(
            config, model, steps, SimpleNamespace(device=torch.device("cuda"), size=ranks)
        )
    assert (choice["compile"], choice["cuda_graphs"]) == expected


def _gpu(name, capability):
    facts = {
        "get_device_name": lambda device: name,
        "get_device_capability": lambda device: capability,
        "is_bf16_supported": lambda including_emulation: capability >= (8, 0),
    }
    return mock.patch.multiple(torch.cuda, **facts)


CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("GB200", 2500),
        ("B200", 2250),
        ("H800", 989),
        ("H800 PCIe", 756),
        ("A800-SXM4-80GB", 312),
        ("L40S", 362),
    ],
)
def test_the_rated_peaks(name, tflops):
    with _gpu(f"NVIDIA {name}", (9, 0)):
        assert rated_flops(CUDA) == tflops * 1e12


def test_shipped_configs_use_bf16_on_gpus_that_have_it_and_a_resume_keeps_its_precision():
    config = load_config("quickstart")
    for capability, expected in [((9, 0), "bf16"), ((7, 0), "fp32")]:
        with _gpu("a GPU", capability):
            assert fast_path.choose_precision(config, None, CUDA).train.precision == expected
    assert fast_path.choose_precision(config, None, torch.device("cpu")).train.precision == "fp32"
    origin = SimpleNamespace(config=config.replace("train", precision="fp32"))
    with _gpu("a GPU", (9, 0)):
        assert fast_path.choose_precision(config, origin, CUDA).train.precision == "fp32"


@pytest.mark.parametrize(("precision", "capability"), [("fp8", (8, 0)), ("bf16", (7, 5))])
def test_a_precision_that_the_gpu_lacks_is_refused(precision, capability):
    config = tiny("unused", train={"precision": precision})
    with _gpu("Old One", capability), pytest.raises(UserError, match=f"Old One has no {precision}"):
        fast_path.gpu_settings(config, CUDA).__enter__()


def _settings_on_an_h100(precision):
    config = tiny("unused", train={"precision": precision}, model={"max_positions": 16})
    with _gpu("H100", (9, 0)), mock.patch.dict("os.environ"), fast_path.gpu_settings(config, CUDA):
        model = build_model(config, CUDA)
        inside = torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
    return inside, model.keyed_attention_dropout, model.blocks[0].attention.prefers_cudnn


def test_fp32_on_a_gpu_is_exact_without_being_asked():
    assert _settings_on_an_h100("fp32") == (True, True, False)
    assert _settings_on_an_h100("bf16") == (False, False, True)


@pytest.mark.parametrize(
    ("mask", "dropout", "first"),
    [(None, 0, "CUDNN"), (None, 0.1, "FLASH"), (torch.ones(4, 4).bool(), 0, "FLASH")],
)
def test_cudnn_comes_first_only_where_it_can_be_checked(mask, dropout, first):
    query, key = torch.randn(1, 4, 4, 8), torch.randn(1, 2, 4, 8)
    with mock.patch.object(attention_kernels, "sdpa_kernel", wraps=attention_kernels.sdpa_kernel) as chosen:
        assert (
            attention_kernels.fused_attention(query, key, key, AttentionMask(mask), dropout, 1.0, True).shape
            == query.shape
        )
    assert chosen.call_args.args[0][0].name == f"{first}_ATTENTION"


def test_the_choice_of_a_kernel_breaks_no_graph():
    attend = partial(
        attention_kernels.fused_attention, mask=AttentionMask(), dropout_p=0.0, scale=1.0, prefer_cudnn=True
    )
    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    torch.testing.assert_close(
        torch.compile(attend, fullgraph=True, backend="aot_eager")(x, x, x), attend(x, x, x)
    )
