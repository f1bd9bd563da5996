"""The fault campaign: a short one passes, and its checks notice what they are for."""

import json
import shutil

import pytest

from benchmarks.fault_ledger import Fault, Ledger, intact_on_disk
from tests.jobs import python
from tests.runs import run, step_folder
from tests.shared_data import REPO

CAMPAIGN = REPO / "benchmarks/fault_campaign.py"


@pytest.mark.slow
def test_an_instalment_adds_to_the_tally(tmp_path):
    earlier = {"scenario": "tensor", "kills": 3, "steps": 9, "seconds": 5, "counts": {"killed rank 0": 3}}
    (tally := tmp_path / "tally.jsonl").write_text(json.dumps(earlier) + "\n")
    done = python(CAMPAIGN, "--kills=6", "--tally", tally, "--only", "tensor", "remote", check=True)
    summary = json.loads(done.stdout)
    assert summary["kills_by_scenario"] == {"tensor": 3, "remote": 3}
    assert summary["runs_equal_to_unbroken"] == len(tally.read_text().splitlines()) == 2
    assert sum(count for what, count in summary["counts"].items() if what.startswith("killed")) == 6


@pytest.mark.parametrize(("present", "lost"), [([5, 6], 9), ([5, 9], 6), ([6, 9], 5)])
def test_the_ledger_misses_the_newest_and_the_permanent_checkpoints(present, lost):
    ledger = Ledger("the disk", keep_last=2, is_permanent=lambda step: step == 5)
    ledger.committed |= {3, 5, 6}
    ledger.check([5, 6, 9])
    with pytest.raises(Fault, match=rf"steps \[{lost}\] are lost"):
        ledger.check(present)


def test_a_damaged_checkpoint_is_a_fault(tmp_path):
    run(tmp_path, train={"steps": 2, "save_every": 1})
    assert sorted(intact_on_disk(tmp_path)) == [1, 2]
    (shard,) = (step_folder(tmp_path, 2) / "model").iterdir()
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(Fault, match="does not match its checksum"):
        intact_on_disk(tmp_path)
    shutil.rmtree(shard.parent)
    with pytest.raises(Fault, match="is missing"):
        intact_on_disk(tmp_path)
