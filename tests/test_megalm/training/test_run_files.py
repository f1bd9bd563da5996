"""A job changes or deletes only what it wrote for this run, wherever its folder goes."""

import hashlib
import os
import shutil
from collections import namedtuple
from unittest import mock

import pytest
from tensorboardX import SummaryWriter
from tensorboardX.event_file_writer import EventsWriter

from megalm.checkpoint import Checkpoint
from megalm.config import load_config
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import check_run, train
from tests.runs import (
    OTHER_TEXT,
    TEXT,
    At,
    Poison,
    assert_same_run,
    curve,
    events,
    failure,
    run,
    saved_steps,
    step_folder,
    tensors,
    tiny,
)


def _contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def _replace_folder(loop, folder, moved, other_run):
    """What a user does to a live job's folder: move or remove it, and put another run at its path."""
    for callback in loop.callbacks:
        if writer := getattr(callback, "_writer", None):
            getattr(writer, "wait", lambda: None)()
    folder.rename(moved) if moved else shutil.rmtree(folder)
    shutil.copytree(other_run, folder, symlinks=True)
    (folder / "STOP").touch()


@pytest.mark.parametrize(
    ("ranks", "moves", "background"), [(1, True, True), (2, False, True), (1, False, False)]
)
def test_a_job_that_has_lost_its_folder_saves_elsewhere_and_stops(
    reference, tmp_path, ranks, moves, background
):
    folder, moved = tmp_path / "run", tmp_path / "moved" if moves else None
    upset = At([7], _replace_folder, folder, moved, reference, rank=0)
    settings = {"train": {"save_every": 2}, "checkpoint": {"background": background}}
    message = failure(RunFailed, folder, ranks, callbacks=[upset], **settings)

    expected = {folder / path.relative_to(reference): data for path, data in _contents(reference).items()}
    assert _contents(folder) == {**expected, folder / "STOP": hashlib.sha256().digest()}
    (rescued,) = [moved] if moves else tmp_path.glob("run.rescued-*")
    assert f"saved step 8 in {rescued}" in message
    assert train(load_config(rescued)).status == "finished"
    assert curve(rescued)[-12:] == pytest.approx(curve(reference)[8:], rel=1e-4)


def test_a_lost_folder_is_noticed_between_saves_and_frozen_weights_are_rescued_too(reference, tmp_path):
    sections = {"model": {"train_only": ["final_norm"]}, "train": {"save_every": 2, "stop_at": 2}}
    run(tmp_path / "run", **sections)
    sections["train"] = {"steps": 10**6, "save_every": 10**6}
    removal = At([3], lambda loop: shutil.rmtree(tmp_path / "run"))
    with pytest.raises(RunFailed, match="has lost the run folder"):
        train(tiny(tmp_path / "run", **sections), callbacks=[removal])
    (rescued,) = tmp_path.iterdir()
    assert tensors(rescued).keys() == tensors(reference).keys()
    (step,) = saved_steps(rescued)
    assert train(load_config(rescued, [f"train.stop_at={step + 1}"])).step == step + 1


def test_a_job_that_has_lost_its_folder_does_not_roll_back_to_another_runs_checkpoint(reference, tmp_path):
    upset = At([4], _replace_folder, tmp_path / "run", None, reference)
    with (
        mock.patch("megalm.training.callbacks.save.LOOK_SECONDS", 1e9),
        pytest.raises(RunFailed, match="has lost"),
    ):
        train(tiny(tmp_path / "run"), callbacks=[upset, Poison([5])])
    assert not (tmp_path / "run/rollbacks.jsonl").exists()


def test_other_programs_files_in_the_run_folder_stay_whole(tmp_path):
    with SummaryWriter(tmp_path / "tensorboard") as writer:
        for step in range(9):
            writer.add_scalar("theirs", step, step)
    (tmp_path / "metrics.previous.jsonl").write_text('{"step": 1, "older": 1}\n')
    (tmp_path / "best").symlink_to(TEXT)
    theirs = _contents(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "theirs": 1}\n')
    for stop_at in (2, 4):
        train(tiny(tmp_path, train={"stop_at": stop_at, "eval_every": 1}))
    assert _contents(tmp_path).items() >= theirs.items()
    assert (tmp_path / "metrics.previous-2.jsonl").read_text() == '{"step": 5, "theirs": 1}\n'


def test_a_new_run_keeps_the_curves_of_the_one_that_was_there(reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "best"))
    train(tiny(tmp_path / "first", train={"stop_at": 2}))
    train(tiny(tmp_path / "run", train={"stop_at": 3}, run={"resume_from": str(tmp_path / "first")}))
    assert curve(tmp_path / "run", "step") == [3]
    assert (tmp_path / "run/metrics.previous.jsonl").read_bytes() == (
        reference / "metrics.jsonl"
    ).read_bytes()
    assert list(events(tmp_path / "run/tensorboard/previous")) == list(events(reference / "tensorboard"))


def test_a_failure_of_tensorboard_does_not_end_the_run(reference, tmp_path, caplog):
    def fill_the_disk(loop):
        patch.start()

    patch = mock.patch.object(EventsWriter, "flush", side_effect=OSError(122, "Disk quota exceeded"))
    try:
        train(tiny(tmp_path), callbacks=[At([3], fill_the_disk)])
    finally:
        patch.stop()
    assert_same_run(tmp_path, reference)
    assert caplog.text.count("Disk quota exceeded") == 1


@pytest.mark.parametrize("released", [False, True])
def test_a_deploy_folder_follows_its_run_when_moved_and_not_a_copy(tmp_path, released):
    deploy = {"checkpoint": {"deploy": str(tmp_path / "model")}}
    train(tiny(tmp_path / "run", train={"stop_at": 1}, **deploy))
    if released:
        (tmp_path / "model/.megalm-deploy").write_text("")
        (tmp_path / "run/.run-id").unlink()
    check_run(tiny(tmp_path / "run", **deploy), 1, prepare=False)
    before = _contents(tmp_path / "model")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for config in (load_config(tmp_path / "copy"), tiny(tmp_path / "new", **deploy)):
        with pytest.raises(UserError, match="which holds the model of"):
            train(config)
    assert _contents(tmp_path / "model") == before
    (tmp_path / "run").rename(tmp_path / "moved")
    train(load_config(tmp_path / "moved", ["train.stop_at=2"]))
    assert _contents(tmp_path / "model") != before


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"keep_every": 2}, [2, 4, 6, 9, 10]),
        ({"keep_last": 0}, [1, 2, 3, 4, 5, 6, 9, 10]),
        ({"keep_last": 6}, [4, 5, 6, 9, 10]),
        ({}, [9, 10]),
    ],
)
def test_a_resume_without_the_retention_keys_deletes_nothing_that_they_kept(tmp_path, rules, kept):
    settings = {"save_every": 1, "eval_every": 0}
    train(tiny(tmp_path, train={**settings, "stop_at": 6}, checkpoint=rules))
    for stop_at in (8, 10):
        train(tiny(tmp_path, train={**settings, "stop_at": stop_at}))
    assert saved_steps(tmp_path) == kept


@pytest.mark.parametrize("order", [1, -1], ids=["harder", "easier"])
def test_the_best_is_chosen_anew_for_other_validation_data_and_the_earlier_best_stays(tmp_path, order):
    (tmp_path / "noise.txt").write_text("ЖЯФЮ" * 100)
    first, second = [OTHER_TEXT, str(tmp_path / "noise.txt")][::order]
    folder, settings = tmp_path / "run", {"save_every": 1, "eval_every": 1, "eval_samples": 8, "patience": 5}

    def train_until(step, valid):
        data = {"valid": valid, "split": None}
        return train(
            tiny(folder, data=data, train={**settings, "stop_at": step}, checkpoint={"keep_last": 1})
        )

    train_until(4, first)
    train_until(7, second)
    assert train_until(9, second).step == 9
    losses = curve(folder, "valid_loss")
    old_best, new_best = 1 + losses.index(min(losses[:4])), 1 + losses.index(min(losses[4:]))
    assert saved_steps(folder) == sorted({old_best, new_best, 9})
    assert (folder / "best").resolve() == step_folder(folder, new_best)
    assert Checkpoint(step_folder(folder, 9)).manifest.state["callbacks"]["Best"]["best"]["step"] == new_best


def test_the_disk_must_hold_all_that_is_kept_at_once(reference, tmp_path, caplog):
    size = sum(os.path.getsize(path) for path in step_folder(reference, 20).rglob("*.safetensors"))

    def with_room_for(count, folder, rules=None, **settings):
        usage = namedtuple("Usage", "free")(int(count * size))
        with mock.patch("shutil.disk_usage", return_value=usage):
            return train(tiny(tmp_path / folder, train={"save_every": 1, **settings}, checkpoint=rules or {}))

    with pytest.raises(UserError, match="4 more checkpoint"):
        with_room_for(3.5, "long")
    assert with_room_for(2.5, "long", stop_at=2).step == 2
    assert with_room_for(2.5, "long", stop_at=6).step == 6  # Two of the four are there already.
    assert "has room for" not in caplog.text
    with_room_for(2.5, "all", {"keep_last": 0}, stop_at=4)
    assert "has room for 2" in caplog.text
