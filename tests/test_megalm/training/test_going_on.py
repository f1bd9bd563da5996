"""A run goes on without a needless wait, refusal or wrong hint after a restart, a rescue or a change of batch."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megalm.config import load_config
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import train
from tests.runs import At, tiny

_STARTS_AGAIN = """
import os, sys
from pathlib import Path
from megalm.runtime.locks import Lock

lock = Lock(Path(sys.argv[1]), "the folder")
if "AGAIN" in os.environ:
    sys.exit(lock.is_held())
lock.acquire(0)
from megalm.runtime.launch.watchdog import _start_again
_start_again({"AGAIN": "1"})
"""


def test_a_rank_that_starts_again_does_not_wait_for_its_own_lease(tmp_path):
    subprocess.run([sys.executable, "-c", _STARTS_AGAIN, tmp_path / ".lock"], check=True, timeout=120)


def test_a_rescued_run_keeps_its_deploy_folder(tmp_path):
    deploy = {"checkpoint": {"deploy": str(tmp_path / "model"), "background": False}}
    removal = At([2], lambda loop: shutil.rmtree(tmp_path / "run"))
    with pytest.raises(RunFailed, match="has lost the run folder"):
        train(tiny(tmp_path / "run", train={"save_every": 1}, **deploy), callbacks=[removal])
    (rescued,) = tmp_path.glob("run.rescued-*")
    before = (tmp_path / "model/model.safetensors").read_bytes()
    assert train(load_config(rescued, ["train.stop_at=3"])).step == 3
    assert (tmp_path / "model/model.safetensors").read_bytes() != before


@pytest.mark.parametrize(("change", "is_offered"), [({"global_batch": 16}, False), ({"tokens": 2048}, True)])
def test_the_old_decay_is_offered_only_where_it_still_fits(tmp_path, caplog, change, is_offered):
    settings = {"steps": None, "tokens": 1024, "stop_at": 2}
    train(tiny(tmp_path, train=settings))
    train(tiny(tmp_path, train={**settings, **change, "stop_at": 3}, run={"allow_changes": "train"}))
    assert "The run now has" in caplog.text
    assert ("Set optim.decay_steps=8" in caplog.text) == is_offered


def test_a_run_without_validation_hears_nothing_of_its_best(tmp_path, caplog):
    for stop_at, seq_len in ((1, 16), (2, 8)):
        data = {"split": None, "seq_len": seq_len}
        train(tiny(tmp_path, data=data, train={"stop_at": stop_at}, run={"allow_changes": "data"}))
    assert "data.seq_len changes" in caplog.text
    assert "best" not in caplog.text.replace(str(tmp_path), "")


@pytest.mark.parametrize("rules", [{"keep_every": 1}, {"keep_last": 0}])
def test_checkpoints_that_an_earlier_job_keeps_free_no_room(tmp_path, monkeypatch, rules):
    train(tiny(tmp_path, train={"save_every": 1, "stop_at": 4}, checkpoint=rules))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(UserError, match="4 more checkpoint"):
        train(tiny(tmp_path, train={"save_every": 1}))
