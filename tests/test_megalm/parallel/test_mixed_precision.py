"""The default backend's working weights and sharded optimizer, Muon's owners, fp8, and ZeRO-3's reduction."""

import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp16 import buckets
from megalm.optim import muon as muon_module
from megalm.optim import owners
from megalm.parallel import zero
from megalm.runtime.errors import RunFailed, UserError
from megalm.training import Callback
from megalm.training.run import train
from tests.cuda_emulation import CudaArgumentRules
from tests.ranks import on_ranks
from tests.runs import SHARDED, assert_same_run, curve, failure, merged, run, step_folder, tensors, tiny

SHORT = {"train": {"steps": 6, "eval_every": 3}}


def _with_small_buckets(config, callbacks=()):
    """Many buckets, and the in-place collectives that NCCL gets."""
    with (
        mock.patch.object(buckets, "bucket_capacity", lambda ranks: 3000),
        mock.patch("mpu.collectives._travels_by_gloo", lambda *_: False),
    ):
        train(config, callbacks=callbacks, console=False)


CUTS = {
    "adamw": (3, {}),
    "adafactor": (3, {"optim": {"name": "adafactor"}}),
    "lamb": (4, {"optim": {"name": "lamb"}, "parallel": {"tensor": 2, "sequence": True}}),
    "muon": (3, {"optim": {"name": "muon"}}),
    "a tied table in a pipeline": (4, {"optim": {"name": "adamw_rms"}, "parallel": {"pipeline": 2}}),
    "experts with replicas": (
        4,
        {"optim": {"name": "muon"}, "model": {"experts": 4}, "parallel": {"expert": 2}},
    ),
    "unsharded": (2, {"parallel": {"shard_optimizer": False}}),
}


@pytest.mark.parametrize(("ranks", "sections"), CUTS.values(), ids=CUTS)
def test_no_cut_of_the_buckets_changes_the_run(tmp_path, ranks, sections):
    run(
        tmp_path / "one",
        **merged(SHORT, {name: keys for name, keys in sections.items() if name != "parallel"}),
    )
    for stop_at in (3, None):
        config = tiny(tmp_path / "cut", **merged(SHORT, sections, {"train": {"stop_at": stop_at}}))
        on_ranks(ranks, _with_small_buckets, config)
    assert_same_run(tmp_path / "cut", tmp_path / "one")


class _Bytes(Callback):
    def after_step(self, loop, result):
        backend, model = loop.backend, loop.backend.model
        held = [*model.parameters(), *(shard.tensor for shard in backend.gradients())]
        held += [shard.tensor for shards in backend.state().shards.values() for shard in shards]
        storages = {own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in held}
        self.per_parameter = (
            sum(loop.world.gather(sum(storages.values()))) / loop.world.size / model.parameter_count
        )
        self.dtypes = {parameter.dtype for parameter in model.parameters()}


def _bytes_per_parameter(config):
    train(config, callbacks=[seen := _Bytes()], console=False)
    return seen.per_parameter, seen.dtypes


@pytest.mark.parametrize(
    ("ranks", "precision", "expected"), [(1, "bf16", 18), (4, "bf16", 9), (4, "fp32", 10)]
)
def test_adamw_in_bf16_takes_6_plus_12_over_n_bytes_a_parameter(tmp_path, ranks, precision, expected):
    sections = {"model": {"hidden": 128, "vocab_size": 512}, "train": {"precision": precision, "steps": 1}}
    found, dtypes = on_ranks(ranks, _bytes_per_parameter, tiny(tmp_path, **sections))[0]
    assert found == pytest.approx(expected, rel=0.02)
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float32}


def _order_of_waits(config):
    events, start = [], buckets.mpu.start_all_gather

    def start_all_gather(flat, group):
        works = start(flat, group)
        return [mock.Mock(wait=lambda: [events.append("wait"), *(work.wait() for work in works)])]

    class Watch(Callback):
        def start(self, loop):
            for number, block in enumerate(loop.backend._model.blocks):
                block.register_forward_hook(lambda *_, number=number: events.append(f"block {number}"))

        def after_step(self, loop, result):
            events.append(f"step {loop.progress.step}")

    with mock.patch.object(buckets.mpu, "start_all_gather", start_all_gather):
        _with_small_buckets(config, [Watch()])
    return events[events.index("step 1") + 1 : events.index("step 2")]


def test_each_block_waits_only_for_its_own_weights(tmp_path):
    config = tiny(tmp_path, model={"layers": 3}, train={"steps": 2, "eval_every": 0})
    events = on_ranks(2, _order_of_waits, config)[0]
    stages = [event for event, before in zip(events, [None, *events], strict=False) if event != before]
    assert stages == ["wait", "block 0", "wait", "block 1", "wait", "block 2"]


class _Edits(Callback):
    """It keeps the model from the start, and edits it as pruning code does."""

    def start(self, loop):
        self.model = loop.backend.model

    def after_step(self, loop, result):
        if loop.progress.step == 2:
            self.model.final_norm.weight.data.fill_(3)
            self.model.blocks[0].attention.output.weight.requires_grad_(False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_callback_may_edit_and_freeze_weights(tmp_path, precision):
    sections = {
        "model": {"train_only": ["norm", "output"]},
        "train": {"precision": precision, "steps": 4, "save_every": 2},
    }
    run(tmp_path, 2, callbacks=[_Edits()], **sections)
    before, after = (tensors(step_folder(tmp_path, step)) for step in (2, 4))
    assert (after["final_norm.weight"] - 3).abs().max() < 0.01
    for block, frozen in enumerate([True, False]):
        name = f"blocks.{block}.attention.output.weight"
        assert torch.equal(before[name], after[name]) == frozen


def test_frozen_weights_keep_all_their_digits_in_bf16(tmp_path):
    for precision in ("fp32", "bf16"):
        sections = {"model": {"train_only": ["norm"]}, "train": {"precision": precision, "steps": 2}}
        run(tmp_path / precision, 2, **sections)
    assert torch.equal(*(tensors(tmp_path / own)["embedding.tokens.weight"] for own in ("fp32", "bf16")))
    assert curve(tmp_path / "bf16") == pytest.approx(curve(tmp_path / "fp32"), rel=2e-3)


def test_8_bit_adamw_is_not_sharded_and_refuses_to_be(tmp_path):
    sections = {"optim": {"name": "adamw_8bit"}}
    assert not tiny(tmp_path, **sections).shards_optimizer
    assert "shard_optimizer" in failure(UserError, tmp_path, parallel={"shard_optimizer": True}, **sections)


def _matrices_orthogonalized(config):
    counts, right = [], muon_module.orthogonalize

    def counting(matrices, dtype):
        counts.extend(
            [len(matrices)] * (matrices.shape[1] <= matrices.shape[2])
        )  # It calls itself to transpose.
        return right(matrices, dtype)

    with (
        mock.patch.object(muon_module, "orthogonalize", counting),
        mock.patch.object(owners, "ROUND_ELEMENTS", 2000),
    ):
        train(config, console=False)
    return sum(counts)


@pytest.mark.parametrize(
    "sections",
    [
        {"parallel": {"tensor": 2}},
        {"parallel": {"tensor": 2, "backend": "fsdp"}},
        SHARDED["hsdp"],
        {"parallel": {"pipeline": 2, "shard_optimizer": False}},
    ],
    ids=["tensor", "fsdp", "hsdp", "pipeline with copies"],
)
def test_muon_orthogonalizes_each_matrix_once_and_shares_the_work(tmp_path, sections):
    muon = merged(SHORT, {"optim": {"name": "muon"}})
    run(tmp_path / "one", **muon)
    counts = on_ranks(4, _matrices_orthogonalized, tiny(tmp_path / "four", **merged(muon, sections)))
    assert counts == [6 * 3] * 4  # 6 steps, and a quarter of 2 layers of 6 matrices.
    assert_same_run(tmp_path / "four", tmp_path / "one")


def _train_within_cudas_rules(config):
    with CudaArgumentRules() as rules:
        train(config, console=False)
    return rules.calls


@pytest.mark.parametrize(
    ("parallel", "experts"),
    [({"tensor": 2, "sequence": True}, 0), ({"backend": "fsdp"}, 0), ({}, 3)],
    ids=str,
)
def test_every_fp8_matmul_of_a_step_keeps_cudas_rules(tmp_path, parallel, experts):
    sections = {"data": {"seq_len": 14}, "train": {"precision": "fp8", "steps": 1, "global_batch": 6}}
    config = tiny(tmp_path, parallel=parallel, model={"experts": experts}, **sections)
    layers = 2 if experts else 4  # Of each block. Routed experts and validation have no fp8.
    assert on_ranks(2, _train_within_cudas_rules, config) == [2 * layers * 3] * 2


@pytest.fixture(scope="module")
def fp8_alone(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("fp8"), train={"precision": "fp8"})
    return folder


def test_fp8_tracks_fp32(reference, fp8_alone):
    assert curve(fp8_alone) == pytest.approx(curve(reference), rel=0.01)
    assert {tensor.dtype for tensor in tensors(fp8_alone).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("tensor", "parallel"),
    [(2, {"sequence": True}), (1, {"backend": "fsdp"}), (1, SHARDED["zero3"]["parallel"])],
    ids=str,
)
def test_layouts_agree_in_fp8_and_resume_bit_for_bit(fp8_alone, tmp_path, tensor, parallel):
    for name, stop_at in [("whole", None), ("broken", 15), ("broken", None)]:
        run(tmp_path / name, 2, tensor, parallel=parallel, train={"precision": "fp8", "stop_at": stop_at})
    assert curve(tmp_path / "whole") == pytest.approx(curve(fp8_alone), rel=5e-3)
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)


def _zero_3_as_with_gpus_on_gloo(config, worked_around):
    """DeepSpeed's own staging through the host, made to take CPU tensors for those of a GPU."""
    import deepspeed.comm.torch  # noqa: F401

    to = torch.Tensor.to

    def copying(self, *args, **kwargs):
        return self.clone() if sys._getframe(1).f_code.co_name == "_stage" else to(self, *args, **kwargs)

    with ExitStack() as stack:
        for owner, name, value in [
            (
                sys.modules["deepspeed.comm.torch"],
                "_needs_cpu_staging",
                lambda x, group=None: torch.is_tensor(x),
            ),
            (torch.Tensor, "to", copying),
            (zero, "_is_staged_on_the_host", lambda *_: worked_around),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        try:
            train(config, console=False)
        except RunFailed as error:
            return str(error)
    return dist.get_backend()


def test_zero_3_sums_gradients_that_are_staged_through_the_host(reference, tmp_path):
    config = tiny(tmp_path, **SHARDED["zero3"])
    assert on_ranks(2, _zero_3_as_with_gpus_on_gloo, config, True) == ["gloo"] * 2
    assert_same_run(tmp_path, reference)


def test_zero_3_stops_on_all_ranks_before_it_applies_a_wrong_sum(tmp_path):
    """If this fails, DeepSpeed has fixed the fault, and the workaround can go."""
    (message,) = set(on_ranks(2, _zero_3_as_with_gpus_on_gloo, tiny(tmp_path, **SHARDED["zero3"]), False))
    assert "from a plain sum over the ranks" in message
    assert curve(tmp_path) == []
