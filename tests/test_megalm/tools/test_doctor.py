"""megalm doctor: its kernel comparisons with planted faults, its layouts, and what it leaves on disk."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import mpu
from megalm.nn import delta_rule, score_kernels
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.tools.doctor import checks, examine, kernel_report
from megalm.tools.doctor.kernels import kernels
from megalm.tools.doctor.layouts import layout_configs
from megalm.tools.doctor.matmul_peak import slow_ranks
from megalm.tools.doctor.short_run import time_short_run
from megalm.tools.doctor.workspace import Workspace, open_workspace
from megalm.training.run import fit_layout
from tests import cuda_emulation, jobs
from tests.flash import plain_flash
from tests.ranks import gpus, on_ranks

CPU = torch.device("cpu")


@contextmanager
def _only(*names):
    """Only the kernels whose names begin so are compared. Graphs are traced, and no C++ is compiled for them."""
    chosen = [kernel for kernel in kernels(CPU) if kernel.name.startswith(names)]
    with (
        mock.patch.object(kernel_report, "kernels", lambda device: chosen),
        torch.compiler.set_stance(force_backend="aot_eager"),
    ):
        yield


def _compared(name):
    with _only(name):
        (entry,), problems = kernel_report.check_kernels(World())
    return entry, problems


def _examine_with_a_fault_on_rank_1(folder):
    multiply = torch._scaled_mm
    with ExitStack() as stack:
        world = stack.enter_context(closing(World()))
        names = ("chunked", "Triton", "matmul", "fp8", "grouped", "flash", "Flex", "cuDNN", "memory", "CUDA")
        stack.enter_context(_only(*names))
        stack.enter_context(mock.patch.object(tempfile, "tempdir", str(folder)))
        stack.enter_context(mock.patch.dict(os.environ, MEGALM_CACHE=str(folder / "cache")))
        if world.rank == 1:
            stack.enter_context(mock.patch("torch._scaled_mm", lambda *a, **k: multiply(*a, **k) * 1.03))
        return examine(world)


@pytest.mark.slow
def test_two_ranks_check_everything_and_leave_nothing(tmp_path):
    findings, same = on_ranks(2, _examine_with_a_fault_on_rank_1, tmp_path)
    assert findings == same
    assert not list(tmp_path.iterdir())
    problem, *others = findings["problems"]
    assert problem.startswith(f'The kernel "fp8 matmuls" failed on rank 1 on {socket.gethostname()}.')
    assert not others, others
    statuses = {entry["name"].partition(",")[0]: entry["status"] for entry in findings["kernels"]}
    assert [name for name, status in statuses.items() if status == "passed"] == [
        "chunked loss",
        "matmul that accumulates in fp32",
        "flash attention",
    ]
    lacking = [entry for entry in findings["kernels"] if entry["status"] == "not available"]
    assert len(lacking) == 15 and all(entry["reason"] and entry["error"] is None for entry in lacking)
    assert [entry["name"] for entry in findings["verify"] if entry["same"]] == [
        *("data", "tensor with sequence", "overlapped collectives", "pipeline", "zero-bubble pipeline"),
        *("context", "context by all-gather", "expert", "FSDP"),
    ]
    assert [(own["rank"], own["bf16_tflops"] > 0, own["fp8_tflops"] > 0) for own in findings["matmul"]] == [
        (0, True, True),
        (1, True, True),
    ]
    assert findings["short_run"]["tokens_per_s"] > 0 and findings["short_run"]["mfu"] is not None
    assert findings["all_reduce"][-1]["right"] and not findings["skipped"]


def test_a_wrong_kernel_is_named_with_exit_status_1(megalm):
    forgets_the_total = mock.patch("mpu.matmuls.cpu_accumulate", lambda total, a, b: total.copy_(a @ b))
    with (
        _only("matmul that accumulates in fp32, bf16"),
        mock.patch.object(checks, "_RUNS", {}),
        forgets_the_total,
    ):
        done = megalm("doctor")
    (entry,) = json.loads(done.stdout)["kernels"]
    assert (done.returncode, entry["status"], entry["ranks"]) == (1, "failed", [0])
    assert entry["error"] > entry["tolerance"]
    assert 'megalm: The kernel "matmul that accumulates in fp32, bf16" failed on rank 0 on ' in done.stderr


def test_quick_gives_the_released_keys(megalm):
    done = megalm("doctor", "--quick")
    assert (done.returncode, list(json.loads(done.stdout))) == (
        0,
        ["hosts", "device", "all_reduce", "problems"],
    )


@pytest.mark.parametrize(("options", "ranks"), [([], 4), (["--nproc", 2], 2)])
def test_all_gpus_are_used_unless_told_otherwise(megalm, options, ranks):
    with mock.patch("torch.cuda.device_count", return_value=4):
        planned = json.loads(megalm("doctor", "--quick", "--dry-run", *options).stdout)
    assert (len(planned["ranks"]), planned["arguments"]) == (ranks, ["doctor", "--quick"])


@pytest.mark.parametrize("name", ["compiled keyed dropout", "compiled block"])
def test_compiled_code_agrees_or_is_not_available(name, monkeypatch):
    assert _compared(name)[0]["status"] == "passed"
    monkeypatch.setenv("CXX", "no-such-compiler")
    entry, problems = _compared(name)
    assert (entry["status"], problems) == ("not available", [])


def test_a_graph_is_replayed_on_new_inputs():
    with cuda_emulation.cuda_graphs() as record:
        assert _compared("CUDA graph")[0]["status"] == "passed"
        assert record.replays == 3
        with mock.patch.object(cuda_emulation.Graph, "replay", lambda graph: None):
            assert _compared("CUDA graph")[0]["status"] == "failed"


@pytest.mark.parametrize(("error", "status"), [(0.0, "passed"), (0.1, "failed"), (float("nan"), "failed")])
def test_flash_attention_by_document(error, status):
    with plain_flash(error):
        entry, _ = _compared("flash attention by document, bf16")
    assert entry["status"] == status
    json.dumps(entry, allow_nan=False)


@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "failed")])
def test_the_grouped_matmul(monkeypatch, shift, status):
    multiply = (
        torch.nn.functional.grouped_mm
    )  # The CPU has it too. The fault gives one row to the next group.
    shifts = torch.tensor([0, 0, 0, shift, 0, 0], dtype=torch.int32)
    monkeypatch.setattr(
        "torch.nn.functional.grouped_mm", lambda a, b, offs: multiply(a, b, offs=offs - shifts)
    )
    for module in (mpu, mpu.grouped):
        monkeypatch.setattr(module, "has_grouped_kernel", lambda *_: True)
    entry, _ = _compared("grouped matmul")
    assert (entry["status"], entry["error"] is None) == (status, False)


@pytest.mark.parametrize("ignored", [None, "score_mod", "block_mask"])
def test_flex_attention(monkeypatch, ignored):
    def plain_flex(query, key, value, *, block_mask, score_mod, scale, **_):
        key, value = (part.float().repeat_interleave(2, 1) for part in (key, value))
        scores, positions = query.float() @ key.mT * scale, torch.arange(query.shape[2])
        indices = (torch.arange(len(query)).view(-1, 1, 1, 1), None, positions.unsqueeze(1), positions)
        scores = scores if ignored == "score_mod" else score_mod(scores, *indices)
        visible = positions <= positions.unsqueeze(1) if ignored == "block_mask" else block_mask(*indices)
        scores = scores.masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1) @ value).to(query.dtype), SimpleNamespace(lse=scores.logsumexp(-1))

    monkeypatch.setattr(mpu, "runs_triton", lambda device: True)
    monkeypatch.setattr(score_kernels, "_compiled", lambda function: function)
    monkeypatch.setattr(score_kernels, "create_block_mask", lambda is_visible, *_: is_visible)
    monkeypatch.setattr(score_kernels, "flex_attention", plain_flex)
    entry, _ = _compared("FlexAttention")
    assert (entry["status"], entry["error"] is None) == ("failed" if ignored else "passed", False)


@pytest.mark.parametrize(("least_log_decay", "status"), [(-torch.inf, "passed"), (-1.0, "failed")])
def test_flash_linear_attention(monkeypatch, least_log_decay, status):
    def plain_kernel(*by_token, initial_state, **_):
        query, key, value, log_decay, beta = (x.transpose(1, 2) for x in by_token)
        log_decay = log_decay.clamp(min=least_log_decay)  # The fault lets the state outlast a reset.
        outputs, state = delta_rule.by_chunks(query, key, value, log_decay, beta, None, initial_state)
        return outputs.transpose(1, 2), state

    assert "megalm[linear-attention]" in _compared("flash-linear")[0]["reason"]
    monkeypatch.setitem(
        sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=plain_kernel)
    )
    for module in ("megalm.nn.delta_rule", "megalm.tools.doctor.kernels"):
        monkeypatch.setattr(f"{module}.has_fla", lambda *_: True)
    entry, _ = _compared("flash-linear")
    assert (entry["status"], entry["error"] is None) == (status, False)


def test_a_loss_that_ignores_its_soft_cap_fails():
    assert _compared("chunked loss, soft-capped")[0]["status"] == "passed"
    loss = mpu.linear_cross_entropy
    with mock.patch("mpu.linear_cross_entropy", lambda *a, softcap, **k: loss(*a, **k)):
        assert _compared("chunked loss, soft-capped")[0]["status"] == "failed"


def test_a_kernel_that_falls_back_to_its_reference_has_not_passed():
    with (
        mock.patch("mpu.runs_triton", return_value=True),
        mock.patch.object(mpu.FUSED_LOSS, "error", "no ptxas"),
    ):
        entry, (problem,) = _compared("Triton loss kernel, bf16")
    assert entry["status"] == "failed" and problem.endswith("It fell back to its reference: no ptxas")


def test_a_kernel_that_raises_is_a_problem():
    with mock.patch("torch._scaled_mm", side_effect=RuntimeError("not supported\nmore")):
        assert _compared("fp8")[1][0].endswith("It raised RuntimeError: not supported")


def test_a_rank_that_is_far_slower_is_named():
    speeds = [(700, 1300), (680, None), (350, 1250)]
    ranks = [
        {"rank": n, "host": f"node{n}", "bf16_tflops": a, "fp8_tflops": b} for n, (a, b) in enumerate(speeds)
    ]
    (problem,) = slow_ranks(ranks)
    assert problem.startswith("Rank 2 on node2 reaches 350 TFLOP/s in bf16, and the others 690.")
    assert not slow_ranks(ranks[:2]) and not slow_ranks(ranks[2:])


@pytest.mark.parametrize("ranks", [1, 3, 6, 7, 8, 1024])
def test_any_number_of_ranks_can_run_its_layouts(tmp_path, ranks):
    configs = layout_configs(ranks, Workspace(tmp_path))
    assert len(configs) == (9 if ranks > 1 else 1)
    for config in configs.values():
        fit_layout(config, ranks)


def test_several_hosts_work_under_the_first_path(tmp_path):
    with open_workspace(World(), [str(tmp_path), "other"], hosts=2) as workspace:
        assert workspace.folder.parent == tmp_path and workspace.text.exists()
    with (
        pytest.raises(UserError, match="not a folder"),
        open_workspace(World(), [f"{tmp_path}/absent"], hosts=2),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_several_hosts_with_no_path_skip_the_runs():
    two_hosts = {"hosts": [{}, {}], "problems": []}
    with _only("CUDA"), mock.patch.object(checks, "examine_cluster", return_value=two_hosts):
        findings = examine(World())
    assert (findings["verify"], findings["short_run"], findings["problems"]) == (None, None, [])
    assert "--path" in findings["skipped"]["verify"]


@pytest.mark.parametrize("replays", [True, False])
def test_the_short_run_tells_which_fast_paths_stayed_on(replays):
    with ExitStack() as stack:
        workspace = stack.enter_context(open_workspace(World(), [], hosts=1))
        stack.enter_context(cuda_emulation.cuda_graphs())
        if not replays:
            stack.enter_context(mock.patch.object(cuda_emulation.Graph, "replay", lambda graph: None))
        findings, problems = time_short_run(World(), workspace)
    assert findings["fast_paths"] == ["CUDA graphs"] * replays
    assert ["without CUDA graphs" in problem for problem in problems] == [True] * (not replays)
    assert logging.getLogger("megalm.training.run").level == logging.NOTSET


@pytest.mark.gpu
@pytest.mark.timeout(1200)
def test_this_hosts_gpus_have_no_problem():
    if not gpus():
        pytest.skip("needs a GPU")
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["MEGALM_TEST_VISIBLE_GPUS"]}
    done = subprocess.run([*jobs.MEGALM, "doctor"], capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    findings = json.loads(done.stdout)
    assert (findings["device"], len(findings["matmul"])) == ("cuda", gpus())
    assert all(entry["same"] for entry in findings["verify"])
    if findings["matmul"][0]["fp8_tflops"]:  # Such a GPU has every kernel, but for two that need more.
        usual = [
            own for own in findings["kernels"] if not own["name"].startswith(("grouped", "flash-linear"))
        ]
        assert {entry["status"] for entry in usual} == {"passed"}
        assert "torch.compile" in findings["short_run"]["fast_paths"]
