"""The World's calls give the right answers, and what a rank spends on them and on the store does not grow."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from megalm.runtime.launch import diagnosis
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.launch.watchdog import Watchdog
from megalm.runtime.tree import Tree, count_passes
from megalm.runtime.world import World
from tests.jobs import Job, free_port, wait_until
from tests.ranks import on_ranks


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 1000, 4096])
def test_the_tree_reaches_each_rank_once_and_in_order_by_few_children(size):
    trees = [Tree(None, rank, size) for rank in range(size)]

    def ranks_below(tree):
        found = [tree.rank]
        for subtree in tree.subtrees:
            assert trees[subtree.start].parent == tree.rank
            assert ranks_below(trees[subtree.start]) == list(subtree)
            found += subtree
        return found

    assert ranks_below(trees[0]) == list(range(size))
    assert max(len(tree.subtrees) for tree in trees) == math.ceil(math.log2(size))


def _sockets():
    return {(own.laddr, own.raddr) for own in psutil.Process().net_connections() if own.raddr}


def _answers():
    before = _sockets()
    with closing(World()) as world:
        rank = world.rank
        return {
            "gather": world.gather("é" * rank),
            "find": [world.find(None), world.find(rank if rank > 1 else None), world.find(rank)],
            "any": [world.any(False), world.any(rank == 3)],
            "sum": world.sum({"ranks": rank, **({"odd": 0.5} if rank % 2 else {})}),
            "union": world.union([9 - rank // 2, 9]),
            "place": tuple(world.place_among(["host", rank == 1])),
            "sockets": len(_sockets() - before),
            "variable": os.getenv("TORCH_GLOO_LAZY_INIT"),
        }


def test_each_call_of_a_world_over_one_socket_for_each_edge_of_the_tree():
    answers = on_ranks(4, _answers)
    assert [own.pop("place") for own in answers] == [(0, 3, 3), (0, 1, 3), (1, 3, 3), (2, 3, 3)]
    assert [own.pop("sockets") for own in answers] == [2, 1, 2, 1]
    expected = {
        "gather": ["", "é", "éé", "ééé"],
        "find": [None, 2, 0],
        "any": [False, True],
        "sum": {"ranks": 6, "odd": 1.0},
        "union": [8, 9],
        "variable": None,
    }
    assert answers == [expected] * 4


def test_a_world_of_one_rank_gives_the_same_kinds_of_answer():
    answers = _answers()
    assert (answers["find"], answers["sum"], answers["place"]) == ([None, None, 0], {"ranks": 0}, (0, 1, 1))


class _CountingStore:
    def __init__(self, store):
        self._store, self.requests, self.bytes_read = store, [], 0

    def __getattr__(self, name):
        def request(*arguments):
            self.requests.append(name)
            reply = getattr(self._store, name)(*arguments)
            self.bytes_read += len(reply) if isinstance(reply, bytes) else 0
            return reply

        return request


def _watch_one_beat(store, size):
    """Run a watchdog's loop once, in this thread. Returns its store, and the failure that it would end for."""
    counting, ended = _CountingStore(store), []
    with mock.patch.object(Watchdog, "_watch"):
        watchdog = Watchdog(StatusStore(counting, 0), 5, size, hosts_store=False)
    watchdog.stop()
    watchdog.world = World(alone=True)
    with mock.patch.object(watchdog, "end", side_effect=lambda own: ended.append(watchdog._agree_on(own))):
        watchdog._watch()
    return counting, ended


def test_a_heartbeat_is_one_request():
    counting, ended = _watch_one_beat(dist.HashStore(), 4096)
    # The first two post the rank's location and its arrival.
    assert (counting.requests, ended) == (["set", "add", "add"], [])


def _cost_of_a_diagnosis(size):
    """For a rank that answers the roll call and reads the verdict, which blames the upper half of the job."""
    store = dist.HashStore()
    others = StatusStore(store, 0)
    others.call_roll(dump_folder=None)
    for rank in range(size // 2):
        others.answer(rank, {"of another rank": True})
    verdict = Failure(1, "They stopped answering.", crashed=True, ranks=tuple(range(size // 2, size)))
    others.claim(verdict)
    others.confirm_report()
    counting, ended = _watch_one_beat(store, size)
    assert ended == [verdict]
    assert others.answers()[5]["pipeline_stage"] == 0
    return counting


def test_a_ranks_requests_in_a_diagnosis_are_the_same_at_16_and_at_4096():
    small, large = _cost_of_a_diagnosis(16), _cost_of_a_diagnosis(4096)
    assert large.requests == small.requests
    assert large.bytes_read < 1.1 * small.bytes_read


def test_an_alarm_leaves_the_progress_and_the_blamed_ranks_as_they_are():
    status_store = StatusStore(dist.HashStore(), 0)
    assert status_store.heartbeat(made_progress=True) == (1, False)
    status_store.claim(failure := Failure(1, "Stuck.", ranks=(7, 1, 2, 3, 9)))
    assert status_store.heartbeat(made_progress=True) == (2, True)
    assert (status_store.progress(), status_store.failure()) == (2, failure)


def _state_while_rank_0_waits_for_rank_1(folder):
    def answer():
        status_store = StatusStore(dist.HashStore(), 0)
        diagnosis.answer_roll_call(status_store, 0)
        counts = status_store.answers()[0]["collectives"]
        return counts["enqueued"] - counts["completed"]

    with closing(World()) as world, ThreadPoolExecutor(1) as thread:
        of_earlier_tests, (begun, _) = answer(), count_passes()
        if world.rank == 1:
            wait_until((folder / "answered").exists, 10)
            return world.barrier()
        barrier = thread.submit(world.barrier)
        wait_until(lambda: count_passes()[0] > begun, 10)
        waiting = answer()
        (folder / "answered").touch()
        barrier.result()
        return waiting - of_earlier_tests, answer() - of_earlier_tests


def test_a_rank_that_waits_in_a_world_says_so_in_the_roll_call(tmp_path):
    assert on_ranks(2, _state_while_rank_0_waits_for_rank_1, tmp_path)[0] == (1, 0)


_DIES = """
import os, sys, time
from megalm.runtime.launch import rank, watchdog


def die(*arguments):
    time.sleep(1)  # Its watchdog's thread reports that it has arrived.
    os._exit(9)


def work(world, set_hang_timeout):
    die() if world.rank == 2 else world.barrier()


if sys.argv[1] == "before its first message":
    watchdog._JOIN_SECONDS = 2
    if os.environ["RANK"] == "2":
        rank.World = die
sys.exit(rank.run_as_rank(work))
"""


@pytest.mark.parametrize("when", ["before its first message", "at work"])
def test_without_a_launcher_the_others_name_a_dead_rank_inside_the_tree(tmp_path, when):
    """Rank 2 stands between ranks 0 and 3, and rank 1 has no connection to it."""
    script = tmp_path / "dies.py"
    script.write_text(_DIES)
    shared = {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(
                Job(tmp_path, sys.executable, script, when, cwd=tmp_path, env={**shared, "RANK": rank})
            )
            for rank in "0123"
        ]
        assert [job.wait(60) for job in jobs] == [1, 1, 9, 1]
    (message,) = [line for job in jobs for line in job.log.splitlines() if line.startswith("megalm: ")]
    assert message.startswith("megalm: Rank 2 (process ") and "stopped answering" in message
