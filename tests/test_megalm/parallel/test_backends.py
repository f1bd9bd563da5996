"""The backend never changes the run."""

import json
import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mpu
from megalm.config import DeepSpeedJson
from megalm.contracts import LocalShard
from megalm.optim import AnnealingLR
from megalm.parallel import DDPBackend, DeepSpeedBackend, FSDPBackend, Recipe
from megalm.parallel.replicas import reduce_gradients_on_arrival
from megalm.parallel.state import blocks_of_run
from megalm.runtime.errors import RunFailed
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.training.run import process_groups
from tests.ranks import on_ranks
from tests.runs import (
    FSDP,
    OFFLOADED,
    SHARDED,
    At,
    Poison,
    assert_same_run,
    by_default,
    by_default_without,
    curve,
    failure,
    rows,
    run,
    tensors,
    tiny,
)

BACKENDS = {"ddp": {}, **SHARDED}
SGD = {"name": "sgd", "lr": 0.3, "momentum": 0.5}
each_backend = pytest.mark.parametrize("sections", BACKENDS.values(), ids=BACKENDS)
_PRECISIONS = {
    "fsdp": ("bf16", "fp16"),
    "hsdp": ("fp32",),
    "zero1": ("bf16", "fp32"),
    "zero2": ("fp16", "fp32"),
    "zero3": ("bf16", "fp16"),
}
_SHARDED_PRECISIONS = by_default_without(
    {f"{own}-{name}": (SHARDED[name], own) for name in SHARDED for own in _PRECISIONS[name]},
    *("fp32-zero1", "fp32-zero2", "fp16-zero3"),
)
each_sharded_in_some_precisions = pytest.mark.parametrize(
    ("sections", "precision"), _SHARDED_PRECISIONS.values(), ids=_SHARDED_PRECISIONS
)


def _ranks(sections, usual=2):
    return 4 if "fsdp" in sections else usual


@pytest.fixture(scope="module")
def sgd_reference(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("sgd"), optim=SGD)
    return folder


_RUNS = by_default_without(
    {
        f"{optimizer}-{tensor}-{name}": (BACKENDS[name], tensor, optimizer)
        for optimizer, tensor in [("adamw", 1), ("sgd", 2)]
        for name in BACKENDS
    },
    *("adamw-1-ddp", "adamw-1-zero1", "adamw-1-zero3", "sgd-2-hsdp"),
)


@pytest.mark.parametrize(("sections", "tensor", "optimizer"), _RUNS.values(), ids=_RUNS)
def test_each_backend_gives_the_one_process_run(
    reference, sgd_reference, tmp_path, sections, tensor, optimizer
):
    """SGD, since Adam hides a gradient that is wrong by a constant factor."""
    ranks = 2 * _ranks(sections) if tensor == 2 else _ranks(sections, 3)
    run(
        tmp_path, ranks, tensor, train={"micro_batch": 2}, optim=SGD if optimizer == "sgd" else {}, **sections
    )
    assert_same_run(tmp_path, sgd_reference if optimizer == "sgd" else reference)
    if optimizer == "sgd":
        assert_close(tensors(tmp_path), tensors(sgd_reference), rtol=1e-4, atol=1e-5)


OPTIONS = {
    "grad_op": {"parallel": FSDP, "fsdp": {"sharding": "grad_op"}},
    "prefetch": {"parallel": FSDP, "fsdp": {"prefetch": 3}},
    "hybrid by host": {"parallel": FSDP, "fsdp": {"sharding": "hybrid"}},
    "fsdp recompute": {"parallel": FSDP, "train": {"recompute": True}},
    "zero3 recompute": {**SHARDED["zero3"], "train": {"recompute": True}},
    "zero2 own recompute": {**SHARDED["zero2"], "deepspeed": {"recompute": True}},
    "zero3 own recompute": {**SHARDED["zero3"], "deepspeed": {"recompute": True}},
    **OFFLOADED,
}
CHOSEN = by_default(
    OPTIONS, "grad_op", "prefetch", "fsdp recompute", "zero3 own recompute", "fsdp offload", "zero2 offload"
)


@pytest.mark.slow
@pytest.mark.parametrize("sections", CHOSEN.values(), ids=CHOSEN)
def test_no_option_changes_the_run(reference, tmp_path, sections):
    for stop_at in (7, None):
        train = {**sections.get("train", {}), "micro_batch": 3, "stop_at": stop_at}
        run(tmp_path, 4, 2, **{**sections, "train": train})
    assert_same_run(tmp_path, reference)


@pytest.mark.slow
def test_a_checkpoint_of_any_backend_resumes_on_any_other(tmp_path):
    """One run passes through every ordered pair of them."""
    names = list(BACKENDS)
    path = [
        name for i, first in enumerate(names) for later in names[i + 1 :] for name in (first, later, first)
    ]
    path = [name for name, last in zip(path, [None, *path], strict=False) if name != last]
    train, optim = {"steps": len(path)}, {"lr": 1e-3}
    for step, name in enumerate(path, start=1):
        layout = (4, 1) if name == "hsdp" else [(1, 1), (4, 2), (3, 1)][step % 3]
        run(tmp_path / "moving", *layout, train={**train, "stop_at": step}, optim=optim, **BACKENDS[name])
    run(tmp_path / "still", train=train, optim=optim)
    assert_same_run(tmp_path / "moving", tmp_path / "still")
    assert_close(
        *(tensors(tmp_path / name, "optimizer") for name in ("moving", "still")), rtol=1e-2, atol=1e-6
    )


@pytest.mark.slow
@each_sharded_in_some_precisions
def test_each_precision_tracks_fp32_and_resumes_bit_for_bit(sgd_reference, tmp_path, sections, precision):
    for name, stop_at in [("whole", 6), ("broken", 3), ("broken", 6)]:
        train = {"precision": precision, "stop_at": stop_at, "micro_batch": 2}
        run(
            tmp_path / name,
            _ranks(sections, 3),
            train=train,
            optim=SGD,
            fp16={"initial_scale": 256},
            **sections,
        )
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)
    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "whole", key) == pytest.approx(curve(sgd_reference, key)[:6], rel=0.02)


def _raise_weights(loop):
    for shard in loop.backend.state().shards["model"]:
        shard.tensor.fill_(2)
    loop.backend.adopt()


@each_backend
def test_weight_decay_spares_norms_and_biases(tmp_path, sections):
    callbacks = [Poison([1, 2], factor=0), At([1], _raise_weights)]
    optim = {"lr": 0.1, "schedule": "constant", "warmup_steps": 0}
    run(tmp_path, _ranks(sections), 1, callbacks, train={"steps": 2}, optim=optim, **sections)
    for name, value in tensors(tmp_path).items():
        assert_close(value, torch.full_like(value, 2 if "norm" in name or "bias" in name else 1.98))


@each_sharded_in_some_precisions
def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, sections, precision):
    train, fp16 = {"steps": 3, "precision": precision}, {"initial_scale": 256, "hysteresis": 1}
    poison = [Poison([2], math.inf, "blocks.0.feed_forward.up.weight", rank=3)]
    for name, stop_at in [("before", 1), ("after", 2)]:
        run(
            tmp_path / name,
            4,
            1 if "fsdp" in sections else 2,
            poison,
            train={**train, "stop_at": stop_at},
            fp16=fp16,
            **sections,
        )
    for section in ("model", "optimizer"):
        assert_close(
            tensors(tmp_path / "after", section), tensors(tmp_path / "before", section), rtol=0, atol=0
        )
    assert rows(tmp_path / "after")[1]["skipped"] == "overflow"


@pytest.mark.parametrize("name", ["fsdp", "zero1", "zero2", "zero3"])
def test_a_skipped_step_leaves_nothing_behind(tmp_path, name):
    for folder, ranks, sections in [("one", 1, {}), ("many", 2, SHARDED[name])]:
        poison = [Poison([2], parameter="final_norm.weight", rank=0)]
        run(tmp_path / folder, ranks, 1, poison, train={"steps": 5, "micro_batch": 2}, **sections)
    assert curve(tmp_path / "many") == pytest.approx(curve(tmp_path / "one"), rel=1e-5)
    assert curve(tmp_path / "many", "skipped") == ["overflow"]


@pytest.mark.parametrize("name", ["fsdp", "zero3"])
def test_a_rollback_builds_the_backend_again_and_names_the_parameter(tmp_path, name):
    poison = [Poison(range(3, 99), parameter="blocks.1.attention.qkv.weight")]
    guard = {"max_rollbacks": 1, "max_overflows": 2}
    message = failure(
        RunFailed, tmp_path, 2, 1, poison, train={"save_every": 2}, guard=guard, **SHARDED[name]
    )
    assert "blocks.1.attention.qkv.weight" in message
    assert "1 rollback(s) did not help" in message


@pytest.mark.parametrize("name", ["fsdp", "zero2"])
def test_steps_without_targets(tmp_path, name):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "p" * 100, "text": "t" * 60}))
    settings = {"data": {"train": str(tmp_path / "a.jsonl"), "split": None}, "train": {"global_batch": 2}}
    run(tmp_path / "one", **settings)
    run(tmp_path / "two", 2, **settings, **SHARDED[name])
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert "no_targets" in curve(tmp_path / "two", "skipped")


def _alter_a_norm(loop):
    for shard in loop.backend.state().shards["model"]:
        if shard.box.name == "final_norm.weight":
            shard.tensor.add_(1e-3)


@pytest.mark.parametrize(("name", "tensor"), [("fsdp", 2), ("hsdp", 1), ("zero3", 2)])
def test_an_altered_copy_is_caught(tmp_path, name, tensor):
    altering = [At([2], _alter_a_norm, rank=1)]
    assert "final_norm.weight" in failure(
        RunFailed, tmp_path, 4, tensor, altering, train={"steps": 2}, **SHARDED[name]
    )


def _norm_of_602_ones(config):
    cpu, model = torch.device("cpu"), nn.Linear(1, 2, bias=False)
    optimizer = lambda local_shards: torch.optim.SGD([held.tensor for held in local_shards])  # noqa: E731
    common = (Recipe(optimizer, lambda own: AnnealingLR(own, 0.1, 0, 1), "bf16"), cpu, PhaseTimers(cpu))
    with process_groups(config, World()):
        if config.parallel.backend == "deepspeed":
            backend = DeepSpeedBackend(model, [], DeepSpeedJson(config).engine_settings(config, 2), *common)
        else:
            fsdp = config.parallel.backend == "fsdp"
            backend = FSDPBackend(model, [], config.fsdp, *common) if fsdp else DDPBackend(model, *common)
        one = torch.ones(1, 1, dtype=torch.bfloat16)
        loss = lambda model, _: model(one)[0, :1].float()  # noqa: E731
        norm = backend.step([{}] * 301, loss, torch.ones(1), torch.tensor(False))[1].item()
        backend.close()
    return norm


@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero1", "zero2", "zero3", "zero2 offload", "zero3 offload"])
def test_bf16_gradients_add_up_in_fp32(name):
    config = tiny("unused", train={"global_batch": 602, "micro_batch": 1}, **{**BACKENDS, **OFFLOADED}[name])
    assert on_ranks(2, _norm_of_602_ones, config) == [602] * 2  # bf16 has no such number.


def _gradient_of_a_copy():
    weight = torch.ones(1, requires_grad=True)
    reduce_gradients_on_arrival(
        [LocalShard("weight", weight, (), copied_over=(mpu.get_model_parallel_group(),))], share=True
    )
    (weight * mpu.get_model_parallel_rank()).sum().backward()
    return weight.grad.item()


def test_copies_get_one_gradient_where_kernels_disagree():
    assert on_ranks(2, _gradient_of_a_copy, tensor=2) == [0.5, 0.5]


def test_blocks_make_up_any_run_of_a_flat_tensor():
    draw = random.Random(0)
    for _ in range(500):
        shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 4))]
        whole = torch.arange(math.prod(shape)).view(shape)
        start, stop = sorted(draw.randint(0, whole.numel()) for _ in range(2))
        boxes = [mpu.Box.whole("w", shape).within(*block) for block in blocks_of_run(shape, start, stop)]
        assert [n for box in boxes for n in box.of_whole(whole).flatten().tolist()] == list(
            range(start, stop)
        )
        assert len(boxes) < 2 * len(shape)
