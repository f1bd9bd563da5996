"""The scripts that the README tells users to run."""

import os
import runpy
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from megalm.config import load_config
from megalm.convert import export_model
from tests.jobs import Job, finish, free_port, write_config
from tests.runs import TEXT, assert_same_run, curve, run, saved_steps, tensors
from tests.shared_data import REPO, shared_file

SCRIPT = REPO / "scripts/pretrain_gpt2_distributed.sh"


def _pretrain(folder, *arguments, **variables):
    env = {**os.environ, "PYTHON": sys.executable, **variables}
    return subprocess.run(["bash", SCRIPT, *arguments], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_the_quick_start_needs_no_download_and_resumes(tmp_path):
    for step in (2, 4):
        done = _pretrain(tmp_path, f"train.stop_at={step}", "train.log_every=1", HF_HUB_OFFLINE="1")
        assert done.returncode == 0, done.stderr
    assert "tensor 2 x data 1" in done.stderr
    assert "Resuming from" in done.stderr
    assert "A sample:\nThe " in done.stderr
    assert curve(tmp_path / "runs/quickstart", "step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_main_job_in_bf16_on_four_ranks_is_killed_resumes_bit_for_bit_and_exports(tmp_path):
    from transformers import AutoModelForCausalLM

    sections = {
        "data": {"train": str(shared_file("wikitext-2/wiki.valid.tokens")), "split": [999, 1]},
        "train": {"precision": "bf16", "steps": 30, "save_every": 5, "micro_batch": 2},
    }
    run(tmp_path / "whole", 4, 2, **sections)
    config = write_config(tmp_path, **sections)
    variables = {"PYTHON": sys.executable, "CONFIG": str(config), "NPROC": "4", "TENSOR": "2"}
    with Job(tmp_path, "bash", SCRIPT, env=variables) as job:
        job.wait_for("Saved")
        os.kill(job.ranks()[3], signal.SIGKILL)
        assert job.wait() == 1
    assert "bf16, on 4 cpu rank(s): tensor 2 x data 2" in job.log and saved_steps(job.run_dir)[-1] < 30
    run(job.run_dir, 4, 2, **sections)
    assert_same_run(job.run_dir, tmp_path / "whole", tolerance=0)
    export_model(job.run_dir, tmp_path / "exported")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported").transformer.wte.weight
    assert torch.equal(exported, tensors(job.run_dir)["embedding.tokens.weight"])


@pytest.mark.slow
def test_the_mbart_quick_start_needs_no_download(tmp_path):
    command = [
        "bash",
        SCRIPT.with_name("pretrain_mbart_distributed.sh"),
        "train.steps=2",
        "train.eval_samples=4",
    ]
    env = {**os.environ, "PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "NPROC": "1"}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert len(curve(tmp_path / "runs/mbart_quickstart", "valid_loss/py")) == 1


@pytest.mark.slow
def test_a_users_path_stays_text(tmp_path):
    data = shutil.copy(TEXT, tmp_path / "it's $HOME: a, #b.txt")
    for arguments in (["train.stop_at=1"], ["--train-iters", "1", "--num-layers", "1", "--save", "runs"]):
        done = _pretrain(tmp_path, *arguments, DATA=str(data), NPROC="1")
        assert done.returncode == 0, done.stderr
    configs = [load_config(path.parent) for path in tmp_path.glob("runs/*/config.yaml")]
    assert sorted((c.model.layers, c.data.train[0].path) for c in configs) == [
        (1, [str(data)]),
        (3, [str(data)]),
    ]


@pytest.mark.slow
def test_one_script_on_each_host_makes_one_job(tmp_path):
    hosts = {"NNODES": "2", "NPROC": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared = {"PYTHON": sys.executable, "CONFIG": str(write_config(tmp_path)), "TENSOR": "2", **hosts}
    with (
        Job(tmp_path, "bash", SCRIPT, env={**shared, "NODE_RANK": "0"}) as first,
        Job(tmp_path, "bash", SCRIPT, env={**shared, "NODE_RANK": "1"}) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.log
    assert "tensor 2 x data 1" in first.log
    assert len(curve(tmp_path / "run")) == 20


def test_gpus_that_torch_cannot_use_stop_the_script(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a stand-in'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    done = _pretrain(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="99")
    assert done.returncode == 1
    assert "GPUs that the torch of" in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_new_environment_borrows_the_torch_that_is_there(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = runpy.run_path(shutil.copy(REPO / "scripts/find_python.py", tmp_path / "scripts"))
    python = str(tmp_path / ".venv/bin/python")
    script["make_venv"](python)
    where = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    assert script["ask"](python, where) == script["ask"](sys.executable, where) != ""


def test_the_tests_take_only_a_supported_release_of_torch():
    for version, words in (
        ("2.10", "needs torch 2.11"),
        ("../x", "neither a release"),
        ("", "neither a release"),
    ):
        done = finish("bash", REPO / "scripts/test.sh", "--torch", version, env={"PYTHON": sys.executable})
        assert done.returncode == 2 and words in done.stderr


def test_each_bug_can_still_be_planted():
    for bug in runpy.run_path(str(REPO / "scripts/plant_bugs.py"))["BUGS"].values():
        assert (REPO / bug.file).read_text().count(bug.right) == 1, bug
        assert len(bug.test_files()) == len(bug.tests.split()), bug
