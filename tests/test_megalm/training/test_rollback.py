import json
import math
import signal
import time

import pytest
import torch

from megalm.config import load_config
from megalm.runtime.errors import RunFailed
from megalm.runtime.restarts import job_start_time
from megalm.training import Callback
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import At, Poison, assert_same_run, curve, failure, rows, run, saved_steps, tensors, tiny

SETTINGS = {"train": {"save_every": 5}, "guard": {"skip_batches": 2}}


def _rollbacks(folder):
    return [json.loads(line) for line in (folder / "rollbacks.jsonl").read_text().splitlines()]


def test_a_non_finite_loss_is_rolled_back_and_a_replay_matches(reference, tmp_path):
    folder = tmp_path / "run"
    assert run(folder, 4, 2, [Poison([9], rank=2)], **SETTINGS).status == "finished"
    (record,) = _rollbacks(folder)
    assert [record[key] for key in ("step", "cause", "back_to", "skip_steps")] == [
        9,
        "the loss is nan",
        5,
        [8, 9],
    ]
    assert [(row["step"], row["loss"] is None) for row in record["rows"][-2:]] == [(8, False), (9, True)]
    assert [row["step"] for row in rows(folder) if "loss" in row] == [*range(1, 8), *range(10, 21)]
    assert curve(folder)[:7] == pytest.approx(curve(reference)[:7], rel=1e-4)
    on_ranks(4, train, load_config(folder / "config.yaml", [f"run.dir={tmp_path / 'replay'}"]))
    assert_same_run(tmp_path / "replay", folder, tolerance=0)


def test_skipped_batches_stay_skipped_when_the_first_command_resumes(tmp_path):
    run(tmp_path / "whole", 1, 1, [Poison([9])], **SETTINGS)
    run(
        tmp_path / "broken",
        1,
        1,
        [Poison([9])],
        guard=SETTINGS["guard"],
        train={"save_every": 5, "stop_at": 12},
    )
    run(tmp_path / "broken", **SETTINGS)
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)
    assert load_config(tmp_path / "broken/config.yaml").train.skip_steps == [8, 9]


def test_before_the_first_checkpoint_a_rollback_starts_anew(tmp_path):
    run(tmp_path, 1, 1, [Poison([3])], **SETTINGS)
    assert _rollbacks(tmp_path)[0]["back_to"] == 0
    assert curve(tmp_path, "skipped") == ["skip_steps"] * 2


@pytest.mark.parametrize("spike", [None, 1.5])
def test_a_spike_is_rolled_back_on_request(tmp_path, spike):
    guard = {"spike": spike, "spike_window": 4, "skip_batches": 1}
    run(tmp_path, 2, 1, [Poison([12], 3.0)], guard=guard, train={"save_every": 5})
    assert (max(curve(tmp_path)) < 7) == (tmp_path / "rollbacks.jsonl").exists() == bool(spike)


def test_a_collapsed_loss_scale_is_rolled_back(tmp_path):
    sections = {
        "train": {"precision": "fp16", "save_every": 5},
        "fp16": {"initial_scale": 4, "hysteresis": 1},
    }
    poison = Poison(range(7, 11), parameter="final_norm.weight")
    run(tmp_path, 2, 1, [poison], guard={"max_overflows": 2}, **sections)
    assert "lowest loss scale" in _rollbacks(tmp_path)[0]["cause"]
    assert set(curve(tmp_path, "loss_scale")) == {4}


@pytest.mark.parametrize("limit", [0, 2])
def test_retries_are_bounded(tmp_path, limit):
    sections = {"train": {"save_every": 5}, "guard": {"max_rollbacks": limit}}
    message = failure(RunFailed, tmp_path, 2, 1, [Poison(range(6, 21))], **sections)
    assert f"diverged at step {6 + limit}: the loss is nan" in message
    assert saved_steps(tmp_path) == [5]


class _Ruin(Callback):
    """Makes the update of a step write `value` into a weight."""

    def __init__(self, step, value):
        self.step, self.value = step, value

    def after_step(self, loop, result):
        if loop.progress.step == self.step and not result.skipped:
            loop.backend.model.final_norm.weight.detach()[:2] = torch.tensor([self.value, -self.value])


@pytest.mark.parametrize(("value", "targets"), [(math.nan, [2]), (3e38, [4, 2])])
def test_a_rollback_finds_the_last_good_checkpoint_when_a_saved_step_did_the_harm(tmp_path, value, targets):
    result = run(tmp_path, 2, 1, [_Ruin(4, value)], train={"save_every": 2}, guard={"skip_batches": 1})
    assert [row["back_to"] for row in _rollbacks(tmp_path)] == targets
    assert (result.status, result.skipped_steps) == ("finished", len(targets))
    assert tensors(tmp_path)["final_norm.weight"].abs().max() < 2
    assert len(list(tmp_path.glob("checkpoints/step_00000004.diverged-*"))) == len(targets) - 1


def test_a_last_step_that_ruins_the_model_is_no_success(tmp_path):
    optim = {"name": "sgd", "lr": 1e30, "warmup_steps": 0, "schedule": "constant"}
    assert "nothing was trained" in failure(RunFailed, tmp_path, train={"steps": 1}, optim=optim)
    assert "valid_loss is nan" in _rollbacks(tmp_path)[0]["cause"]


def _terminate(loop):
    signal.raise_signal(signal.SIGTERM)


def test_a_stop_request_outlives_a_divergence(tmp_path):
    result = run(tmp_path, 2, 1, [At([7], _terminate, rank=1), Poison([8])], **SETTINGS)
    assert (result.status, saved_steps(tmp_path)) == ("interrupted", [5])


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_a_restart_by_the_launcher_does_not_discard_the_optimizer_again(tmp_path, monkeypatch, launcher):
    def job(name, stop_at, started):
        sections = {"train": {"stop_at": stop_at}, "checkpoint": {"skip_loading": ["optimizer", "schedule"]}}
        train(tiny(tmp_path / name, **sections), started=started, console=False)

    for name in ("whole", "restarted"):
        job(name, 2, time.time())
    job("whole", 6, time.time())
    monkeypatch.setenv("TORCHELASTIC_RUN_ID" if launcher == "torchrun" else "SLURM_JOB_ID", "17")
    for attempt, stop_at in enumerate((4, 6)):
        if launcher == "torchrun":
            monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{tmp_path}/attempt_{attempt}/0/error.json")
        elif attempt:
            monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        job("restarted", stop_at, job_start_time())
    assert curve(tmp_path / "whole", "lr")[2:4] == curve(tmp_path / "whole", "lr")[:2]  # A new command does.
    assert_same_run(tmp_path / "restarted", tmp_path / "whole", tolerance=0)
