"""Weights & Biases shows the curves of metrics.jsonl, and can neither end nor hold up a run."""

import json
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest

from megalm.training.callbacks import wandb_writer
from megalm.training.run import train
from tests.jobs import wait_until
from tests.runs import At, Poison, curve, rows, saved_steps, step_folder, tiny
from tests.test_megalm.runtime.test_extras import _sent_to_wandb

wandb = pytest.importorskip("wandb")


def _train(folder, callbacks=(), sections=None, **settings):
    sections = {"wandb": {"project": "test"}, "checkpoint": {"keep_last": 0}, **(sections or {})}
    settings = {"steps": 8, "save_every": 4, "eval_every": 0, **settings}
    return train(tiny(folder, model={"layers": 1}, train=settings, **sections), callbacks=callbacks)


@pytest.fixture
def service(monkeypatch):
    """A stand-in for `wandb.init`. It yields the runs by id, which keep every row, as the real ones do."""
    runs = {}

    def init(id, name, **options):
        run = runs.setdefault(id, mock.Mock(offline=True))
        run.name = name
        return run

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb_writer, "run_at_exit", mock.Mock())
    return runs


def _losses(run):
    return [(call.kwargs["step"], call.args[0].get("loss")) for call in run.log.call_args_list]


def _assert_shows_the_metrics_file(service, folder):
    (current,) = [run for run in service.values() if run.name == folder.name]
    assert _losses(current) == [(row["step"], row.get("loss")) for row in rows(folder)]
    assert all(run is current or run.name == f"{folder.name} (rolled back)" for run in service.values())


def test_rolled_back_rows_are_not_in_the_runs_curves(service, tmp_path):
    _train(tmp_path, [Poison([7])], {"guard": {"skip_batches": 2}})
    assert (tmp_path / "rollbacks.jsonl").exists()
    assert len(service) == 2
    _assert_shows_the_metrics_file(service, tmp_path)


@pytest.mark.parametrize(
    ("changes", "runs"),
    [({}, 1), ({"skip_steps": [6]}, 2), ({"stop_at": 6}, 2)],
    ids=["the same steps", "other steps", "fewer steps"],
)
def test_a_resume_from_an_earlier_checkpoint(service, tmp_path, changes, runs):
    _train(tmp_path, stop_at=7)
    step_folder(tmp_path, 7).rename(tmp_path / "lost")
    _train(tmp_path, **changes)
    assert len(service) == runs
    _assert_shows_the_metrics_file(service, tmp_path)


def test_a_folder_of_the_first_release_goes_on_in_its_run(service, tmp_path):
    _train(tmp_path, stop_at=4)
    (journal,) = tmp_path.glob("wandb/sent-*")
    journal.unlink()
    (run_id,) = service
    (tmp_path / "wandb.json").write_text(json.dumps({"id": run_id, "identity": "", "step": 4}))
    _train(tmp_path)
    assert len(service) == 1
    _assert_shows_the_metrics_file(service, tmp_path)


@pytest.mark.parametrize("fault", ["raises", "hangs"])
@pytest.mark.parametrize("call", ["init", "log", "finish"])
def test_a_fault_costs_one_warning_and_the_next_job_catches_up(service, tmp_path, caplog, call, fault):
    released = threading.Event()

    def misbehave(*args, **options):
        if fault == "hangs":
            released.wait()
        raise ConnectionResetError("Connection lost")

    broken = mock.Mock()
    broken.return_value.offline = True
    (broken if call == "init" else getattr(broken.return_value, call)).side_effect = misbehave
    with mock.patch.object(wandb, "init", broken), mock.patch.object(wandb_writer, "_FINISH_SECONDS", 0.2):
        assert _train(tmp_path, steps=2, stop_at=1).status == "stopped"
        released.set()
        wait_until(lambda: all(thread.name != "wandb" for thread in threading.enumerate()))
    assert saved_steps(tmp_path) == [1]
    assert sum("Weights & Biases" in message for message in caplog.messages) == 1
    _train(tmp_path, steps=2)
    _assert_shows_the_metrics_file(service, tmp_path)


def _services():
    """Those that this process has started."""
    threads = Path("/proc/self/task").glob("*/children")
    children = [pid for path in threads for pid in path.read_text().split()]
    return [int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "wandb-core\n"]


@pytest.mark.slow
def test_sigterm_to_the_job_and_the_real_service(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_writer, "run_at_exit", mock.Mock())

    def preempt(loop):
        wait_until(lambda: list(tmp_path.glob("wandb/sent-*")))
        assert _services()
        for pid in (*_services(), os.getpid()):
            os.kill(pid, signal.SIGTERM)

    assert _train(tmp_path, [At([2], preempt)]).status == "interrupted"
    wandb.teardown()
    assert saved_steps(tmp_path) == [3]
    runs, sent = _sent_to_wandb(tmp_path)
    assert len(runs) == 1
    assert [row["loss"] for row in sent] == curve(tmp_path)
