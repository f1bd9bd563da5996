"""The order in which real ranks start collectives, run matmuls and wait.

In the expected strings, "(" is the start of a collective, ")" is the wait for it, and "m" is a matmul.
"""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import mpu
from fp16 import buckets
from megalm.nn import LayerContext
from megalm.nn.context import RoutingMetadata
from megalm.training import Callback
from megalm.training.run import train
from mpu import collectives, linear_function, weight_gradients
from tests.models import random_model
from tests.ranks import on_ranks
from tests.runs import tiny


class _NotedWork:
    def __init__(self, work, events):
        self._work, self._events = work, events

    def wait(self):
        self._events.append(")")
        self._work.wait()


@contextmanager
def _events():
    """Nothing is replaced: each call is noted and then made."""
    events = []

    def noted_collective(function):
        def start(*args, **options):
            result = function(*args, **options)
            if isinstance(result, list):  # A send and a receive.
                events.append("(")
                return [*result[:-1], _NotedWork(result[-1], events)]
            events.append("(" if result else "()")
            return result and _NotedWork(result, events)

        return start

    def noted_matmul(*args, **options):
        events.append("m")
        return mpu.matmul(*args, **options)

    with ExitStack() as stack:
        owners = [(dist, "all_reduce"), (dist, "batch_isend_irecv"), (dist, "all_to_all_single")]
        for owner, name in [*owners, (collectives, "_all_gather"), (collectives, "_reduce_scatter")]:
            stack.enter_context(mock.patch.object(owner, name, noted_collective(getattr(owner, name))))
        for owner in (linear_function, weight_gradients):
            stack.enter_context(mock.patch.object(owner, "matmul", noted_matmul))
        yield events


def _linear_passes(kind, sequence, fp8, frozen=False):
    torch.manual_seed(0)
    if kind == "column":
        layer = mpu.ColumnParallelLinear(48, 48 * 3, gather_output=False)
    else:
        layer = mpu.RowParallelLinear(48 * 3, 48, input_is_parallel=True)
    is_replicated = kind == "column" and not sequence
    torch.manual_seed(0 if is_replicated else dist.get_rank())
    layer.fp8, x = fp8, torch.randn(2, 24, 48, requires_grad=True)
    results, trained = [], [] if frozen else list(layer.parameters())
    layer.requires_grad_(not frozen)
    for layer.overlap in (False, True):
        with _events() as forward:
            y = layer(x, sequence_parallel=sequence)
        with _events() as backward:
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, *trained])])
    if fp8:  # A last digit in one pass may be rounded to another fp8 number in the next.
        assert all((ours - plain).norm() < 0.01 * plain.norm() for plain, ours in zip(*results, strict=True))
    else:
        assert_close(*results, rtol=1e-4, atol=1e-3)
    return "".join(forward), "".join(backward)


@pytest.mark.parametrize(
    ("kind", "sequence", "forward", "backward"),
    [
        ("column", False, "m", "m(m)"),
        ("column", True, "(m)(m)m", "(m()m)"),
        ("row", False, "m(m(m(m())))", "mm"),
        ("row", True, "m(m)(m)", "(m)(m)mm"),
    ],
)
def test_each_tensor_collective_has_a_matmul_between_its_start_and_its_wait(
    kind, sequence, forward, backward
):
    assert on_ranks(3, _linear_passes, kind, sequence, False, tensor=3) == [(forward, backward)] * 3


@pytest.mark.parametrize(("sequence", "backward"), [(False, "m(m(m(m())))"), (True, "m(m)(m)")])
def test_with_no_weight_gradient_to_hide_behind_a_reduction_runs_beside_its_own_matmul(sequence, backward):
    assert {own for _, own in on_ranks(3, _linear_passes, "column", sequence, False, True, tensor=3)} == {
        backward
    }


@pytest.mark.parametrize("kind", ["column", "row"])
def test_fp8_gives_the_same_results_in_pieces(kind):
    for forward, _ in on_ranks(3, _linear_passes, kind, True, True, tensor=3):
        assert "(m)(m)" in forward


def _moe_passes():
    mpu.initialize_model_parallel(1, expert_size=2)
    layer = random_model(experts=4, top_k=2, expert_hidden=8, shared_experts=1).blocks[0].feed_forward
    layer.shard_experts()
    for parameter in layer.experts.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(parameter)
    for parameter in layer.shared.parameters():  # So that only the shared expert's matmuls are noted.
        parameter.main_grad = torch.zeros_like(parameter)
    x, is_token = torch.randn(2, 10, 32, requires_grad=True), torch.ones(2, 10, dtype=torch.bool)
    with _events() as forward:
        y = layer(x, LayerContext(routing=RoutingMetadata(is_token)))
    with _events() as backward:
        y.sum().backward()
    mpu.destroy_model_parallel()
    return "".join(forward), "".join(backward)


def test_both_expert_all_to_alls_run_beside_the_shared_expert_in_both_passes():
    # The small exchanges of the counts and of the router's weights come first, and do not overlap.
    assert on_ranks(2, _moe_passes) == [("()()(m)(m)", "(mm)(mm)()")] * 2


class _NoteStep(Callback):
    """Notes the matmuls of a step, and the start of each bucket's reduction as "R"."""

    def start(self, loop):
        self._stack = ExitStack()
        self.events = self._stack.enter_context(_events())
        reduce = mpu.start_reduce_scatter

        def noted(*args):
            self.events.append("R")
            return reduce(*args)

        self._stack.enter_context(mock.patch.object(mpu, "start_reduce_scatter", noted))

    def close(self):
        self._stack.close()


def _pipeline_step(config):
    with mock.patch.object(buckets, "bucket_capacity", lambda ranks: 2000):
        train(config, callbacks=[noter := _NoteStep()])
    return re.sub("[()]", "", "".join(noter.events))


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_pipeline_reduces_gradients_beside_its_last_matmuls(tmp_path, schedule):
    config = tiny(
        tmp_path,
        model={"layers": 4},
        train={"steps": 1, "eval_every": 0, "save_every": 0, "micro_batch": 1},
        parallel={"pipeline": 2, "schedule": schedule, "stage_layers": [2, 2]},
    )
    for events in on_ranks(4, _pipeline_step, config):
        before, _, beside = events.partition("R")
        # A stage has 8 linear layers, and each has 3 matmuls for each of 4 micro-batches.
        assert before.count("m") >= 8 * 3 * 3 and beside.count("m") >= 6
        assert events.rstrip("R").count("R") >= events.count("R") / 2
