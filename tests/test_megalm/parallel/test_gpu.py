"""Whole runs on NCCL. The tests of mpu and fp16 run there too, under the same marker."""

from unittest import mock

import pytest
import torch

import megalm
from data_utils.tokenization import load_tokenizer
from megalm.checkpoint import open_checkpoint
from megalm.corpora import open_corpora
from megalm.nn.mlp import MLP
from megalm.runtime.timers import PhaseTimers
from megalm.tasks import CausalLMTask
from megalm.training import launch_step
from megalm.training.run import build_backend, build_model
from megalm.training.run.state import seed_generators
from tests.models import MANY_OPTIONS, VARIANTS
from tests.ranks import device, on_ranks
from tests.runs import (
    OFFLOADED,
    SHARDED,
    assert_same_run,
    curve,
    merged,
    run,
    short_documents,
    tiny,
    toy_pairs,
)

pytestmark = pytest.mark.gpu
LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 2)]


@pytest.mark.parametrize(("ranks", "tensor"), LAYOUTS)
@pytest.mark.parametrize("option", [None, "recompute", "compile", "cuda_graphs"])
def test_gpus_give_the_cpus_run(reference, tmp_path, ranks, tensor, option):
    """In fp32 with dropout, and with no `train.exact`."""
    run(tmp_path, ranks, tensor, backend="nccl", train={option: True} if option else {})
    assert_same_run(tmp_path, reference)


def _train_and_list_failures(config):
    with mock.patch("megalm.training.run.self_check._log") as log:
        megalm.train(config)
    return [call.args for call in log.warning.call_args_list]


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(1, {}), (2, {}), (2, {"tensor": 2, "sequence": True}), (2, {"backend": "fsdp"})],
    ids=str,
)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("name", ["dropout", "llama on documents"])
def test_every_fast_path_passes_the_self_check_and_tracks_fp32(tmp_path, name, precision, ranks, parallel):
    if precision == "fp8" and on_ranks(1, torch.cuda.get_device_capability, backend="nccl")[0] < (8, 9):
        pytest.skip("needs a GPU with fp8")
    sections = (
        {}
        if name == "dropout"
        else {"model": VARIANTS["llama"] | {"dropout": 0}, "data": short_documents(tmp_path)}
    )
    run(tmp_path / "cpu", **sections)
    train = {"precision": precision, "compile": True, "cuda_graphs": not parallel, "micro_batch": 2}
    fast = merged(
        sections, {"train": train, "parallel": parallel, "fp16": {"initial_scale": 256, "window": 5}}
    )
    assert (
        on_ranks(ranks, _train_and_list_failures, tiny(tmp_path / "gpu", **fast), backend="nccl")
        == [[]] * ranks
    )
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), rel=0.03)


@pytest.mark.parametrize(("ranks", "tensor"), LAYOUTS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_tuned_path_tracks_fp32(reference, tmp_path, ranks, tensor, precision):
    run(tmp_path, ranks, tensor, backend="nccl", train={"precision": precision}, fp16={"initial_scale": 1024})
    assert curve(tmp_path) == pytest.approx(curve(reference), rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("ranks", "tensor", "fast"), [(1, 1, False), (1, 1, True), (4, 2, False)])
def test_a_resume_is_bit_for_bit(tmp_path, precision, ranks, tensor, fast):
    train = {"precision": precision, "exact": precision != "fp32", "compile": fast, "cuda_graphs": fast}
    for name, stop_at in [("whole", None), ("broken", 7), ("broken", None)]:
        run(tmp_path / name, ranks, tensor, backend="nccl", train=train | {"stop_at": stop_at})
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize(("ranks", "tensor"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("name", [*SHARDED, *OFFLOADED])
def test_each_backend_gives_the_cpus_run(reference, tmp_path, ranks, tensor, name):
    sections = {**SHARDED, **OFFLOADED}[name]
    if name == "hsdp":
        sections = {**sections, "fsdp": {"sharding": "hybrid", "shard_size": 1}}
    for stop_at in (7, None):
        run(tmp_path, ranks, tensor, backend="nccl", train={"exact": True, "stop_at": stop_at}, **sections)
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("name", ["fsdp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_each_backend_in_half_precision_with_recomputation(reference, tmp_path, name, precision):
    train = {"precision": precision, "recompute": True, "micro_batch": 3}
    run(tmp_path, backend="nccl", train=train, fp16={"initial_scale": 1024}, **SHARDED[name])
    assert curve(tmp_path) == pytest.approx(curve(reference), rel=0.02)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "parallel",
    [
        {"tensor": 2, "sequence": True},
        {"tensor": 2, "sequence": True, "overlap": True},
        {"tensor": 2, "overlap": True},
        {"context": 2},
        {"context": 2, "context_all_gather": 2},
        {"expert": 2},
        {"pipeline": 2},
        {"pipeline": 2, "interleave": 2},
    ],
    ids=str,
)
def test_each_axis_gives_the_cpus_run(tmp_path, parallel, backend):
    sections = {"model": {"layers": 4, "experts": 4 * ("expert" in parallel)}, "train": {"exact": True}}
    run(tmp_path / "cpu", **sections)
    run(
        tmp_path / "gpu",
        2,
        parallel.get("tensor", 1),
        backend="nccl",
        parallel={**parallel, "backend": backend},
        **sections,
    )
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.parametrize("name", ["sgd", "adafactor", "lion", "lamb", "muon", "adamw_8bit"])
def test_each_optimizer_gives_the_cpus_run(tmp_path, name):
    run(tmp_path / "cpu", optim={"name": name})
    for stop_at in (7, None):
        run(tmp_path / "gpu", backend="nccl", optim={"name": name}, train={"exact": True, "stop_at": stop_at})
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 0.02 if name == "adamw_8bit" else 1e-4)


@pytest.mark.parametrize(("ranks", "tensor"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("name", ["llama", "alibi", "relative", "mbart", "options"])
def test_each_model_gives_the_cpus_run_and_text(tmp_path, name, ranks, tensor):
    sections = {"model": VARIANTS[name]} if name in VARIANTS else toy_pairs(tmp_path)
    sections = merged(sections, MANY_OPTIONS if name == "options" else {})
    run(tmp_path / "cpu", **sections)
    for folder, train in (("exact", {"exact": True}), ("bf16", {"precision": "bf16"})):
        run(tmp_path / folder, ranks, tensor, backend="nccl", **merged(sections, {"train": train}))
    assert_same_run(tmp_path / "exact", tmp_path / "cpu")
    assert curve(tmp_path / "bf16") == pytest.approx(curve(tmp_path / "cpu"), rel=0.05, abs=0.05)
    assert on_ranks(ranks, _text, tmp_path / "cpu", tensor=tensor, backend="nccl")[0] == _text(
        tmp_path / "cpu"
    )


def _text(folder):
    model = megalm.load(folder)
    prompts = ["def", "import re"]
    return (
        model.translate(prompts)
        if model.config.has_encoder
        else model.generate(prompts, max_new_tokens=6, seed=0)
    )


def _train_with_a_wait_in_each_block(config):
    right = MLP.forward
    with mock.patch.object(MLP, "forward", lambda self, x, *rest: right(self, x, *rest) + 0 * x.sum().item()):
        return _train_and_list_failures(config)


def test_a_run_with_attention_dropout_goes_on_after_a_failed_capture(reference, tmp_path):
    config = tiny(tmp_path, train={"precision": "bf16", "cuda_graphs": True})
    ((failure,),) = on_ranks(1, _train_with_a_wait_in_each_block, config, backend="nccl")
    assert "CUDA graphs" in failure
    assert curve(tmp_path) == pytest.approx(curve(reference), rel=0.02)


def test_apex_gives_the_same_run(reference, tmp_path):
    pytest.importorskip("amp_C", reason="needs NVIDIA's apex, built with its CUDA extensions")
    for stop_at in (7, None):
        run(
            tmp_path,
            backend="nccl",
            train={"exact": True, "apex": ["adam", "layer_norm"], "stop_at": stop_at},
        )
    assert_same_run(tmp_path, reference)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_back(reference, tmp_path):
    for backend, stop_at in [("gloo", 6), ("nccl", 13), ("gloo", None)]:
        run(tmp_path, backend=backend, train={"exact": True, "stop_at": stop_at})
    assert_same_run(tmp_path, reference)


def _step_without_a_wait(config):
    seed_generators(0, 0)
    task = CausalLMTask(config, open_corpora(config, load_tokenizer("byte")), device())
    model = build_model(config, device())
    backend = build_backend(config, model, 2, device(), PhaseTimers(device()))
    launch_step(task, backend, task.micro_batches(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, _, norm, _ = launch_step(task, backend, task.micro_batches(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
        task.close()
    return norm.item()


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_step_never_waits_for_the_host(tensor):
    config = tiny("unused", model={"max_positions": 16}, train={"precision": "bf16", "micro_batch": 4})
    assert on_ranks(tensor, _step_without_a_wait, config, tensor=tensor, backend="nccl")[0] > 0


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_rank_check_finds_nothing_on_the_fast_paths(tmp_path, precision, backend):
    if precision == "fp8" and on_ranks(1, torch.cuda.get_device_capability, backend="nccl")[0] < (8, 9):
        pytest.skip("needs a GPU with fp8")
    train = {"precision": precision, "compile": True, "cuda_graphs": backend == "ddp", "micro_batch": 2}
    run(tmp_path, 2, backend="nccl", train=train, guard={"check_every": 1}, parallel={"backend": backend})
    with open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.manifest.state["callbacks"]["RankCheck"] == {"clean_step": 20}


def test_the_zero_bubble_schedule_gives_the_cpus_run(reference, tmp_path):
    run(tmp_path, 4, backend="nccl", parallel={"pipeline": 2, "schedule": "zero_bubble"})
    assert_same_run(tmp_path, reference)
