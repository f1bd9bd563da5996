"""Splits and packed windows, against plain loops."""

import pickle
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_utils.errors import DataError
from data_utils.sampling import IGNORE_INDEX, PackedWindows, assignment, gather, split_corpus
from tests.test_data_utils.memory_corpus import MemoryCorpus, stream_of


def naive_rows(corpus, stream, seq_len, resets):
    """For each window, the (token, label, position, document) of each place that is not padding."""
    document_of, in_prompt = {}, set()
    for number, (start, stop) in enumerate(pairwise(corpus.document_starts)):
        tokens = corpus.tokens[start:stop].tolist()
        document_of.update(dict.fromkeys(tokens, number))
        if corpus.prompt_lengths is not None:
            in_prompt.update(tokens[: corpus.prompt_lengths[number]])
    rows = []
    for place, (token, label) in enumerate(pairwise(stream)):
        if place % seq_len == 0:
            rows.append([])
            position = document = 0
        crosses = document_of[token] != document_of[label]
        ignored = label in in_prompt or (resets and crosses)
        rows[-1].append((token, IGNORE_INDEX if ignored else label, position, document))
        position, document = (0, document + 1) if crosses else (position + 1, document)
    return rows


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    documents=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=4, max_size=12),
    seq_len=st.integers(1, 12),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    by=st.sampled_from(["tokens", "documents"]),
    weights=st.sampled_from([(1,), (1, 1), (2, 0, 1)]),
)
def test_windows_match_a_plain_loop(documents, seq_len, flags, by, weights):
    reset_positions, reset_attention, has_prompts = flags
    lengths = [length for length, _ in documents] + [3]
    corpus = MemoryCorpus(lengths, [*(min(pair) for pair in documents), 1] if has_prompts else None)
    options = {"reset_positions": reset_positions, "reset_attention": reset_attention}
    plain_parts = split_corpus(MemoryCorpus(lengths), weights, by=by)
    for part, plain in zip(split_corpus(corpus, weights, by=by), plain_parts, strict=True):
        if part is None or part.num_tokens < 2:
            continue
        rows = naive_rows(corpus, stream_of(plain), seq_len, reset_positions or reset_attention)
        targets = sum(label != IGNORE_INDEX for row in rows for _, label, _, _ in row)
        if not targets:
            with pytest.raises(DataError, match="nothing to predict"):
                PackedWindows(part, seq_len, **options)
            continue
        windows = PackedWindows(part, seq_len, **options)
        assert (len(windows), windows.num_targets) == (len(rows), targets)
        batch = windows.read(range(len(windows)))
        present = {"tokens": True, "labels": True, "positions": reset_positions, "documents": reset_attention}
        assert set(batch) == {key for key in present if present[key]}
        for column, key in enumerate(present):
            if key in batch:
                assert batch[key].dtype == np.int64 and batch[key].shape == (len(rows), seq_len)
                for got, row in zip(batch[key].tolist(), rows, strict=True):
                    assert got[: len(row)] == [place[column] for place in row]
        assert (batch["labels"][-1, len(rows[-1]) :] == IGNORE_INDEX).all()
        if reset_positions:
            assert batch["positions"].min() == 0 and batch["positions"].max() < seq_len
        if reset_attention:
            assert (np.diff(batch["documents"]) >= 0).all()


@pytest.mark.parametrize("tokens", [2, 9, 17, 65, 66, 1000, 4099])
@pytest.mark.parametrize("epoch", [0, 1, 10**30])
def test_each_token_is_a_target_once_an_epoch(tokens, epoch):
    windows = PackedWindows(MemoryCorpus([tokens]), 4, seed=3)
    labels = windows.read(range(epoch * len(windows), (epoch + 1) * len(windows)))["labels"]
    assert sorted(labels[labels != IGNORE_INDEX]) == list(range(2, tokens + 1))


def order(size, seed, epoch=0):
    windows = PackedWindows(MemoryCorpus([size + 1], first=0), 1, seed=seed)
    return windows.read(range(epoch * size, (epoch + 1) * size))["tokens"][:, 0].tolist()


def test_orders_differ_by_seed_and_epoch():
    assert len({tuple(order(50, seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9


def test_orders_never_change():
    # A checkpoint holds only a position, so it resumes rightly only while these stand.
    assert order(10, seed=1234) == [0, 1, 5, 3, 6, 2, 4, 8, 9, 7]
    assert order(10, seed=1234, epoch=1) == [0, 6, 5, 4, 9, 7, 3, 2, 8, 1]
    assert stream_of(split_corpus(MemoryCorpus([1] * 20), [3, 1], by="documents", seed=1)[1]) == [
        2,
        3,
        5,
        12,
        16,
    ]


def test_shuffles_are_even():
    windows = PackedWindows(MemoryCorpus([5]), 1, seed=0)
    counts = Counter(map(tuple, windows.read(range(4 * 4800))["tokens"].reshape(-1, 4).tolist()))
    assert len(counts) == 24 and min(counts.values()) > 150 and max(counts.values()) < 250
    shuffled = order(20_000, seed=0)
    assert abs(np.corrcoef(shuffled, range(20_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.03


def test_a_sample_does_not_depend_on_its_batch():
    windows = PackedWindows(MemoryCorpus([30, 41]), 5, seed=1)
    indices = np.array([40, 3, 3, 14, 13, 10**12])
    alone = [pickle.loads(pickle.dumps(windows)).read([index])["labels"][0] for index in indices]
    assert np.array_equal(windows.read(indices)["labels"], alone)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_rank_may_read_no_samples(seed):
    batch = PackedWindows(MemoryCorpus([9]), 4, seed=seed, reset_attention=True).read([])
    assert [(array.shape, array.dtype) for array in batch.values()] == [((0, 4), np.int64)] * 3


def test_ignored_labels_survive_unsigned_tokens():
    corpus = MemoryCorpus([3], first=65533)
    corpus.tokens = corpus.tokens.astype(np.uint16)
    assert PackedWindows(corpus, 3).read([0])["labels"].tolist() == [[65534, 65535, IGNORE_INDEX]]


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's account of mapped pages")
@pytest.mark.parametrize("by", ["tokens", "documents"])
def test_a_large_mapped_corpus_reads_the_same_and_does_not_stay_resident(by, tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "_SMALL_BYTES", 0)
    corpus, path = MemoryCorpus([1000] * 3000), tmp_path / "tokens"
    windows = PackedWindows(split_corpus(corpus, [1, 1], by=by)[1], 1500, seed=0)
    expected = windows.read(range(len(windows)))["labels"]
    path.write_bytes(bytes(12) + corpus.tokens.tobytes())
    corpus.tokens = np.asarray(np.memmap(path, np.int32, "r", offset=12))
    assert np.array_equal(windows.read(range(len(windows)))["labels"], expected)
    resident_kb = Path("/proc/self/smaps").read_text().split(str(path))[1].split("Rss:")[1].split()[0]
    assert int(resident_kb) == 0


@pytest.mark.parametrize(("seed", "index"), [(None, 2), (None, -1), (0, -1)])
def test_an_index_out_of_range_is_refused(seed, index):
    with pytest.raises(IndexError):
        PackedWindows(MemoryCorpus([9]), 4, seed=seed).read([index])


def test_one_long_document_splits_as_first_and_last():
    train, nothing, valid = split_corpus(MemoryCorpus([1000]), [0.9, 0, 0.1])
    assert nothing is None
    assert (stream_of(train), stream_of(valid)) == (list(range(1, 901)), list(range(901, 1001)))


def test_documents_are_dealt_whole_and_once(monkeypatch):
    monkeypatch.setattr(assignment, "_CHUNK", 7)
    corpus = MemoryCorpus([3] * 100, first=0)
    parts = split_corpus(corpus, [1, 7, 2], by="documents", seed=5)
    streams = [stream_of(part) for part in parts]
    assert [len(stream) for stream in streams] == [30, 210, 60]
    assert sorted(token for stream in streams for token in stream) == list(range(300))
    assert all(set(Counter(token // 3 for token in stream).values()) == {3} for stream in streams)
    assert streams[0] != stream_of(split_corpus(corpus, [1, 7, 2], by="documents", seed=6)[0])
    assert PackedWindows(parts[1], 8, reset_positions=True).num_targets == 140


def test_the_fingerprint_follows_content_and_split():
    corpus = MemoryCorpus([5] * 10)
    sources = [corpus, MemoryCorpus([5] * 10, first=2), *split_corpus(corpus, [1, 1])]
    sources += [split_corpus(corpus, [1, 1], by="documents", seed=seed)[0] for seed in (0, 1)]
    assert len({PackedWindows(source, 4).fingerprint for source in sources}) == len(sources)
    renamed = split_corpus(MemoryCorpus([5] * 10, name="moved"), [1, 0])[0]
    assert PackedWindows(renamed, 8, seed=1).fingerprint == PackedWindows(corpus, 4).fingerprint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PackedWindows(MemoryCorpus([]), 4), "memory has 0 of the 2 tokens"),
        (
            lambda: PackedWindows(split_corpus(MemoryCorpus([100]), [99, 1])[1], 4),
            "validation part of memory has 1 of",
        ),
        (lambda: PackedWindows(MemoryCorpus([5]), 0), "at least 1"),
        (lambda: split_corpus(MemoryCorpus([100]), [9, 1], by="documents"), "split by tokens"),
        (lambda: split_corpus(MemoryCorpus([100]), [9, 1], by="lines"), "'tokens' or by 'documents'"),
        (lambda: split_corpus(MemoryCorpus([100]), [9, -1]), "not negative"),
        (lambda: split_corpus(MemoryCorpus([100]), []), "at least one"),
    ],
)
def test_what_cannot_be_used_is_refused_at_once(make, message):
    with pytest.raises(DataError, match=message):
        make()
