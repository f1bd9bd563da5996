"""What a job writes into its folder, and what it tells of its origin."""

import re
import shutil

import pytest

from megalm.config import config_from_dict, load_config
from megalm.runtime.errors import UserError
from megalm.training.run import check_run, set_up_afresh, train
from tests.runs import OTHER_TEXT, TEXT, TINY, merged, saved_steps, step_folder, tiny, toy_pairs


def test_a_users_own_files_are_kept_and_one_off_keys_are_not(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    for name in ("config.yaml", "tokenizer/notes"):
        (tmp_path / name).write_text("# Mine")
    for step in (1, 2):
        train(tiny(tmp_path, train={"stop_at": step}, run={"allow_changes": "optim"}))
    kept = [*tmp_path.glob("config.previous-*.yaml"), *tmp_path.glob("tokenizer.previous-*/*")]
    assert [path.read_text() for path in kept] == ["# Mine"] * 2
    written = load_config(tmp_path / "config.yaml")
    assert (written.train.stop_at, written.run.allow_changes) == (None, [])


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_run_that_was_moved_or_copied_goes_on_where_it_lies(tmp_path, relocate):
    old, new = tmp_path / "old", tmp_path / 'new: "é" #1'
    train(tiny(old, train={"stop_at": 2}))
    relocate(old, new)
    with pytest.raises(UserError, match=r"belongs to the run in .*new.*but its run.dir is .*old"):
        load_config(new / "config.yaml")
    assert train(load_config(new, ["train.stop_at=3"])).step == 3
    assert (saved_steps(new), saved_steps(old)) == ([2, 3], [2] if old.exists() else [])
    assert old.exists() == (relocate is shutil.copytree)
    assert load_config(new / "config.yaml").run.dir == str(new)
    assert load_config(new, ["run.dir=other"]).run.dir == "other"
    assert load_config(shutil.copy(new / "config.yaml", tmp_path)).run.dir == str(new)


@pytest.mark.parametrize(
    ("idle", "waking"),
    [
        ("model={init_std: 0.5, init: xavier}", "model.init=normal"),
        ("optim={warmup: log, warmup_steps: 0}", "optim.warmup_steps=2"),
        ("optim={warmup_from: 0.001, warmup: log}", "optim.warmup=linear"),
        ("optim.warmup_from=1", "optim.lr=2"),
        ("model={rotary_original_positions: 8, positions: rotary}", "model.rotary_stretch=2"),
        ("guard.spike_window=3", "guard.spike=2"),
        ("data={reset_positions: true, samples: document}", "data.samples=packed"),
    ],
)
def test_a_key_with_no_effect_is_named(tmp_path, idle, waking):
    key = ".".join(re.findall(r"\w+", idle)[:2])
    base = {**TINY, "run": {"dir": str(tmp_path)}, "data": {**TINY["data"], "document": "paragraph"}}
    for overrides, named in (([idle], 1), ([idle, waking], 0)):
        notices = set_up_afresh(config_from_dict(base, overrides)).notices
        assert sum(notice.startswith(f"{key} ") for notice in notices) == named, notices


def test_keys_for_a_kind_of_data_that_is_absent_are_named(tmp_path):
    sections = merged(
        toy_pairs(tmp_path), {"data": {"format": "text"}, "noise": {"parallel_sources": "never"}}
    )
    for absent, expected in (
        ({}, []),
        ({"mono": {}}, ["data.format"]),
        ({"parallel": []}, ["noise.parallel_sources", "translate.batch"]),
    ):
        notices = set_up_afresh(tiny(tmp_path / "run", **merged(sections, {"data": absent}))).notices
        assert [notice.split()[0] for notice in notices if "no effect" in notice] == expected


def test_train_says_how_to_make_a_config():
    with pytest.raises(UserError, match="load_config"):
        train("quickstart")


def test_a_branch_names_its_checkpoint_and_tells_what_changes(reference, tmp_path, caplog):
    sections = {**TINY, "model": {"hidden": 32}, "train": {**TINY["train"], "steps": 100, "stop_at": 21}}
    run = {"dir": str(tmp_path / "branch"), "resume_from": str(reference), "seed": 1}
    train(config_from_dict({**sections, "run": run}))
    assert load_config(tmp_path / "branch/config.yaml").run.resume_from == str(step_folder(reference, 20))
    assert "come in a new order" in caplog.text
    assert "learning rate jumps from 0.0003 to" in caplog.text
    other = shutil.copytree(reference, tmp_path / "other")
    with pytest.raises(UserError, match="has checkpoints of its own"):
        check_run(config_from_dict({**sections, "run": {**run, "resume_from": str(other)}}), 1)


def test_weights_count_as_shares_and_an_unused_source_adds_no_epoch(tmp_path):
    def config(*weights, **train):
        sources = [{"path": path, "weight": w} for path, w in zip((OTHER_TEXT, TEXT), weights, strict=True)]
        return tiny(tmp_path, data={"train": sources}, train={"steps": None, "epochs": 1, **train})

    train(config(1, 0, stop_at=1))
    with open(OTHER_TEXT, "rb") as file:
        assert train(config(0.5, 0)).step == pytest.approx(0.97 * len(file.read()) / (8 * 16), abs=1)


def test_a_run_folder_inside_the_data_is_refused(tmp_path):
    shutil.copy(TEXT, tmp_path)
    with pytest.raises(UserError, match="would be read as data"):
        check_run(tiny(tmp_path / "run", data={"train": str(tmp_path)}), 1)
