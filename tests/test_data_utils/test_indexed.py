"""The indexed format, with megatron-core as the oracle."""

import io
import json
import pickle
import random
import struct
import warnings

import numpy as np
import pytest

from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, IndexedCorpus, describe_corpus, index, is_corpus, merge_corpora
from tests.shared_data import shared_file, unavailable
from tests.test_data_utils.corpus_helpers import CodePoints

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9]]
WIDE = CodePoints(vocab_size=70_001)


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            from megatron.core.datasets import indexed_dataset
        except ImportError:
            unavailable("needs megatron-core")
    return indexed_dataset


def write(prefix, documents, tokenizer=None, **settings):
    with CorpusWriter(prefix, tokenizer, **settings) as writer:
        for document in documents:
            writer.add_document(document)
    return prefix


def documents_of(prefix):
    return [document.tolist() for document in IndexedCorpus(prefix)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
def test_megatron_writes_the_same_bytes_and_reads_ours(tmp_path, megatron, dtype):
    import torch

    write(tmp_path / "ours", DOCUMENTS, dtype=dtype)
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for document in DOCUMENTS:
        builder.add_item(torch.tensor(document))
        builder.end_document()
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()
    dataset = megatron.IndexedDataset(str(tmp_path / "ours"))
    assert [dataset[number].tolist() for number in range(len(dataset))] == DOCUMENTS


@pytest.mark.slow
def test_sentences_of_a_megatron_document_are_joined(tmp_path, megatron):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.int32)
    builder.add_document([1, 2, 3], [2, 1])
    builder.add_document([4, 5, 6, 7], [1, 1, 2])
    builder.finalize(str(tmp_path / "a.idx"))
    assert documents_of(tmp_path / "a") == [[1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.slow
def test_a_published_pair_reads_as_in_megatron(megatron):
    path = shared_file("megatron-indexed/meg-gpt2-openwebtext_text_document.idx")
    corpus, dataset = IndexedCorpus(path), megatron.IndexedDataset(str(path.with_suffix("")))
    assert (len(corpus), corpus.num_tokens, corpus.tokenizer_fingerprint) == (1000, 1_361_845, None)
    assert all(np.array_equal(corpus[number], dataset[number]) for number in range(1000))
    assert describe_corpus(path)["tokens"] == 1_361_845
    corpus.check_tokenizer(CodePoints(vocab_size=5000))
    with pytest.raises(DataError, match="has ids 0 to 299"):
        corpus.check_tokenizer(CodePoints(vocab_size=300))


@pytest.mark.parametrize("seed", range(10))
def test_round_trip_across_blocks(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(index, "BLOCK", rng.randint(1, 5))
    documents = [rng.choices(range(70_001), k=rng.randint(0, 6)) for _ in range(rng.randint(1, 20))]
    prompts = [rng.randint(0, len(document)) for document in documents]
    with CorpusWriter(tmp_path / "a.v1", WIDE) as writer:
        for document, prompt in zip(documents, prompts, strict=True):
            writer.add_document(document, prompt)
    corpus = pickle.loads(pickle.dumps(IndexedCorpus(tmp_path / "a.v1.bin")))
    assert [document.tolist() for document in corpus] == documents
    assert corpus.prompt_lengths.tolist() == prompts
    facts = json.loads(json.dumps(describe_corpus(tmp_path / "a.v1")))
    assert (facts["tokens"], facts["prompt_tokens"]) == (sum(map(len, documents)), sum(prompts))


def test_token_ids_do_not_wrap_in_16_bits(tmp_path):
    narrow = write(tmp_path / "narrow", [[65535]], CodePoints(vocab_size=65536))
    wide = write(tmp_path / "wide", [[65535, 65536, 70000]], WIDE)
    assert [describe_corpus(prefix)["dtype"] for prefix in (narrow, wide)] == ["uint16", "int32"]
    with pytest.raises(DataError, match="uint16 is too narrow"):
        CorpusWriter(tmp_path / "forced", CodePoints(vocab_size=65537), dtype="uint16")
    with pytest.raises(DataError, match="65536 cannot be stored"):
        write(tmp_path / "forced", [[65536]], dtype="uint16")
    (tmp_path / "narrow.meta.json").unlink()
    merge_corpora([narrow, wide], tmp_path / "both")
    assert documents_of(tmp_path / "both") == [[65535], [65535, 65536, 70000]]


def test_merging_pairs_that_name_no_tokenizer_takes_the_wider_type(tmp_path):
    parts = [
        write(tmp_path / "a", [[65535]], dtype="uint16"),
        write(tmp_path / "b", [[70000]], dtype="int32"),
    ]
    assert merge_corpora(parts, tmp_path / "both")["dtype"] == "int32"
    assert documents_of(tmp_path / "both") == [[65535], [70000]]


def test_offsets_do_not_overflow_32_bits():
    file = io.BytesIO()
    index.write_index(file, np.dtype("<u2"), lambda: [np.full(3, 2**30, np.int32)])
    assert struct.unpack_from("<3i3q4q", file.getvalue(), 34) == (*[2**30] * 3, 0, 2**31, 2**32, 0, 1, 2, 3)


def test_a_document_too_long_for_32_bits_spans_sequences(tmp_path):
    with open(tmp_path / "a.idx", "wb") as file:
        index.write_index(file, np.dtype("u1"), lambda: [np.array([2**31 + 5, 2])])
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(2**31 + 7)  # Sparse.
    assert IndexedCorpus(tmp_path / "a").document_starts.tolist() == [0, 2**31 + 5, 2**31 + 7]


def test_the_fingerprint_follows_content_only(tmp_path):
    def fingerprint(name, documents):
        return IndexedCorpus(write(tmp_path / name, documents, WIDE)).fingerprint

    assert fingerprint("a", [[1, 2], [3]]) == fingerprint("b", [[1, 2], [3]])
    assert (
        len({fingerprint("a", documents) for documents in ([[1, 2], [3]], [[1], [2, 3]], [[1, 2], [4]])}) == 3
    )


def test_another_tokenizer_is_caught(tmp_path):
    other = CodePoints(name="other", fingerprint="other")
    ours, theirs = write(tmp_path / "a", DOCUMENTS, CodePoints()), write(tmp_path / "b", DOCUMENTS, other)
    with pytest.raises(DataError, match=r"prepared with the tokenizer code points .* not other"):
        IndexedCorpus(ours).check_tokenizer(other)
    with pytest.raises(DataError, match="prepared with the tokenizer"):
        merge_corpora([ours, theirs], tmp_path / "both")


def test_a_failed_write_keeps_the_old_corpus_and_leaves_nothing_else(tmp_path):
    prefix = write(tmp_path / "a", DOCUMENTS, WIDE)
    with pytest.raises(DataError, match="-1 cannot be stored"):
        write(prefix, [[1], [-1]], WIDE)
    assert documents_of(prefix) == DOCUMENTS
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx", "a.meta.json"]
    assert [is_corpus(tmp_path / name) for name in ("a", "a.bin", "a.idx", "b")] == [True, True, True, False]


def test_describe_finds_one_flipped_bit_in_a_large_corpus(tmp_path):
    prefix = write(tmp_path / "a", [np.zeros(10**6, int)], WIDE)
    with open(tmp_path / "a.bin", "r+b") as file:
        file.seek(10_000)
        file.write(b"\x01")
    with pytest.raises(DataError, match="does not match its checksum"):
        describe_corpus(prefix)


def _damaged_versions(clean):
    rng = random.Random(0)
    yield from (clean[:size] for size in range(len(clean)))
    yield clean + bytes(8)
    for place in range(len(clean)):
        for value in (clean[place] ^ 1, 0, 0x7F, 0xFF):
            yield clean[:place] + bytes([value]) + clean[place + 1 :]
    for _ in range(300):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            value = rng.choice([-1, 0, 1, 2, 5, 2**31 - 1, 2**31, 2**62, 2**63 - 1, -(2**63)])
            struct.pack_into("<q", data, rng.randrange(18, len(data) - 7, 4), value)
        yield bytes(data)


@pytest.mark.parametrize("sidecar", [True, False])
def test_a_damaged_index_gives_an_error_or_exactly_the_tokens_of_the_file(tmp_path, sidecar):
    prefix, path = write(tmp_path / "a", DOCUMENTS, CodePoints()), tmp_path / "a.idx"
    if not sidecar:
        (tmp_path / "a.meta.json").unlink()
    clean, accepted = path.read_bytes(), 0
    for data in set(_damaged_versions(clean)) - {clean}:
        path.write_bytes(data)
        try:
            documents = documents_of(prefix)
        except DataError as error:
            assert str(prefix) in str(error)
        else:  # A border between documents moved, which only a checksum can show.
            assert [token for document in documents for token in document] == list(range(1, 10))
            accepted += 1
    assert accepted <= (0 if sidecar else 20)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".bin", b"\x01\x00", "has 2 bytes where"),
        (".bin", bytes(4), "not the files that"),
        (".bin", None, "cannot be read"),
        (".prompts", None, "cannot be read"),
        (".prompts", struct.pack("<q", 3), "does not fit"),
        (".meta.json", b'{"format": "megalm-corp', "is damaged"),
        (".meta.json", b'{"format": "megalm-corpus", "version": 2}', "format version 2"),
    ],
)
def test_damage_to_the_other_files(tmp_path, suffix, content, message):
    with CorpusWriter(tmp_path / "a", CodePoints()) as writer:
        writer.add_document([1, 2], prompt_length=1)
    (tmp_path / f"a{suffix}").unlink()
    if content:
        (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(DataError, match=message):
        IndexedCorpus(tmp_path / "a")


def test_a_merge_refuses_a_flipped_bit_that_no_sample_sees(tmp_path):
    with CorpusWriter(tmp_path / "a", WIDE) as writer:
        writer.add_document(np.ones(500_000, int))
    with open(tmp_path / "a.bin", "r+b") as file:
        file.seek(5000)
        file.write(b"\x03")
    with pytest.raises(DataError, match="does not match its checksum"):
        merge_corpora([tmp_path / "a"], tmp_path / "b")
    assert not is_corpus(tmp_path / "b")


def test_prompts_without_their_sidecar_are_refused(tmp_path):
    with CorpusWriter(tmp_path / "a", WIDE) as writer:
        writer.add_tokens(np.ones(5, int))
        writer.end_documents(np.array([5]), np.array([2]))
    (tmp_path / "a.meta.json").unlink()
    with pytest.raises(DataError, match="prompts would carry a loss"):
        IndexedCorpus(tmp_path / "a")
