"""An open corpus: the input files that it records, its mapped index, and what it costs a process."""

import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

from data_utils.indexed import CorpusWriter, IndexedCorpus, index
from data_utils.indexed import starts as starts_module
from data_utils.preparation import inputs as inputs_module
from data_utils.preparation import open_corpus, prepare
from tests.test_data_utils.corpus_helpers import CodePoints, write_jsonl


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGALM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data/sub").mkdir(parents=True)
    write_jsonl(tmp_path / "data/a.jsonl", ["1", "", "2"])
    write_jsonl(tmp_path / "data/sub/a.jsonl", ["3"])
    return tmp_path / "data"


@pytest.mark.parametrize("shard_bytes", [1, 2**22])
def test_names_survive_a_move_growth_and_new_files(data, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(inputs_module, "_MIN_SHARD_BYTES", shard_bytes)
    for inputs in ([data], [data / "**/*.jsonl"], [data / "a.jsonl", data / "sub/a.jsonl"]):
        assert open_corpus(inputs, CodePoints()).files == [("a.jsonl", 2), ("sub/a.jsonl", 1)]
    moved = shutil.move(data, tmp_path / "moved")
    write_jsonl(moved / "a.jsonl", ["1", "2", "more"])
    write_jsonl(moved / "0.jsonl", ["new"])
    expected = [("0.jsonl", 1), ("a.jsonl", 3), ("sub/a.jsonl", 1)]
    prepare([moved], tmp_path / "out", CodePoints())
    assert open_corpus([moved], CodePoints()).files == IndexedCorpus(tmp_path / "out").files == expected
    assert open_corpus([tmp_path / "out", moved / "0.jsonl"], CodePoints()).files == [
        *expected,
        ("0.jsonl", 1),
    ]


def test_names_do_not_depend_on_who_filled_the_cache(data):
    first = open_corpus([data / "a.jsonl"], CodePoints())
    second = open_corpus([shutil.copy(data / "a.jsonl", data / "b.jsonl")], CodePoints())
    assert second.prefix == first.prefix
    assert pickle.loads(pickle.dumps(second)).files == [("b.jsonl", 2)]


def test_a_cache_entry_without_its_files_is_rebuilt_with_the_same_fingerprint(data):
    first = open_corpus([data], CodePoints())
    sidecar = first.prefix.with_suffix(".meta.json")
    fields = json.loads(sidecar.read_text())
    del fields["files"], fields["tokenizer_checksum"]
    sidecar.write_text(json.dumps(fields))
    second = open_corpus([data], CodePoints())
    assert (second.files, second.fingerprint) == (first.files, first.fingerprint)


def with_lengths(prefix, lengths):
    with CorpusWriter(prefix, dtype="uint16") as writer:
        writer.add_tokens(np.zeros(sum(lengths), np.uint16))
        writer.end_documents(lengths)
    return prefix


@pytest.mark.parametrize("documents", [0, 1, 3, 4, 5, 60])
def test_document_starts_behave_as_the_array_of_cumulative_lengths(tmp_path, monkeypatch, documents):
    monkeypatch.setattr(index, "BLOCK", 7)
    monkeypatch.setattr(starts_module, "_STRIDE", 4)
    monkeypatch.setattr(starts_module, "_SMALL_BYTES", 0)
    rng = np.random.default_rng(documents)
    lengths = rng.choice([0, 0, 0, 1, 5], documents)
    starts = IndexedCorpus(with_lengths(tmp_path / "a", lengths)).document_starts
    expected = np.cumsum([0, *lengths])
    places = rng.integers(-documents - 1, documents + 1, (3, 5))
    for key in (0, -1, slice(None), slice(1, -1), slice(None, None, -2), places, expected > 2):
        assert np.array_equal(starts[key], expected[key])
    every_offset = np.arange(-1, expected[-1] + 2)
    for offsets in (every_offset, rng.choice(every_offset, (2, 2)), *every_offset.tolist()):
        for side in ("left", "right"):
            assert np.array_equal(
                np.searchsorted(starts, offsets, side), np.searchsorted(expected, offsets, side)
            )
    assert np.array_equal(np.diff(starts), lengths)
    assert list(starts) == (starts + 0).tolist() == starts.tolist() == expected.tolist()
    with pytest.raises(IndexError):
        starts[documents + 1]


def test_opening_and_searching_keep_the_index_out_of_memory(tmp_path):
    prefix = with_lengths(tmp_path / "a", np.ones(2**20, int))
    tracemalloc.start()
    try:
        starts = IndexedCorpus(prefix).document_starts
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        assert np.searchsorted(starts, [5, 2**19]).tolist() == [5, 2**19]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(kept, peak) < 2**19  # Half a byte a document, where the array takes eight.


def test_open_corpora_hold_no_file_descriptor(tmp_path):
    with CorpusWriter(tmp_path / "a", dtype="uint16") as writer:
        writer.add_document([1, 2, 3], prompt_length=1)
    before = len(os.listdir("/dev/fd"))
    corpora = [IndexedCorpus(tmp_path / "a") for _ in range(20)]
    assert len(os.listdir("/dev/fd")) <= before
    document = corpora[0][0]
    del corpora
    shutil.rmtree(tmp_path)
    assert (document.tolist(), document.flags.writeable) == ([1, 2, 3], False)
