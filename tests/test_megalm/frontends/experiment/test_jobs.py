"""The command, with real kills and real failures to allocate."""

import json
import sys

import pytest
import torch

from megalm.nn import Block
from megalm.runtime.errors import RunFailed
from megalm.training.run import train
from tests import jobs
from tests.experiments import experiment, write_config
from tests.jobs import MEGALM, Job, assert_one_message, free_port, megalm
from tests.runs import WHOLE_TABLE, assert_same_run, curve, tiny
from tests.shared_data import REPO

AUTO = {
    "auto_compute_batch_size": True,
    "target_batch_size": 16,
    "per_device_eval_batch_size": 7,
    "max_steps": 8,
}
UNEVALUATED = {"eval_steps": 8, "save_total_limit": 0}


@pytest.mark.slow
def test_one_rank_runs_out_of_memory_and_all_go_on_with_half(tmp_path):
    path = write_config(tmp_path, {"trainer": AUTO | UNEVALUATED | {"per_device_eval_batch_size": 4}})
    command = [
        *MEGALM,
        "experiment",
        "--configs",
        path,
        "--include_package",
        "tests.memory_cap",
        "train",
        "--nproc",
        2,
    ]
    with Job(tmp_path, *command, env={"CAP_AFTER": str(tmp_path / "tiny/checkpoints")}) as job:
        assert job.wait() == 0, job.log
    assert (
        job.log.count("Rank 1 ran out of memory") == 1
        and "Traceback" not in job.log
        and "Steps 1 to" in job.log
    )
    results = json.loads(job.log.splitlines()[-1])
    assert (results["auto_computed_batch_size"], results["auto_computed_grad_acc_steps"]) == (4, 2)
    small = experiment(
        tmp_path, {"trainer": AUTO | UNEVALUATED | {"per_device_train_batch_size": 4}}, name="small"
    )
    small.train()
    assert curve(tmp_path / "tiny") == pytest.approx(curve(small.exp_root), rel=1e-5)


@pytest.mark.slow
def test_micro_batch_auto_under_another_launcher(tmp_path):
    sections = {"train": {"steps": 30, "save_every": 2, "eval_every": 0}, "checkpoint": {"background": False}}
    path = jobs.write_config(tmp_path, **sections)
    place = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "CAP_AFTER": str(tmp_path / "run/checkpoints"),
    }
    command = [
        sys.executable,
        "-m",
        "tests.memory_cap",
        "train",
        path,
        "train.micro_batch=auto",
        "parallel.tensor=2",
    ]
    with (
        Job(tmp_path, *command, env=place | {"RANK": "0"}) as first,
        Job(tmp_path, *command, env=place | {"RANK": "1"}) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.log + second.log
    assert "train.micro_batch of 8. Going on with 4" in second.log and "Resuming" in first.log
    train(tiny(tmp_path / "small", **sections).replace("train", micro_batch=4))
    assert_same_run(tmp_path / "run", tmp_path / "small")


def test_alone_it_starts_from_the_first_weights_and_ends_at_a_batch_of_one(tmp_path, monkeypatch):
    small = experiment(tmp_path, {"trainer": AUTO | {"per_device_train_batch_size": 4}}, name="small")
    small.train()
    forward, rows_that_fit = Block.forward, 4

    def greedy_forward(self, x, *arguments):
        # A cap on the address space would not do here: this process may have gigabytes free inside its heap.
        if len(x) > rows_that_fit:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(self, x, *arguments)

    monkeypatch.setattr(Block, "forward", greedy_forward)
    own = experiment(tmp_path, {"trainer": AUTO})
    own.hp_step()
    assert curve(own.exp_root) == curve(small.exp_root)
    results = json.loads((own.exp_root / "checkpoints/all_results.json").read_text())
    assert [
        results[f"auto_computed_{key}"]
        for key in ("batch_size", "eval_batch_size", "grad_acc_steps", "batch_size_predict")
    ] == [4] * 4
    rows_that_fit = 0
    with pytest.raises(RunFailed, match="of 1, which is the least"):
        experiment(tmp_path, {"trainer": AUTO}, name="hopeless").train()


@pytest.mark.slow
def test_two_workers_share_a_study_and_one_takes_up_the_trial_of_a_killed_third(tmp_path):
    space = {
        "metric": "loss",
        "n_trials": 4,
        "prune_after_trials": 99,
        "trainer": {"seed": {"low": 1, "high": 10**6}},
    }
    path = write_config(
        tmp_path,
        {"hp_search_space": space, "trainer": {"max_steps": 100, "eval_steps": 20, "save_steps": 20}},
    )
    command = [*MEGALM, "experiment", "--configs", path, "hp_tune"]
    with Job(tmp_path, *command) as killed:
        killed.wait_for("Saved")
    with Job(tmp_path, *command) as one, Job(tmp_path, *command) as other:
        assert (one.wait(), other.wait()) == (0, 0), one.log + other.log
    assert (one.log + other.log).count("Trial ") == 4 and (one.log + other.log).count("Steps 1 to") == 3
    trials = json.loads((tmp_path / "tiny/hp_search/trials.json").read_text())
    assert [trial["state"] for trial in trials] == ["complete"] * 4 and len(
        {t["params"]["seed"] for t in trials}
    ) == 4


@pytest.mark.slow
@pytest.mark.skipif(not WHOLE_TABLE, reason="takes a minute (set MEGALM_TEST_WHOLE_TABLE=1)")
def test_the_reverse_example_learns_across_a_kill(tmp_path):
    (tmp_path / "short.yaml").write_text("{analyzers: [seq2seq], trainer: {max_steps: 1000}}")
    configs = f"{REPO}/examples/experiments/reverse.jsonnet,{tmp_path}/short.yaml"
    command, place = (
        [*MEGALM, "experiment", "--configs", configs, "full_step"],
        {"APP_DIRECTORY": str(tmp_path)},
    )
    with Job(tmp_path, *command, env=place) as killed:
        killed.wait_for("Saved")
    with Job(tmp_path, *command, env=place) as job:
        assert job.wait(400) == 0, job.log
    assert "Steps 1 to" not in job.log and json.loads(job.log.splitlines()[-1])["pred_valid_seq_acc"] >= 0.8


def test_a_mistake_is_one_message():
    assert_one_message(
        megalm("experiment", "--configs", "a", "predict", "--force=perhaps"), "--force", "perhaps"
    )
