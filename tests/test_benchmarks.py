"""The benchmark commands at tiny shapes. No test looks at a speed."""

import importlib
import json
from argparse import Namespace
from unittest import mock

import pytest
import torch

from megalm.models import outline
from tests.jobs import python
from tests.shared_data import REPO

TINY = ["--shape", "1", "2", "32", "16", "2"]


def benchmark(script, *arguments, status=0):
    done = python(REPO / "benchmarks" / script, *TINY, *arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "benchmarks")
    return importlib.import_module


@pytest.mark.slow
def test_the_cpu_benchmark_prints_a_table(tmp_path):
    table = benchmark("speed.py", "--only", "M", "--turns", "1", "--output", tmp_path)
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == ["| M, against transformers", "| M, against the matmul peak"]
    assert all(float(row[3].strip("*")) >= 0 for row in rows)
    assert all(len(row) == 5 for row in rows)


@pytest.mark.slow
def test_the_gpu_benchmark_times_and_profiles_each_contestant(tmp_path):
    chosen = ["--models", "llama_1b", "--precisions", "bf16", "--frameworks", "megalm", "transformers"]
    printed = benchmark("gpu.py", *chosen, "--eager", "--turns", "2", "--output", tmp_path)
    assert printed == (tmp_path / "results.md").read_text()
    assert "| llama_1b, bf16, against transformers |" in printed
    assert "- llama_1b, megalm, bf16. Fast paths on: " in printed
    results = json.loads((tmp_path / "results.json").read_text())
    assert [len(result["rates"]) for result in results] == [2, 2]
    assert all(result["details"]["kinds_ms"]["Matmul"] > 0 for result in results)


def test_the_peer_of_the_moe_is_the_same_model_with_grouped_matmuls_in_bf16(benchmark_module, monkeypatch):
    # The benchmark replaces these two for good, since each contestant has a process of its own.
    for name in ("integrations.moe._grouped_mm", "models.qwen3_moe.modeling_qwen3_moe.create_causal_mask"):
        monkeypatch.setattr(f"transformers.{name}", None)
    arguments = Namespace(models=["moe_2b"], shape=[1, 2, 32, 16, 2], micro_batches=None)
    config = benchmark_module("gpu_shapes").chosen_shapes(arguments)["moe_2b"].config()
    peer = benchmark_module("loops")._qwen3_moe(config, config.model.vocab_size)
    assert peer.num_parameters() == outline(config.model).parameter_count
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as multiply:
        peer(torch.arange(16)[None])
    assert [call.args[1].dtype for call in multiply.call_args_list] == [torch.bfloat16] * 2


@pytest.mark.slow
def test_the_gpu_benchmark_keeps_to_its_time_limit_and_still_reports(tmp_path):
    printed = benchmark("gpu.py", "--frameworks", "megalm", "--seconds", "1", "--output", tmp_path, status=1)
    assert printed.count("time") >= 7
    assert not any(result["rates"] for result in json.loads((tmp_path / "results.json").read_text()))


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "Matmul"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", "Attention"),
        (
            "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>>",
            "Attention",
        ),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_mul_3", "Fused"),
        ("triton_red_fused__log_softmax__to_copy_0", "Loss"),
        ("cross_entropy_kernel", "Loss"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "Optimizer"),
        ("Memcpy DtoD (Device -> Device)", "Other"),
    ],
)
def test_kernels_are_sorted_by_kind(benchmark_module, kernel, kind):
    assert benchmark_module("gpu_contestants").kind_of(kernel) == kind


def test_traffic_counts_what_each_operator_reads_and_writes(benchmark_module):
    table, rows = torch.empty(1000, 8, device="meta"), torch.empty(4, 8, device="meta")
    index = torch.empty(4, dtype=torch.int64, device="meta")
    with benchmark_module("traffic_counter").Traffic() as traffic:
        torch.empty_like(table).view(-1).t()
        torch.ones(5).sum()
        rows @ table.t()
        rows + rows[0].expand(4, 8)
        rows.mul_(2)
        rows.copy_(table[index])
        table.index_add_(0, index, rows)
    expected = {"mm": 0, "add": 288, "mul_": 256, "index": 288, "copy_": 256, "index_add_": 416}
    assert dict(traffic.bytes) == expected
    assert dict(traffic.calls) == dict.fromkeys(expected, 1)


@pytest.mark.slow
def test_a_rank_of_a_simulated_job_has_the_messages_of_a_real_one_at_any_size():
    done = python(
        REPO / "benchmarks" / "control_plane.py", "--ranks", 4, "--simulate", 256, "--json", check=True
    )
    rows = {(row["operation"], row["ranks"]): row for row in json.loads(done.stdout)}
    assert len(rows) == 8  # The benchmark fails unless each diagnosis names the rank that is stuck.
    for operation in ("start-up", "save", "resume"):
        real, simulated = rows[operation, 4], rows[operation, 256]
        calls = real["median"]["world_messages"]
        assert simulated["median"]["world_messages"] == calls > 0
        assert [row["first"]["world_messages"] for row in (real, simulated)] == [2 * calls, 8 * calls]
        # An all-gather would bring at least "null, " from each rank.
        assert simulated["median"]["world_bytes"] < real["median"]["world_bytes"] + 256


@pytest.mark.slow
def test_fusion_lowers_the_traffic_of_a_whole_step():
    pytest.importorskip("triton")
    eager, fused = (
        benchmark("traffic.py", "--models", "llama_1b", "--operators", *more) for more in ([], ["--fused"])
    )
    for printed in (eager, fused):
        assert "| Triton loss kernel | 3,072 | 2 |" in printed
        assert "| _scaled_dot_product_flash_attention | 0 | 2 |" in printed
    eager_bytes, fused_bytes = (
        int(printed.splitlines()[2].split(" | ")[2].replace(",", "")) for printed in (eager, fused)
    )
    assert 0 < fused_bytes < eager_bytes
