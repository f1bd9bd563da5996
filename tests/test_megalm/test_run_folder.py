"""What a job writes into its folder, and what it tells of its origin."""

import shutil

import pytest

from megalm.config import config_from_dict, load_config
from megalm.errors import UserError
from megalm.run import check_run, train
from tests.runs import OTHER_TEXT, TEXT, TINY, step_folder, tiny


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
