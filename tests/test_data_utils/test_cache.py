"""The cache behind `open_corpus`."""

import errno
import fcntl
import logging
import os
import shutil
import threading

import pytest

from data_utils.errors import DataError
from data_utils.preparation import cache as cache_module
from data_utils.preparation import cached_alphabet, inputs, locks, open_corpus, prepare, sharded
from data_utils.readers import ReadOptions
from tests.test_data_utils.corpus_helpers import CodePoints, start_python, texts_of, wait_for, write_jsonl

OPEN = (
    "tokenizer = CodePoints(gate=sys.argv[3])\n"
    "corpus = open_corpus([sys.argv[1]], tokenizer, cache_dir=sys.argv[2])\n"
    "print(corpus.fingerprint, len(corpus), tokenizer.calls)"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGALM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ["one", "two"])


def test_a_restart_reads_no_input(source, cache, monkeypatch):
    first, alphabet = open_corpus([source], CodePoints()), cached_alphabet([source])
    assert (texts_of(first), first.name, alphabet) == (["one\0", "two\0"], "a.jsonl", "enotw")
    assert cache in first.prefix.parents
    monkeypatch.delattr(inputs.Input, "content_digest")
    monkeypatch.delattr(sharded, "open_source")
    monkeypatch.delattr(cache_module, "read_texts")
    assert open_corpus([source], CodePoints()).fingerprint == first.fingerprint
    assert cached_alphabet([source]) == alphabet


def test_a_moved_or_touched_file_is_not_tokenized_again(source, tmp_path):
    first, tokenizer = open_corpus([source], CodePoints()), CodePoints()
    os.utime(source, (0, 0))
    for path in (source, shutil.copy(source, tmp_path / "b.jsonl")):
        assert open_corpus([path], tokenizer).prefix == first.prefix
    assert tokenizer.calls == 0


def test_new_content_of_the_same_name_size_and_time_is_rebuilt(source):
    first, before = open_corpus([source], CodePoints()), source.stat()
    assert cached_alphabet([source]) == "enotw"
    write_jsonl(source, ["one", "six"])
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = open_corpus([source], CodePoints())
    assert (texts_of(first), texts_of(second)) == (["one\0", "two\0"], ["one\0", "six\0"])
    assert first.fingerprint != second.fingerprint
    assert cached_alphabet([source]) == "einosx"


def test_tokenizer_and_options_are_part_of_the_key(source):
    open_corpus([source], CodePoints())
    assert texts_of(open_corpus([source], CodePoints(fingerprint="other", eod_id=33))) == ["one!", "two!"]
    assert texts_of(open_corpus([source], CodePoints(), append_eod=False)) == ["one", "two"]
    assert texts_of(open_corpus([source], CodePoints(), ReadOptions(format="text"))) == [
        source.read_text() + "\0"
    ]


@pytest.mark.parametrize("pattern", ["corpus.bin", "corpus.idx", "corpus.meta.json", "contents/*.json"])
def test_a_damaged_entry_is_rebuilt(source, cache, pattern):
    open_corpus([source], CodePoints())
    (path,) = cache.rglob(pattern)
    path.write_bytes(path.read_bytes()[:-5])
    assert texts_of(open_corpus([source], CodePoints())) == ["one\0", "two\0"]


def test_a_prepared_corpus_is_opened_in_place(source, tmp_path, cache):
    prepare([source], tmp_path / "a", CodePoints())
    assert open_corpus([tmp_path / "a.bin"], CodePoints()).prefix == tmp_path / "a"
    assert not cache.exists()
    with pytest.raises(DataError, match="prepared with the tokenizer"):
        open_corpus([tmp_path / "a"], CodePoints(fingerprint="other"))
    with pytest.raises(DataError, match="holds token ids"):
        cached_alphabet([tmp_path / "a"])
    assert len(open_corpus([tmp_path / "a", source], CodePoints())) == 4


@pytest.mark.slow
def test_ranks_agree_and_each_cache_has_one_builder(source, tmp_path):
    processes = [start_python(OPEN, source, tmp_path / name, "") for name in ("x", "x", "x", "y")]
    fingerprints, documents, calls = zip(
        *(process.communicate()[0].split() for process in processes), strict=True
    )
    assert len(set(fingerprints)) == 1
    assert documents == ("2",) * 4
    assert (sorted(calls[:3]), calls[3]) == (["0", "0", "1"], "1")


@pytest.mark.parametrize("builder_dies", [False, True])
def test_a_waiter_outlasts_the_builder(tmp_path, cache, monkeypatch, caplog, builder_dies):
    source, gate = write_jsonl(tmp_path / "a.jsonl", ["<wait>"]), tmp_path / "gate"
    gate.touch()
    monkeypatch.setattr(locks, "_FIRST_NOTE_S", 0.01)
    monkeypatch.setattr(locks, "_NOTE_EVERY_S", 0.01)
    monkeypatch.setattr(locks, "_STATUS_EVERY_S", 0.01)
    caplog.set_level(logging.INFO, "data_utils")
    tokenizer, opened = CodePoints(), []
    waiter = threading.Thread(target=lambda: opened.append(open_corpus([source], tokenizer)))
    with start_python(OPEN, source, cache, gate) as builder:
        try:
            wait_for(lambda: any(tmp_path.glob("gate.reached.*")))
            waiter.start()
            wait_for(lambda: caplog.text.count("Another process is preparing") >= 3)
            assert not opened
        finally:
            builder.kill() if builder_dies else gate.unlink()
        builder.communicate()
        waiter.join()
    assert (texts_of(opened[0]), tokenizer.calls) == (["<wait>\0"], builder_dies)


def test_a_file_system_without_locks_is_held_by_the_lease(source, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert texts_of(open_corpus([source], CodePoints())) == ["one\0", "two\0"]


def test_an_unusable_cache_is_explained(source):
    with pytest.raises(DataError, match=r"cannot be used.*MEGALM_CACHE"):
        open_corpus([source], CodePoints(), cache_dir=source)
