"""The pipeline's order of passes and messages, simulated under NCCL's strictest rules."""

from collections import deque
from itertools import accumulate, product

import pytest

from megalm.parallel.schedules import (
    SCHEDULES,
    finish_times,
    instructions,
    one_forward_one_backward,
    zero_bubble,
)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("ranks", "interleave"), list(product([2, 3, 4, 8], [1, 2, 3])))
def test_no_order_deadlocks_when_each_message_blocks_until_its_peer_posts_it(schedule, ranks, interleave):
    stages = ranks * interleave
    for micro_batches in range(1, 2 * ranks + 3):
        queues = [deque(instructions(schedule, rank, ranks, stages, micro_batches)) for rank in range(ranks)]
        arrived, done = set(), []
        while any(queues):
            before = sum(map(len, queues))
            for queue in filter(None, queues):
                verb, work = queue[0]
                if verb == "run":
                    assert work in arrived or work.source(stages) is None
                    earlier = {"backward": "forward", "weights": "backward"}.get(work.kind)
                    assert earlier is None or work._replace(kind=earlier) in done
                    done.append(queue.popleft().work)
                elif verb == "send":
                    target = work.destination(stages)
                    if (peer := queues[target.stage % ranks]) and peer[0] == ("receive", target):
                        queue.popleft()
                        arrived.add(peer.popleft().work)
            assert sum(map(len, queues)) < before
        split = range(1, stages) if schedule == "zero_bubble" else []
        assert sorted(done) == [
            *product(["backward", "forward"], range(stages), range(micro_batches)),
            *product(["weights"], split, range(micro_batches)),
        ]


@pytest.mark.parametrize(
    ("ranks", "interleave", "micro_batches"), [(4, 1, 8), (2, 1, 5), (4, 2, 8), (3, 3, 9)]
)
def test_the_bubble_and_the_activations_in_flight_are_those_of_the_megatron_paper(
    ranks, interleave, micro_batches
):
    stages = ranks * interleave
    orders = [one_forward_one_backward(rank, ranks, stages, micro_batches) for rank in range(ranks)]
    assert max(finish_times(orders, stages).values()) == 3 * (micro_batches * interleave + ranks - 1)
    in_flight = max(accumulate(1 if work.kind == "forward" else -1 for work in orders[0]))
    assert in_flight == (ranks if interleave == 1 else stages + ranks - 1)


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 4), (4, 8), (4, 13), (8, 32)])
def test_zero_bubble_idles_a_third_as_long_and_holds_no_more_than_the_first_stage_of_1f1b(
    ranks, micro_batches
):
    orders = [zero_bubble(rank, ranks, ranks, micro_batches) for rank in range(ranks)]
    assert max(finish_times(orders, ranks).values()) == 3 * micro_batches + ranks - 1
    for rank, order in enumerate(orders):
        changes = {"forward": 1, "backward": 0 if rank else -1, "weights": -1}
        assert max(accumulate(changes[work.kind] for work in order)) == ranks
