"""Checkpoints in object storage, against a real S3 server on loopback."""

import logging
import os
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import pytest

from megalm.checkpoint.remote import RemoteStore, TakenOver
from megalm.config import config_from_dict
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import train
from tests.jobs import MEGALM, Job, wait_until, write_config
from tests.ranks import on_ranks
from tests.runs import TINY, At, Poison, assert_same_run, curve, merged, run, saved_steps, tiny
from tests.s3 import KEY, SECRET, s3  # noqa: F401

SAVING = {"train": {"steps": 8, "save_every": 2, "eval_every": 0}}


@pytest.fixture
def url(s3):  # noqa: F811
    return f"{s3.new_bucket()}/run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("unbroken"), **SAVING)
    return folder


def _train(folder, url, *layers, callbacks=()):
    config = tiny(folder, **merged(SAVING, {"checkpoint": {"remote": url}}, *layers))
    return train(config, callbacks=callbacks, console=False)


def _listed(url):
    manifest = RemoteStore(url).read_manifest()
    return sorted(manifest.checkpoints) if manifest else []


def _stored_steps(url):
    return sorted({int(name[5:13]) for name in RemoteStore(url).sizes("checkpoints")})


def test_a_job_with_an_empty_disk_resumes_bit_for_bit_and_the_store_is_pruned(
    unbroken, tmp_path, url, caplog
):
    caplog.set_level(logging.DEBUG, "megalm")
    _train(tmp_path / "first", url, {"train": {"stop_at": 5}})
    assert _listed(url) == [4, 5]
    _train(tmp_path / "second", url, {"checkpoint": {"keep_every": 6, "keep_last": 1}})
    assert_same_run(tmp_path / "second", unbroken, tolerance=0)
    assert _listed(url) == _stored_steps(url) == [6, 8]
    written = (
        b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()) + caplog.text.encode()
    )
    assert KEY.encode() not in written and SECRET.encode() not in written


def test_frozen_weights_travel_once_and_a_damaged_upload_is_passed_over(tmp_path, url):
    tuning = {"model": {"train_only": ["norm"]}}
    run(tmp_path / "whole", **merged(SAVING, tuning))
    _train(tmp_path / "first", url, tuning, {"train": {"stop_at": 4}})
    store = RemoteStore(url)
    folder = store.read_manifest().checkpoints[4].folder
    victim = f"{folder}/{next(name for name in store.sizes(folder) if name.startswith('optimizer/'))}"
    store.write(victim, store.read(victim)[:-1] + b"?")
    with pytest.raises(RunFailed, match="does not match its checksum"):
        _train(tmp_path / "second", url, tuning)
    _train(tmp_path / "second", url, tuning)
    assert_same_run(tmp_path / "second", tmp_path / "whole", tolerance=0)
    assert len({name.partition("/")[0] for name in store.sizes("frozen")}) == 1


def test_of_two_jobs_only_the_later_one_commits(unbroken, tmp_path, url):
    def start_a_rival(loop):
        wait_until(lambda: _listed(url) == [2])
        rival = RemoteStore(url)
        rival.commit(rival.read_manifest().run_id, rival.checkpoints)

    with pytest.raises(TakenOver, match="Another job is writing"):
        _train(tmp_path / "first", url, callbacks=[At([3], start_a_rival)])
    assert _listed(url) == [2] and saved_steps(tmp_path / "first")[-1] >= 4
    _train(tmp_path / "second", url)
    assert_same_run(tmp_path / "second", unbroken, tolerance=0)


class _Outage:
    """While it is on, every request of the store fails, after `files` more files have been uploaded."""

    def __init__(self, monkeypatch, files):
        self.is_on, self.files = False, files
        for name in ("upload", "sizes", "write"):
            monkeypatch.setattr(RemoteStore, name, self._failing(name, getattr(RemoteStore, name)))

    def _failing(self, name, method):
        def call(*args):
            self.files -= self.is_on and name == "upload"
            if self.is_on and self.files < 0:
                raise ConnectionError("the network is down")
            return method(*args)

        return call


def test_an_outage_in_mid_upload_is_said_and_loses_nothing(unbroken, tmp_path, url, monkeypatch, caplog):
    outage = _Outage(monkeypatch, files=1)

    def begin(loop):
        wait_until(lambda: _listed(url) == [2])
        outage.is_on = True

    hurried = {"checkpoint": {"upload_timeout": 0.5, "keep_last": 1}}
    with pytest.raises(RunFailed, match=r"Step 8 is saved in .* but has not reached"):
        _train(tmp_path, url, hurried, callbacks=[At([3], begin)])
    assert "cannot be uploaded" in caplog.text and curve(tmp_path) == curve(unbroken)
    outage.is_on = False
    assert _listed(url) == [2]
    assert _train(tmp_path, url).status == "finished"
    assert _listed(url)[-1] == 8 and _listed(url) == _stored_steps(url)


def test_training_goes_on_while_the_server_is_stopped(s3, tmp_path, url):  # noqa: F811
    try:
        _train(tmp_path, url, callbacks=[At([1], lambda _: s3.suspend()), At([8], lambda _: s3.resume())])
    finally:
        s3.resume()
    assert _listed(url)[-1] == 8


@pytest.mark.slow
def test_a_job_that_is_killed_in_mid_upload_resumes_from_its_last_whole_checkpoint(s3, tmp_path, url):  # noqa: F811
    sections = {"train": {"steps": 10**5, "save_every": 1, "eval_every": 0}, "checkpoint": {"remote": url}}
    with Job(tmp_path, *MEGALM, "train", write_config(tmp_path, **sections)) as job:
        wait_until(lambda: _listed(url) and _stored_steps(url)[-1] > _listed(url)[-1])
        s3.suspend()
        job.process.kill()
        job.wait()
        s3.resume()
    shutil.rmtree(job.run_dir)
    stop = {"train": {"stop_at": _listed(url)[-1] + 2, "save_every": 1000}}
    train(tiny(job.run_dir, **merged(sections, stop)), console=False)
    run(tmp_path / "whole", **merged({"train": sections["train"]}, stop))
    assert_same_run(job.run_dir, tmp_path / "whole", tolerance=0)


def _on_own_disk(root, environment, sections, callbacks):
    """Ranks 0 and 1 have one disk, and each further rank has its own."""
    import torch.distributed as dist

    (disk := Path(root, f"disk{max(1, dist.get_rank())}")).mkdir(parents=True, exist_ok=True)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    before = Path.cwd()
    os.chdir(disk)
    try:
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch("megalm.runtime.files._VISIBLE_SECONDS", 0.2),
        ):
            return train(config_from_dict(sections), callbacks=callbacks, console=False).step
    finally:
        os.chdir(before)


def test_hosts_that_share_no_file_system_cross_a_border_roll_back_and_resume_elsewhere(s3, tmp_path, url):  # noqa: F811
    phases = [
        {"name": "first", "steps": 2},
        {"name": "tune", "steps": 6, "model": {"train_only": ["blocks"]}},
    ]

    def sections(folder, *layers):
        own = merged(TINY, SAVING, {"run": {"dir": str(folder)}, "train": {"steps": None}}, *layers)
        return own | {"phases": phases}

    train(config_from_dict(sections(tmp_path / "whole", {"train": {"skip_steps": [5]}})), console=False)
    remote = {"checkpoint": {"remote": url}}
    first = sections("run", remote, {"train": {"stop_at": 6}})
    assert on_ranks(3, _on_own_disk, tmp_path / "old", s3.environment, first, [Poison([5])]) == [6] * 3
    files = [
        len(list((tmp_path / f"old/disk{n}/run/checkpoints/step_00000006").rglob("shard*"))) for n in (1, 2)
    ]
    assert all(files) and files[0] > files[1]
    second = sections("run", remote, {"parallel": {"tensor": 2}})
    assert on_ranks(4, _on_own_disk, tmp_path / "new", s3.environment, second, []) == [8] * 4
    assert_same_run(tmp_path / "new/disk1/run", tmp_path / "whole")


def test_what_is_not_this_runs_is_refused(unbroken, s3, tmp_path, url):  # noqa: F811
    _train(tmp_path / "owner", url, {"train": {"stop_at": 1}})
    with pytest.raises(UserError, match="holds another run"):
        _train(shutil.copytree(unbroken, tmp_path / "other"), url)
    with pytest.raises(UserError, match="contradicts the run saved"):
        _train(tmp_path / "empty", url, {"optim": {"lr": 1}})
    assert len(RemoteStore(url).sizes("manifests")) == 2  # Neither has taken the store over.
    RemoteStore(foreign := f"{s3.new_bucket()}/data").write("notes.txt", b"mine")
    for remote, message in (
        (foreign, "holds files that are no run"),
        ("s3://no-such-bucket/run", "cannot be used"),
        ("runs/elsewhere", "must be a URL"),
        (f"s3://{KEY}:{SECRET}@bucket/run", "put the credentials in the environment"),
    ):
        with pytest.raises(UserError, match=message) as raised:
            _train(tmp_path / "new", remote)
        assert SECRET not in str(raised.value)
