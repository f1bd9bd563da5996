"""The pipeline's order of passes and messages, simulated under NCCL's strictest rules and run on real ranks."""

from collections import deque
from itertools import accumulate, product
from unittest import mock

import pytest

from megalm.parallel import schedules
from megalm.parallel.schedules import Pass, instructions, one_forward_one_backward
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import assert_same_run, run, tiny


@pytest.mark.parametrize(("ranks", "interleave"), list(product([2, 3, 4, 8], [1, 2, 3])))
def test_no_order_deadlocks_when_each_message_blocks_until_its_peer_posts_it(ranks, interleave):
    stages = ranks * interleave
    for micro_batches in range(1, 2 * ranks + 3):
        queues = [deque(instructions(rank, ranks, stages, micro_batches)) for rank in range(ranks)]
        arrived, done = set(), []
        while any(queues):
            before = sum(map(len, queues))
            for queue in filter(None, queues):
                verb, work = queue[0]
                if verb == "run":
                    assert work in arrived or work.source(stages) is None
                    assert work.kind == "forward" or work._replace(kind="forward") in done
                    done.append(queue.popleft().work)
                elif verb == "send":
                    target = work.destination(stages)
                    if (peer := queues[target.stage % ranks]) and peer[0] == ("receive", target):
                        queue.popleft()
                        arrived.add(peer.popleft().work)
            assert sum(map(len, queues)) < before
        assert sorted(done) == list(product(["backward", "forward"], range(stages), range(micro_batches)))


@pytest.mark.parametrize(
    ("ranks", "interleave", "micro_batches"), [(4, 1, 8), (2, 1, 5), (4, 2, 8), (3, 3, 9)]
)
def test_the_bubble_and_the_activations_in_flight_are_those_of_the_megatron_paper(
    ranks, interleave, micro_batches
):
    stages = ranks * interleave
    orders = [one_forward_one_backward(rank, ranks, stages, micro_batches) for rank in range(ranks)]
    assert max(schedules._finish_times(orders, stages).values()) == 3 * (
        micro_batches * interleave + ranks - 1
    )
    in_flight = max(accumulate(1 if work.kind == "forward" else -1 for work in orders[0]))
    assert in_flight == (ranks if interleave == 1 else stages + ranks - 1)


def _train_with_late_weight_gradients(config):
    def order(*sizes):
        passes = one_forward_one_backward(*sizes)
        return passes + [Pass("weights", *work[1:]) for work in passes if work.kind == "backward"]

    instructions.cache_clear()
    try:
        with mock.patch.object(schedules, "one_forward_one_backward", order):
            train(config)
    finally:
        instructions.cache_clear()


def test_an_order_may_defer_the_weight_gradients(tmp_path):
    run(tmp_path / "one", train={"steps": 4})
    on_ranks(
        2,
        _train_with_late_weight_gradients,
        tiny(tmp_path / "two", train={"steps": 4}, parallel={"pipeline": 2}),
    )
    assert_same_run(tmp_path / "two", tmp_path / "one")
