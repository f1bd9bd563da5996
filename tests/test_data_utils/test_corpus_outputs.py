"""`prepare` replaces only a corpus that megalm wrote, and never an input."""

import os
import shutil
from pathlib import Path

import pytest

from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, IndexedCorpus, merge_corpora
from data_utils.preparation import open_corpus, prepare
from data_utils.tokenization import load_tokenizer
from tests.shared_data import REPO
from tests.test_data_utils.corpus_helpers import CodePoints, texts_of


@pytest.fixture(autouse=True)
def work_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("some text\n")
    Path("pairs.jsonl").write_text('{"prompt": "Q", "text": "A"}\n')


def snapshot():
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def assert_refused(inputs, named, **settings):
    before, tokenizer = snapshot(), CodePoints()
    with pytest.raises(DataError, match=named):
        prepare(inputs, "train", tokenizer, **settings)
    assert snapshot() == before
    assert tokenizer.calls == 0


@pytest.mark.parametrize("given", ["train.prompts", "*.prompts", ".", "link.txt"])
def test_an_input_is_never_replaced(given):
    Path("train.prompts").write_text("my prompts\n")
    Path("link.txt").symlink_to("train.prompts")
    assert_refused([given, "a.txt"], "is an input too")


@pytest.mark.parametrize("job", [None, (0, 1)])
@pytest.mark.parametrize(
    "name",
    [
        "train.bin",
        "train.idx",
        "train.meta.json",
        "train.prompts",
        "train.tokenizer/x",
        "train.megalm-parts/x",
    ],
)
def test_a_file_of_the_users_is_refused_by_name(name, job):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text('{"mine": true}')
    assert_refused(["a.txt"], Path(name).parts[0], job=job)


@pytest.mark.parametrize("name", ["train.bin", "train.prompts", "train.tokenizer/notes.txt"])
def test_so_is_one_that_joined_a_corpus_later(name):
    prepare(["a.txt"], "train", load_tokenizer("byte"))
    Path(name).write_text("mine")
    assert_refused(["a.txt"], Path(name).parts[0])


def test_another_programs_pair_is_refused_by_every_writer():
    for prefix in ("train", "other"):
        prepare(["a.txt"], prefix, CodePoints())
    Path("train.meta.json").unlink()
    assert_refused(["a.txt"], r"train\.bin, train\.idx")
    with pytest.raises(DataError, match="did not write"):
        CorpusWriter("train", CodePoints())
    with pytest.raises(DataError, match="did not write"):
        merge_corpora(["other"], "train")


def test_a_corpus_is_not_merged_into_itself_through_links():
    prepare(["a.txt"], "train", CodePoints())
    for suffix in (".bin", ".idx"):
        Path(f"linked{suffix}").symlink_to(f"train{suffix}")
    assert_refused(["linked", "a.txt"], "is an input too")
    with pytest.raises(DataError, match="is an input too"):
        merge_corpora(["linked"], "train")


def test_a_released_corpus_is_replaced():
    shutil.copytree(REPO / "tests/released/0.1.0/corpus", "old")
    assert IndexedCorpus("old/notes").files == [("", 60)]
    prepare(["a.txt"], "old/notes", CodePoints())
    assert sorted(os.listdir("old")) == ["notes.bin", "notes.idx", "notes.meta.json"]


@pytest.mark.parametrize("renames", range(9))
def test_a_kill_between_any_two_renames_is_recovered_from(monkeypatch, renames):
    byte, replace, done = load_tokenizer("byte"), os.replace, []
    prepare(["pairs.jsonl"], "train", byte)

    def replace_until_killed(source, target):
        if Path() in (Path(source).parent, Path(target).parent):
            if len(done) == renames:
                raise KeyboardInterrupt
            done.append(target)
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace_until_killed)
        prepare(["pairs.jsonl", "a.txt"], "train", byte)
    prepare(["a.txt"], "train", CodePoints())
    assert texts_of(IndexedCorpus("train")) == ["some text\n\0"]
    assert sorted(os.listdir()) == ["a.txt", "pairs.jsonl", "train.bin", "train.idx", "train.meta.json"]


@pytest.mark.parametrize("given", [".", "**/*.json", "*"])
def test_the_cache_is_never_an_input(given):
    Path("a.json").write_text('["text"]')
    with pytest.raises(DataError, match="covers the cache"):
        open_corpus([given], CodePoints(), cache_dir="cache")
    assert len(open_corpus(["**/*.txt"], CodePoints(), cache_dir="cache")) == 1
