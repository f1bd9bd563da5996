"""The benchmark commands at tiny shapes. No test looks at a speed."""

import importlib
import json
import sys
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import mpu
from megalm.models import outline
from mpu import collectives
from tests import forks
from tests.jobs import python
from tests.ranks import on_ranks
from tests.runs import by_default
from tests.shared_data import REPO

TINY = ["--shape", "1", "2", "32", "16", "2"]
# Its four contestants would each import torch anew. The test of gpu.py starts contestants in the usual way.
_SPEED_WITH_FORKS = f"""
import multiprocessing, runpy, sys

multiprocessing.get_context = lambda method, get=multiprocessing.get_context: get("fork")
sys.path.insert(0, {str(REPO / "benchmarks")!r})
runpy.run_module("speed", run_name="__main__")
"""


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
    (script := tmp_path / "with_forks.py").write_text(_SPEED_WITH_FORKS)
    table = benchmark(
        script if forks.ENABLED else "speed.py", "--only", "M", "--turns", "1", "--output", tmp_path
    )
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


_INTERVALS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


def test_hidden_time_agrees_with_a_count_of_ticks(benchmark_module):
    time_and_hidden_time = benchmark_module("gpu_timeline").time_and_hidden_time

    def ticks(intervals):
        return {tick for interval in intervals for tick in range(*interval)}

    @given(_INTERVALS, _INTERVALS, st.tuples(st.integers(0, 10), st.integers(10, 30)))
    def check(collectives, compute, window):
        busy = ticks(collectives) & ticks([window])
        assert time_and_hidden_time(collectives, compute, window) == (len(busy), len(busy & ticks(compute)))

    check()


def test_a_gpus_trace_is_read_by_its_kernels_within_the_measured_step(benchmark_module):
    """The fields are those that torch/profiler/_chrome_trace_export.py writes. Times are in microseconds."""

    def event(category, name, start, end, **args):
        times = {"ts": 10**12 + 1000 * start, "dur": 1000 * (end - start)}
        return {"ph": "X", "cat": category, "name": name, "tid": 7, **times, "args": args}

    def nccl(name, start, end, **args):
        return event("kernel", f"ncclDevKernel_{name}(ncclDevKernelArgsStorage<4096ul>)", start, end, **args)

    trace = [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", "measured step", 10, 100),
        event("gpu_user_annotation", "measured step", 12, 99),
        event("gpu_user_annotation", "nccl:all_reduce", 40, 50),
        event("cpu_op", "aten::mm", 0, 100),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 40, 50),
        event("kernel", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 15, 30),
        event("kernel", "triton_poi_fused_all_reduce_0", 60, 72),
        nccl("Broadcast_RING_LL", 0, 5),
        nccl("AllGather_RING_LL", 5, 20, **{"Collective name": "_allgather_base"}),
        nccl("Generic", 18, 26, **{"Collective name": "_reduce_scatter_base"}),
        nccl("AllReduce_Sum_f32_RING_LL", 40, 50, **{"Collective name": "allreduce"}),
        nccl("SendRecv", 56, 64, **{"Collective name": "all_to_allv"}),
        nccl("SendRecv", 70, 80, **{"Collective name": "coalesced"}),
        nccl("SendRecv", 95, 120),
    ]
    assert benchmark_module("gpu_timeline").overlaps(trace) == {
        "All-gather": (10, 5),
        "Reduce-scatter": (8, 8),
        "All-reduce": (10, 0),
        "All-to-all": (8, 4),
        "Send and receive": (15, 2),
        "All": (49, 17),
    }


# Each layout's collectives under gloo, which reduce-scatters by all-reduce, with overlap on and off.
_COLLECTIVES = {
    "data": [{"All-reduce", "Broadcast"}] * 2,
    "tensor": [{"All-gather", "All-reduce", "Broadcast"}] * 2,
    "sequence": [
        {"All-gather", "All-reduce", "Broadcast", "Send and receive"},
        {"All-gather", "All-reduce", "Broadcast"},
    ],
    "expert": [{"All-reduce", "All-to-all"}] * 2,
    "context": [{"All-gather", "All-reduce", "All-to-all"}] * 2,
    "pipeline": [{"All-reduce", "Send and receive"}] * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", by_default(_COLLECTIVES, "sequence"))
def test_the_overlap_benchmark_finds_each_layouts_collectives_on_cpu_ranks(tmp_path, layout):
    shape = ["--shape", 2 if layout == "pipeline" else 1, 4, 32, 16, 2]
    printed = benchmark("gpu_overlap.py", *shape, "--layouts", layout, "--turns", 1, "--output", tmp_path)
    assert printed == (tmp_path / "results.md").read_text()
    assert f"| {layout} | All-reduce | " in printed
    modes = json.loads((tmp_path / "results.json").read_text())[layout]
    assert [set(modes[mode]["collectives"]) - {"All"} for mode in ("on", "off")] == _COLLECTIVES[layout]
    for own in modes["on"]["collectives"].values():
        assert 0 <= own["hidden_milliseconds"] <= own["milliseconds"] > 0


def _launches_that_waited():
    with mock.patch("sys.path", [str(REPO / "benchmarks"), *sys.path]):
        without_overlap = importlib.import_module("gpu_overlap").without_overlap
    group, wait, waits = mpu.get_model_parallel_group(), dist.Work.wait, []
    launches = [
        collectives.start_all_reduce,
        lambda x: collectives.start_concatenation(x, 1),
        collectives.start_sequence_reduce_scatter,
        lambda x: collectives.start_row_exchange(x, [1, 1], [1, 1], group),
        lambda x: collectives.start_reduce_scatter(x.view(-1), group),
        lambda x: collectives.start_all_gather(x.view(-1), group),
    ]

    def has_waited(launch):
        waits.clear()
        launch(torch.ones(2, 2))
        return bool(waits)

    with mock.patch.object(dist.Work, "wait", lambda work: waits.append(wait(work))):
        with without_overlap():
            off = list(map(has_waited, launches))
        on = list(map(has_waited, launches))
    dist.barrier(group)
    return off, on


def test_without_overlap_each_collective_is_waited_for_as_it_is_launched():
    assert on_ranks(2, _launches_that_waited, tensor=2) == [([True] * 6, [False] * 6)] * 2


def test_with_one_gpu_the_overlap_benchmark_says_that_it_needs_two(benchmark_module, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("sys.argv", ["gpu_overlap.py"])
    with pytest.raises(SystemExit, match="2"):
        benchmark_module("gpu_overlap").main()
    assert "need two GPUs, and there is one" in capsys.readouterr().err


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
