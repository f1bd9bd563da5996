"""Pipeline schedules as plain lists: the order of each rank's passes, and the order of the messages between them."""

import functools
from collections import deque
from typing import Literal, NamedTuple


class Pass(NamedTuple):
    """One stage's work on one micro-batch.

    If a "weights" pass follows it, a "backward" pass computes only the gradients of the stage's input.
    """

    kind: Literal["forward", "backward", "weights"]
    stage: int
    micro_batch: int

    def source(self, stages: int) -> "Pass | None":
        """The pass of a neighbouring stage whose message this one needs."""
        stage = self.stage - 1 if self.kind == "forward" else self.stage + 1
        return self._replace(stage=stage) if self.kind != "weights" and 0 <= stage < stages else None

    def destination(self, stages: int) -> "Pass | None":
        """The pass of a neighbouring stage that needs this one's message."""
        stage = self.stage + 1 if self.kind == "forward" else self.stage - 1
        return self._replace(stage=stage) if self.kind != "weights" and 0 <= stage < stages else None


class Instruction(NamedTuple):
    """Post the receive for a pass, run the pass, or send its result."""

    verb: Literal["receive", "run", "send"]
    work: Pass


def one_forward_one_backward(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Pass]:
    """The order of 1F1B or, where each rank has several stages, that of Megatron-LM's interleaved 1F1B."""
    own_stages = range(rank, stages, ranks)
    # A rank takes `ranks` micro-batches through one of its stages before it turns to the next stage.
    groups = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    forwards = [Pass("forward", stage, n) for group in groups for stage in own_stages for n in group]
    backwards = [
        Pass("backward", stage, n) for group in groups for stage in reversed(own_stages) for n in group
    ]
    later_ranks = ranks - rank - 1
    warm_up = later_ranks if stages == ranks else 2 * later_ranks + stages - ranks
    order = forwards[:warm_up]
    for number, backward in enumerate(backwards):
        order += [*forwards[warm_up + number : warm_up + number + 1], backward]
    return [work for work in order if work.micro_batch < micro_batches]  # The last group may not be full.


def zero_bubble(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Pass]:
    """1F1B with each backward pass split in two, as in ZB-H1 (Qi et al. 2024).

    A stage sends its input's gradient as soon as it has it. Rank r computes the weights' gradients r backward passes
    later, so they fill the time in which it would wait at the end of the step. That leaves a third of 1F1B's bubble.
    """
    order: list[Pass] = []
    postponed: deque[Pass] = deque()
    for work in one_forward_one_backward(rank, ranks, stages, micro_batches):
        order.append(work)
        if work.kind == "backward" and work.stage > 0:  # Nobody waits for the first stage's input gradient.
            postponed.append(work._replace(kind="weights"))
        if len(postponed) > rank:
            order.append(postponed.popleft())
    return [*order, *postponed]


SCHEDULES = {"1f1b": one_forward_one_backward, "zero_bubble": zero_bubble}


@functools.lru_cache(16)
def instructions(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[Instruction]:
    """A rank's passes, with its receives and sends among them.

    All ranks post their messages in one global order, that in which a simulated step produces them. So they cannot
    deadlock, even under NCCL, where each message waits for those posted before it.
    """
    orders = [SCHEDULES[schedule](own, ranks, stages, micro_batches) for own in range(ranks)]
    finish = finish_times(orders, stages)

    def message_order(producer: Pass | None) -> tuple[int, Pass]:
        assert producer is not None
        return finish[producer], producer

    receivers = [work for work in orders[rank] if work.source(stages)]
    unposted = deque(sorted(receivers, key=lambda work: message_order(work.source(stages))))
    result = []
    for work in orders[rank]:
        while unposted and message_order(unposted[0].source(stages)) < message_order(work):
            result.append(Instruction("receive", unposted.popleft()))
        result.append(Instruction("run", work))
        if work.destination(stages):
            result.append(Instruction("send", work))
    return result


def finish_times(orders: list[list[Pass]], stages: int) -> dict[Pass, int]:
    """When each pass of the ranks' `orders` ends, if a forward pass and each half of a backward pass take 1."""
    split = {work._replace(kind="backward") for order in orders for work in order if work.kind == "weights"}
    finish: dict[Pass, int] = {}
    queues, clocks = [deque(order) for order in orders], [0] * len(orders)
    while any(queues):
        done = len(finish)
        for rank, queue in enumerate(queues):
            while queue and ((source := queue[0].source(stages)) is None or source in finish):
                start = max(clocks[rank], finish[source] if source else 0)
                work = queue.popleft()
                clocks[rank] = finish[work] = start + (
                    2 if work.kind == "backward" and work not in split else 1
                )
        assert len(finish) > done, "The ranks' orders wait for each other."
    return finish
