"""Ranks with planted faults are named, and sound ones never are."""

import json
import logging
import math
import os
import random
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import mpu
from megalm.convert import export_model
from megalm.nn.mlp import MLP
from megalm.runtime.errors import RunFailed
from megalm.training import Callback
from megalm.training.rank_check.sketches import Limits, elect, sketch
from megalm.training.run import train
from tests.cuda_emulation import DeterministicCudaRules
from tests.ranks import on_ranks
from tests.runs import (
    SHARDED,
    Poison,
    assert_same_run,
    by_default,
    curve,
    merged,
    rows,
    run,
    saved_steps,
    short_documents,
    step_folder,
    tiny,
    toy_pairs,
    traced_only,
)
from tests.s3 import s3  # noqa: F401

OFTEN = {
    "train": {"steps": 8, "save_every": 1, "eval_every": 0},
    "guard": {"check_every": 4},
    "checkpoint": {"keep_last": 1, "keep_best": False},
}


class Fault(Callback):
    """Spoils what one rank's MLPs compute, in the steps from `first` to `last`, and only in the first `attempts`.

    Without `passes`, every forward pass is spoiled. Otherwise those with these numbers are, counted in each step.
    """

    def __init__(self, rank, spoil, first=5, last=math.inf, attempts=math.inf, passes=None):
        self.rank, self.spoil, self.first, self.last = rank, spoil, first, last
        self.attempts, self.passes, self.step = attempts, passes, 0

    def start(self, loop):
        self.attempts -= 1
        micro_batches, loss_sums = loop.task.micro_batches, loop.task.loss_sums

        def begin_step(step):
            self.step, self.number = step, 0
            return micro_batches(step)

        def begin_pass(model, batch):
            self.number += 1
            return loss_sums(model, batch)

        loop.task.micro_batches, loop.task.loss_sums = begin_step, begin_pass
        for module in loop.backend.model.modules():
            if isinstance(module, MLP):
                module.up.register_forward_hook(lambda _, __, y: self.spoil(y) if self.is_active() else y)

    def is_active(self):
        is_due = self.first <= self.step <= self.last and self.attempts >= 0
        return (
            is_due
            and torch.distributed.get_rank() == self.rank
            and self.number in (self.passes or [self.number])
        )


def one_huge_element(y):
    """As a flipped bit of the exponent gives."""
    return y + 100 * (torch.arange(y.numel()) == 77).view_as(y)


def noise(y):
    return y * (1 + torch.rand(y.shape, generator=torch.Generator().manual_seed(time.time_ns()))).to(y.dtype)


def wrong_gradient(y):
    return 3 * y - 2 * y.detach()


def delay(y):
    time.sleep(0.05)
    return y


def _train(config, callbacks, wrong_matmuls, environment):
    """Return the job's warnings, and its error if it fails."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        logging.getLogger("megalm").addHandler(handler)
        stack.callback(logging.getLogger("megalm").removeHandler, handler)
        if wrong_matmuls:
            matmul, (fault,) = mpu.matmul, callbacks
            spoiled = lambda *operands: matmul(*operands) + fault.is_active()  # noqa: E731
            stack.enter_context(mock.patch("megalm.training.rank_check.known_matmul.mpu", matmul=spoiled))
        if config.train.compile is True:
            stack.enter_context(traced_only())
        try:
            train(config, callbacks=callbacks)
        except RunFailed as error:
            return messages, str(error)
    return messages, None


def _job(folder, ranks, *layers, callbacks=(), wrong_matmuls=False):
    config, of_s3 = (
        tiny(folder, **merged(OFTEN, *layers)),
        {k: v for k, v in os.environ.items() if "AWS_" in k},
    )
    results = on_ranks(ranks, _train, config, callbacks, wrong_matmuls, of_s3 | {"NO_PROXY": "127.0.0.1"})
    (error,) = {error for _, error in results}
    return "\n".join(results[0][0]), error


def _rollbacks(folder):
    path = folder / "rollbacks.jsonl"
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [(record["step"], record["back_to"], record["skip_steps"]) for record in records]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("unbroken"), **OFTEN)
    return folder


BF16 = {"train": {"precision": "bf16"}}
PIPELINE = {"parallel": {"pipeline": 2, "schedule": "zero_bubble"}}
FAULTS = {
    "three replicas outvote one": (3, {}, Fault(1, one_huge_element), "rank 1 on"),
    "the first replica": (3, BF16, Fault(0, wrong_gradient), "rank 0 on"),
    "of two, the one that cannot repeat itself": (2, SHARDED["fsdp"], Fault(1, noise), "rank 1 on"),
    "of two, either": (2, SHARDED["zero2"], Fault(1, wrong_gradient), "one of the ranks 0, 1 on"),
    "the first stage": (4, PIPELINE, Fault(1, noise), "rank 1 on"),
    "the last stage": (4, PIPELINE, Fault(2, noise), "rank 2 on"),
    "a tensor group": (4, {"parallel": {"tensor": 2}}, Fault(3, noise), "one of the ranks 2, 3 on"),
}


CHOSEN = by_default(FAULTS, *list(FAULTS)[1:5], "a tensor group")


@pytest.mark.parametrize(("ranks", "sections", "fault", "named"), CHOSEN.values(), ids=CHOSEN)
def test_a_rank_that_stays_wrong_is_named_and_its_work_is_undone(tmp_path, ranks, sections, fault, named):
    # On a CPU the fault would also make a tensor group's norms drift apart, which a save notices first.
    saving = {"train": {"save_every": 4 if "tensor" in sections.get("parallel", {}) else 1}}
    log, error = _job(tmp_path, ranks, sections, saving, callbacks=[fault])
    assert f"At step 8, {named}" in log and "Rolling back to step 4" in log
    assert f"At step 5, {named}" in error and "go on from step 4" in error
    assert saved_steps(tmp_path) == [4]
    assert _rollbacks(tmp_path) == [(8, 4, []), (5, 4, [])]


def test_a_ranks_own_matmul_tells_it_from_the_rest_of_its_replica(tmp_path, unbroken):
    sections = {"parallel": {"tensor": 2}, "train": {"save_every": 4}}
    _, error = _job(tmp_path, 4, sections, callbacks=[Fault(3, noise)], wrong_matmuls=True)
    assert "At step 5, rank 3 on" in error
    run(tmp_path, **OFTEN)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_after_a_passing_fault_the_run_is_the_unbroken_one(request, tmp_path, unbroken, remote):
    server = request.getfixturevalue("s3") if remote else None
    store = {"checkpoint": {"remote": f"{server.new_bucket()}/run"}} if remote else {}
    folder, fault = tmp_path / "run", Fault(1, one_huge_element, first=6, attempts=1)
    _job(folder, 3, store, {"train": {"stop_at": 7}}, callbacks=[fault])
    assert {4, 7} <= set(saved_steps(folder))  # Although keep_last is 1.
    if remote:  # A new disk gets the old checkpoint too.
        folder = tmp_path / "elsewhere"
    log, error = _job(folder, 3, store, callbacks=[fault])
    assert error is None and "At step 8, rank 1 on" in log
    assert len(list((folder / "checkpoints").glob("step_00000007.suspect-*"))) == 1
    assert_same_run(folder, unbroken)
    assert remote or saved_steps(folder) == [8]  # One that is being uploaded is not pruned yet.


def test_a_branch_that_has_no_clean_checkpoint_goes_back_to_its_parents_step(tmp_path):
    run(tmp_path / "parent", **merged(OFTEN, {"train": {"stop_at": 5}}))
    branch = {"run": {"resume_from": str(tmp_path / "parent")}}
    _, error = _job(tmp_path / "branch", 2, branch, callbacks=[Fault(1, noise)])
    assert "go on from step 5" in error and _rollbacks(tmp_path / "branch") == [(8, 5, []), (6, 5, [])]


def test_one_wrong_pass_is_a_warning_and_a_second_is_a_rollback(tmp_path):
    fault = Fault(1, noise, first=4, attempts=1, passes=[2])  # The first pass of each check.
    log, error = _job(tmp_path, 2, {"guard": {"check_every": 2}}, callbacks=[fault])
    assert error is None and "At step 4, rank 1 on" in log and "If it does so again" in log
    assert _rollbacks(tmp_path) == [(6, 2, [])]


def _nan(y):
    return y * math.nan


def test_a_divergence_that_a_rank_has_caused_costs_no_batches(tmp_path, unbroken):
    log, error = _job(tmp_path, 2, callbacks=[Fault(1, _nan, first=6, attempts=1)])
    assert error is None and "At step 6, rank 1 on" in log
    assert_same_run(tmp_path, unbroken)


def test_a_rank_that_was_wrong_before_a_rollback_is_still_under_suspicion(tmp_path):
    # The step's own pass diverges, and of the four tries of the check that follows, one is wrong.
    log, error = _job(tmp_path, 2, callbacks=[Fault(1, _nan, first=6, last=7, attempts=2, passes=[1, 2])])
    assert error is None and "If it does so again" in log and "keeps computing wrongly" in log
    assert _rollbacks(tmp_path) == [(6, 5, [6]), (7, 4, [])]


@pytest.mark.parametrize("first_fault", [5, 1])
def test_suspect_weights_are_neither_the_best_nor_deployed(tmp_path, first_fault):
    folder, deployed = tmp_path / "run", tmp_path / "model"
    sections = {"train": {"eval_every": 1}, "checkpoint": {"keep_best": True, "deploy": str(deployed)}}
    _, error = _job(folder, 2, sections, callbacks=[Fault(1, noise, first=first_fault)])
    assert f"go on from step {first_fault - 1}" in error
    if first_fault == 1:
        assert not os.path.lexists(folder / "best") and not list(deployed.glob("*.safetensors"))
    else:
        assert (folder / "best").resolve() == step_folder(folder, 4)
        export_model(step_folder(folder, 4), tmp_path / "expected")
        assert (deployed / "model.safetensors").read_bytes() == (
            tmp_path / "expected/model.safetensors"
        ).read_bytes()


def test_a_spike_brings_a_check_forward_once_in_an_interval(tmp_path):
    sections = {"train": {"steps": 26, "save_every": 0}, "guard": {"check_every": 500}}
    _job(tmp_path, 2, sections, {"train": {"stop_at": 15}})  # The recent losses outlast a resume.
    log, error = _job(tmp_path, 2, sections, callbacks=[Poison([22, 24], 2.0)])
    assert error is None and "wrongly" not in log
    assert [row["step"] for row in rows(tmp_path) if "time_ms/rank_check" in row] == [23]


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_slow_rank_is_named_once(tmp_path, backend):
    sections = {"parallel": {"backend": backend}, "train": {"steps": 3}, "guard": {"check_every": 1}}
    log, error = _job(tmp_path, 2, sections, callbacks=[Fault(1, delay, first=2)])
    (line,) = [line for line in log.splitlines() if "rank 1 on" in line and "its layers take" in line]
    assert error is None and "is slow" in line and "wrongly" not in log


EXPERTS = {"model": {"experts": 4, "expert_hidden": 16, "shared_experts": 1, "balance_bias": True}}
SOUND = {
    "compiled, with documents": (2, {"train": {"compile": True, "recompute": True}}),
    "experts": (4, merged(EXPERTS, {"parallel": {"expert": 2, "context": 2}, "optim": {"name": "muon"}})),
    "pipeline under FSDP": (4, {"parallel": {"pipeline": 2, "backend": "fsdp"}}),
    "mBART": (2, {}),
    "Transformer-XL": (2, {"model": {"arch": "transformer_xl"}}),
    "ZeRO-3": (2, SHARDED["zero3"]),
    "one replica": (2, {"parallel": {"tensor": 2}}),
    "compiled experts": (2, merged(EXPERTS, {"parallel": {"expert": 2}, "train": {"compile": True}})),
    "fp16": (2, {"train": {"precision": "fp16"}}),
    "fp8": (4, {"train": {"precision": "fp8"}, "parallel": {"tensor": 2, "sequence": True}}),
    "experts under FSDP": (4, merged(EXPERTS, {"parallel": {"expert": 2, "backend": "fsdp"}})),
}


@pytest.mark.parametrize("name", by_default(SOUND, *list(SOUND)[:6]))
def test_a_check_of_sound_ranks_in_bf16_finds_nothing_and_changes_no_bit(tmp_path, name):
    ranks, sections = SOUND[name]
    data = {"data": short_documents(tmp_path)} if "documents" in name else {}
    data = toy_pairs(tmp_path) if name == "mBART" else data
    layers = data, BF16, {"train": {"steps": 3, "save_every": 3, "eval_every": 0}}, sections
    log, error = _job(tmp_path / "checked", ranks, *layers, {"guard": {"check_every": 1}})
    assert error is None and "wrongly" not in log and "no result" not in log
    assert len(curve(tmp_path / "checked", "time_ms/rank_check")) == 2
    _job(tmp_path / "unchecked", ranks, *layers, {"guard": {"check_every": 0}})
    assert_same_run(tmp_path / "checked", tmp_path / "unchecked", tolerance=0)


def _train_deterministically(config, callbacks):
    with DeterministicCudaRules():
        train(config, callbacks=callbacks)


def test_a_check_uses_no_operator_that_an_exact_job_refuses_on_a_gpu(tmp_path):
    config = tiny(tmp_path, **merged(OFTEN, {"train": {"steps": 1}, "guard": {"check_every": 1}}))
    on_ranks(2, _train_deterministically, config, [Fault(1, noise, first=1, passes=[2])])


def other_rounding(y):
    """Moves two thirds of the elements to a neighbouring bf16 number, which is more than another kernel would."""
    steps = torch.randint(-1, 2, y.shape, generator=torch.Generator().manual_seed(time.time_ns()))
    return y + (y.detach().view(torch.int16).add(steps.short()).view(y.dtype).nan_to_num() - y.detach())


def test_a_rank_that_rounds_differently_in_bf16_is_no_alarm(tmp_path):
    sections = {"model": {"layers": 6}, "train": {"steps": 20, "save_every": 0}, "guard": {"check_every": 1}}
    log, error = _job(tmp_path, 2, BF16, sections, callbacks=[Fault(1, other_rounding, first=1)])
    assert error is None and "wrongly" not in log and "no result" not in log


def test_the_distance_of_sketches_is_about_that_of_their_tensors():
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(200):
        shape = [draw.randint(1, 40) for _ in range(draw.randint(0, 3))]
        values, noisy = torch.randn(2, *shape, generator=generator)
        one_element = (torch.arange(values.numel()) == draw.randrange(values.numel())).view(shape).float()
        for change in (noisy, one_element, torch.ones(shape)):
            gap = (sketch(values + change) - sketch(values))[:-1].norm()
            assert 0.2 < gap / change.norm() < 2.5
        assert sketch(values)[-1] == pytest.approx(float(values.norm()), rel=1e-5)


def test_a_large_tensor_is_sketched_in_chunks():
    values = torch.randn(50, 12, generator=torch.Generator().manual_seed(0)).bfloat16()
    with mock.patch("megalm.training.rank_check.sketches._ELEMENTS_AT_ONCE", 100):
        in_chunks = sketch(values)
    torch.testing.assert_close(in_chunks, sketch(values))


@pytest.mark.parametrize(("replicas", "agreeing", "results"), [(16, 1, 0), (16, 7, 0), (16, 8, 1), (2, 1, 1)])
def test_a_few_replicas_that_agree_do_not_outvote_the_rest(replicas, agreeing, results):
    votes = torch.randn(replicas, 4, 1, 65, generator=torch.Generator().manual_seed(0)).abs()
    votes[:agreeing] = 1.0
    assert len(elect(votes, Limits(torch.tensor([0.1]), torch.zeros(1)))) == results
