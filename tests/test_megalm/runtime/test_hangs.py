"""Whom a hang is blamed on, what finding out costs, and how a rank leaves after an error."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megalm.runtime.environment import RankEnvironment
from megalm.runtime.errors import UserError
from megalm.runtime.launch import diagnosis, flight_recorder
from megalm.runtime.launch import rank as rank_module
from megalm.runtime.launch import watchdog as watchdog_module
from megalm.runtime.launch.diagnosis import RankState, collect_answers, stuck_ranks
from megalm.runtime.launch.flight_recorder import Collectives, count_collectives, write_dumps
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.launch.watchdog import Watchdog
from megalm.runtime.signals import handle_stop_signals, interrupt, restore_handlers
from tests.jobs import wait_until
from tests.ranks import on_ranks


@pytest.mark.parametrize(
    ("ranks", "stuck"),
    [
        # Each rank's pipeline stage, and the collectives that it has enqueued, started and completed.
        pytest.param([(0, 90, 0, 10), (0, 10, 0, 10), (0, 70, 0, 14), (0, 70, 0, 14)], [1], id="a host"),
        pytest.param([(0, 90, 11, 10), (0, 90, 10, 10), (0, 20, 15, 14), (0, 20, 15, 14)], [1], id="a GPU"),
        pytest.param([(0, 90, 0, 10), (0, 95, 0, 10), (0, 20, 0, 14), (0, 20, 0, 14)], [0, 1], id="untimed"),
        pytest.param([(0, 9, 0, 5), (1, 40, 0, 40), (2, 8, 0, 7)], [1], id="a pipeline stage"),
    ],
)
def test_work_that_is_only_enqueued_is_no_progress(ranks, stuck):
    states = {rank: RankState(stage, Collectives(*counts)) for rank, (stage, *counts) in enumerate(ranks)}
    assert stuck_ranks(states) == stuck


def _leave_one_in_flight(folder):
    def unfinished():
        counts = count_collectives()
        return counts.enqueued - counts.completed

    of_earlier_tests = unfinished()  # The recorder lasts as long as the process.
    dist.barrier()
    wait_until(lambda: unfinished() <= of_earlier_tests, 10)
    before = count_collectives()
    if dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        waiting = count_collectives()
        write_dumps(folder, 0)
        (folder / "counted").touch()
        work.wait()
        return waiting.enqueued - before.enqueued, waiting.completed - before.completed
    wait_until((folder / "counted").exists, 10)
    dist.all_reduce(torch.ones(1))
    return None


def test_torchs_recorder_tells_enqueued_from_completed(tmp_path):
    assert tuple(on_ranks(2, _leave_one_in_flight, tmp_path)[0]) == (1, 0)
    assert b"all_reduce" in (tmp_path / "gloo_trace_rank_0").read_bytes()
    assert "_leave_one_in_flight" in (tmp_path / "stacks_rank_0.txt").read_text()


def _unfinished_after_overlapping_collectives():
    def unfinished():
        counts = count_collectives()
        return counts.enqueued - counts.completed

    of_earlier_tests, large, small = unfinished(), torch.zeros(2**21), torch.zeros(1)
    for _ in range(3):
        for work in [dist.all_reduce(values, async_op=True) for values in (large, small)]:
            work.wait()
        wait_until(lambda: unfinished() <= of_earlier_tests, 5)
    return True


def test_a_rank_whose_collectives_finished_out_of_order_waits_for_nobody():
    assert all(on_ranks(2, _unfinished_after_overlapping_collectives))


def test_nccls_recorder_is_read_and_dumped(tmp_path):
    """The stand-in gives what FlightRecorderDetail.hpp writes for both backends."""
    counts = {"enqueued": "9", "started": "-1", "completed": "4"}
    status = {"0": {f"last_{state}_collective": count for state, count in counts.items()}}
    c10d = mock.Mock(spec=["_dump_nccl_trace", "_dump_nccl_trace_json"])
    c10d._dump_nccl_trace.return_value = b"trace"
    c10d._dump_nccl_trace_json.return_value = json.dumps({"pg_status": status}).encode()
    with mock.patch.object(flight_recorder, "c10d", c10d):
        assert count_collectives() == Collectives(enqueued=9, started=0, completed=4)
        write_dumps(tmp_path, 3)
    assert (tmp_path / "nccl_trace_rank_3").read_bytes() == b"trace"


@pytest.mark.parametrize("size", [8, 64])
def test_a_diagnosis_makes_a_few_store_calls_for_each_rank(tmp_path, monkeypatch, size):
    store, calls = dist.HashStore(), []

    class Counting:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(store, name)

    def collect_when_all_have_answered(status_store):
        wait_until(lambda: len(StatusStore(store, 0).answers()) == size - 1)
        return collect_answers(status_store)

    monkeypatch.setattr(Watchdog, "_watch", lambda self: None)
    monkeypatch.setattr(diagnosis, "collect_answers", collect_when_all_have_answered)
    monkeypatch.setattr(diagnosis, "_ANSWER_SECONDS", 0.0)
    monkeypatch.setattr(diagnosis, "write_dumps", mock.Mock())
    status_store = StatusStore(Counting(), 0)
    watchdogs = [Watchdog(status_store, rank, size, hosts_store=False) for rank in range(size - 1)]

    def notice(watchdog):
        watchdog.set_hang_timeout(1, str(tmp_path))
        status_store.claim(watchdog.explain_hang())

    with ThreadPoolExecutor(size) as pool:  # All ranks notice at once, but the last, which is dead.
        list(pool.map(notice, watchdogs))
    message = status_store.failure().message
    assert f"Rank {size - 1} (never seen) stopped answering" in message
    assert f"{size - 1} rank(s) are in {tmp_path}/hang-" in message
    assert len(calls) < 40 * size


def test_a_message_is_printed_though_the_store_blocks(monkeypatch, capsys):
    monkeypatch.setattr(Watchdog, "_watch", lambda self: None)
    monkeypatch.setattr(watchdog_module, "_STORE_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(os, "_exit", exit_ := mock.Mock())
    status_store = mock.Mock(**{"claim.side_effect": lambda _: wait_until(lambda: exit_.called, 10)})
    status_store.failure.return_value = None
    Watchdog(status_store, 1, 2, hosts_store=False).end(Failure(2, "The file is bad."))
    assert capsys.readouterr().err == "megalm: The file is bad.\n"
    exit_.assert_called_with(2)


@pytest.mark.parametrize("error", [None, UserError("The file is bad.")])
def test_a_rank_that_knows_its_status_ignores_the_launchers_sigterm(monkeypatch, error):
    monkeypatch.setattr(rank_module, "rank_environment", lambda: RankEnvironment(rank=1, size=2))
    monkeypatch.setattr(rank_module, "connect", lambda place: (mock.Mock(), False))
    for name in ("StatusStore", "Watchdog", "_join", "skip_in_collections", "dist"):
        monkeypatch.setattr(rank_module, name, mock.Mock())
    handlers = handle_stop_signals(interrupt)
    rank_module.Watchdog.return_value.end.side_effect = SystemExit
    with suppress(SystemExit):
        rank_module.run_as_rank(mock.Mock(side_effect=error))
    after = signal.getsignal(signal.SIGTERM)
    restore_handlers(handlers)
    assert after == signal.SIG_IGN


def test_a_failed_script_does_not_wait_to_destroy_its_groups(monkeypatch):
    monkeypatch.setattr(rank_module, "dist", fake := mock.Mock(**{"get_world_size.return_value": 2}))
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    monkeypatch.setattr(os, "_exit", exit_ := mock.Mock(side_effect=SystemExit))
    with suppress(SystemExit):
        rank_module._leave_job()
    exit_.assert_called_once_with(1)
    fake.destroy_process_group.assert_not_called()


def test_an_exit_handler_that_hangs_does_not_hold_the_exit():
    script = "import time, megalm.runtime.signals as s; s.run_at_exit(lambda: time.sleep(600), timeout=0.1); exit(75)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 75
