"""Folders and patterns never bring held-out files, or the run's own, into the data."""

from pathlib import Path

import pytest

from data_utils.errors import DataError
from data_utils.preparation import prepare
from data_utils.readers import could_match, find_files
from data_utils.tokenization import load_tokenizer
from megalm.config import WRITTEN_BY_A_RUN, DataConfig, dump_config
from megalm.corpora import check_files
from megalm.runtime.errors import UserError
from tests.runs import tiny


@pytest.fixture(autouse=True)
def work_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("train.txt", "valid.txt", "train.en", "train.de", "valid.en", "valid.de", "a.jsonl"):
        Path("data", name).write_text('"some text"\n')
    Path("link.txt").symlink_to("data/valid.txt")


def check(run_dir="runs/t", **data):
    check_files(DataConfig.model_validate(data), run_dir)


def pair(stem):
    return {"from": "en", "to": "de", "source": f"data/{stem}.en", "target": f"data/{stem}.de"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"train": "data", "valid": "data/valid.txt"},
            "data/valid.txt is held out by data.valid, but data of",
        ),
        (
            {"train": "data/*.txt", "test": "link.txt"},
            r"link.txt is held out by data.test.*\(as data/valid.txt",
        ),
        ({"train": "data/train.txt", "valid": "data/*.txt"}, "data/train.txt is held out"),
        ({"mono": {"en": "data/*.en"}, "valid_mono": {"en": "data/valid.en"}}, "of data.mono trains on it"),
        ({"mono": {"de": "data/*.de"}, "valid_parallel": [pair("valid")]}, "data/valid.de is held out"),
        ({"parallel": [pair("*")], "valid_parallel": [pair("valid")]}, "of data.parallel trains on it"),
    ],
)
def test_a_held_out_file_is_not_trained_on(data, message):
    with pytest.raises(UserError, match=message):
        check(**data)


def test_nor_is_a_prepared_corpus():
    for name in ("train", "valid"):
        prepare([f"data/{name}.txt"], f"ids/{name}", load_tokenizer("byte"))
    check(train="ids/train", valid="ids/valid")
    with pytest.raises(UserError, match=r"valid\.idx is held out"):
        check(train="ids/*.idx", valid="ids/valid")


def test_what_does_not_overlap_or_is_asked_for_by_name_is_accepted():
    check(train="data/train.*", valid="data/valid.*")
    check(train="data/train.txt", valid="data/train.txt")
    check(train="**/*.txt")
    check(".", train="data")


def test_a_stored_run_with_an_overlap_goes_on(caplog):
    config = tiny("runs/t", data={"train": "data/*.txt", "valid": "data/valid.txt"})
    Path("runs/t/checkpoints/step_00000010").mkdir(parents=True)
    Path("runs/t/config.yaml").write_text(WRITTEN_BY_A_RUN + dump_config(config))
    check_files(config.data, "runs/t")
    assert "data/valid.txt is held out" in caplog.text
    with pytest.raises(UserError, match="is held out"):
        check(train="data/*.txt", valid="data/train.txt")


@pytest.mark.parametrize(
    ("entry", "run_dir"),
    [("**/*.jsonl", "runs/t"), ("data/*.jsonl", "data"), ("data", "data/run"), ("*", "runs/t")],
)
def test_the_runs_files_are_refused_before_they_exist(entry, run_dir):
    with pytest.raises(UserError, match=r"metrics\.jsonl, so the run's own files"):
        check(run_dir, train="link.txt", valid=entry)


def test_and_where_a_link_leads_to_them():
    Path("runs/t/wandb").mkdir(parents=True)
    Path("runs/t/wandb/requirements.txt").write_text("numpy\n")
    Path("data/more").symlink_to("../runs")
    with pytest.raises(UserError, match=r"requirements\.txt, so the run's own files"):
        check(train="data")


def test_the_cache_is_refused():
    with pytest.raises(DataError, match="covers the cache"):
        check(train="data", cache_dir="data/cache")
    check(train="data", cache_dir="data/.cache")


@pytest.mark.parametrize(
    "pattern", [".", "*", "**", "**/*.txt", "*/*.txt", "d*/**/x*", "data/.h/*", "**/s/*.en"]
)
def test_a_prediction_agrees_with_the_listing_once_the_files_exist(pattern):
    files = [Path(name) for name in ("x.txt", "data/x.txt", "data/s/x.en", "data/.h/x.txt", "data/s/t/x.txt")]
    predicted = [could_match(pattern, file) for file in files]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("text")
    assert predicted == [file in find_files([pattern]) for file in files]
