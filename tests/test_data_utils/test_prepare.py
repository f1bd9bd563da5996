"""From raw files to a corpus: workers, kills, job arrays and memory."""

import errno
import json
import os
import random
import tracemalloc

import numpy as np
import pytest
import tokenizers

from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, IndexedCorpus, describe_corpus, is_corpus
from data_utils.preparation import batches, check_inputs, cutting, inputs, prepare, sharded
from data_utils.readers import ReadOptions
from data_utils.tokenization import load_tokenizer
from tests.shared_data import shared_file
from tests.test_data_utils.corpus_helpers import (
    CodePoints,
    corpus_bytes,
    start_python,
    texts_of,
    wait_for,
    write_jsonl,
)


@pytest.fixture
def file_shards(monkeypatch):
    monkeypatch.setattr(inputs, "_MIN_SHARD_BYTES", 1)


@pytest.fixture
def real_workers(monkeypatch):
    monkeypatch.setattr(sharded, "_WORTH_WORKERS_BYTES", 0)
    monkeypatch.setattr(batches, "_BATCH_PIECES", 1)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_output_is_the_same_for_any_number_of_workers(tmp_path, real_workers):
    texts = [f"document {number} " * (7 - number) for number in range(7)]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    for workers in range(4):
        prepare([source], tmp_path / f"w{workers}", CodePoints(), workers=workers)
        assert corpus_bytes(tmp_path / f"w{workers}") == corpus_bytes(tmp_path / "w0")
    assert texts_of(IndexedCorpus(tmp_path / "w3")) == [text + "\0" for text in texts]
    assert (tmp_path / "w3.bin").stat().st_size == 2 * sum(len(text) + 1 for text in texts)


@pytest.mark.parametrize("seed", range(8))
def test_documents_and_prompts_survive_any_batching(tmp_path, monkeypatch, file_shards, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(batches, "_BATCH_CHARS", rng.randint(1, 3000))
    for module in (batches, cutting):
        monkeypatch.setattr(module, "PIECE_CHARS", 400)

    def words(least):
        return "".join(rng.choices("ab é猫\n", k=rng.choice([least, 20, 4000])))

    rows = [{"prompt": words(0), "text": "x" + words(1)} for _ in range(12)]
    (tmp_path / "in").mkdir()
    for part in range(3):
        (tmp_path / f"in/{part}.json").write_text(json.dumps(rows[4 * part : 4 * part + 4]))
    eod = "\0" * (seed % 2)
    prepare([tmp_path / "in"], tmp_path / "out", CodePoints(), append_eod=bool(eod))
    corpus = IndexedCorpus(tmp_path / "out")
    assert texts_of(corpus) == [row["prompt"] + row["text"] + eod for row in rows]
    assert corpus.prompt_lengths.tolist() == [len(row["prompt"]) for row in rows]


def test_empty_and_bad_records(tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text('{"text": ""}\n\n{"text": "good"}\n{"text": null}\n{"body": "x"}\n{"text": "cut')
    with pytest.raises(DataError, match=r"a\.jsonl, line 4: 'text' is null"):
        prepare([source], tmp_path / "out", CodePoints())
    assert names(tmp_path) == ["a.jsonl"]
    summary = prepare([source], tmp_path / "out", CodePoints(), ReadOptions(skip_bad_records=True))
    assert (summary["documents"], summary["empty_records"], summary["bad_records"]) == (1, 2, 3)
    assert texts_of(IndexedCorpus(tmp_path / "out")) == ["good\0"]


def test_input_with_no_text_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"a\.jsonl holds no text"):
        prepare([write_jsonl(tmp_path / "a.jsonl", ["", " "])], tmp_path / "out", CodePoints())
    assert names(tmp_path) == ["a.jsonl"]


@pytest.mark.slow
def test_an_added_token_alone_widens_the_corpus(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(65536)}, "w0"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(["<|endoftext|>"])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    prepare([write_jsonl(tmp_path / "a.jsonl", ["w65535 w7"])], tmp_path / "out", tokenizer)
    corpus = IndexedCorpus(tmp_path / "out")
    assert corpus.tokens.tolist() == [65535, 7, 65536]
    assert load_tokenizer(corpus.tokenizer_path).fingerprint == corpus.tokenizer_fingerprint


@pytest.mark.parametrize(
    ("array", "documents"),
    [
        (np.array([5, 6, 0, 7, 0, 8], np.uint16), [[5, 6, 0], [7, 0], [8, 0]]),
        (np.array([[5, 0, 6], [7, 8, 0]], ">i4"), [[5, 0, 6, 0], [7, 8, 0]]),
        (np.array([np.array([5, 6]), [], [7, np.int32(8), 9]], object), [[5, 6, 0], [7, 8, 9, 0]]),
        (np.array([[5, 6], [7, 8]], object), [[5, 6, 0], [7, 8, 0]]),
        (np.tile([5, 6, 7, 0], 2**16 + 1), [[5, 6, 7, 0]] * (2**16 + 1)),
    ],
)
def test_token_shards(tmp_path, array, documents):
    np.save(tmp_path / "a.npy", array)
    prepare([tmp_path / "a.npy"], tmp_path / "out", CodePoints())
    assert [document.tolist() for document in IndexedCorpus(tmp_path / "out")] == documents
    with pytest.raises(DataError, match=r"a\.npy holds token id"):
        prepare([tmp_path / "a.npy"], tmp_path / "out", CodePoints(vocab_size=7))


def test_prepared_corpora_merge_with_raw_files(tmp_path):
    first, second = write_jsonl(tmp_path / "a.jsonl", ["a"]), write_jsonl(tmp_path / "b.jsonl", ["b"])
    prepare([first], tmp_path / "a", CodePoints(), dtype="int32")
    prepare([second, tmp_path / "a", second], tmp_path / "out", CodePoints())
    assert texts_of(IndexedCorpus(tmp_path / "out")) == ["b\0", "a\0", "b\0"]
    prepare([tmp_path / "a.bin", tmp_path / "a.idx"], tmp_path / "copy", CodePoints())
    assert texts_of(IndexedCorpus(tmp_path / "copy")) == ["a\0"]
    assert prepare([f"{tmp_path}/*.idx"], tmp_path / "all", CodePoints())["documents"] == 5
    with pytest.raises(DataError, match="prepared with the tokenizer"):
        prepare([second, tmp_path / "a"], tmp_path / "out", CodePoints(fingerprint="other"))


def test_a_killed_run_leaves_no_corpus_and_resumes(tmp_path, file_shards):
    sources = [
        write_jsonl(tmp_path / f"{n}.jsonl", [text]) for n, text in enumerate(["a", "b", "<wait>", "d"])
    ]
    gate, prefix = tmp_path / "gate", tmp_path / "out/corpus"
    gate.touch()
    code = (
        "from data_utils.preparation import inputs; inputs._MIN_SHARD_BYTES = 1\n"
        "prepare(sys.argv[3:], sys.argv[2], CodePoints(gate=sys.argv[1]))"
    )
    with start_python(code, gate, prefix, *sources) as process:
        try:
            wait_for(lambda: any(tmp_path.glob("gate.reached.*")))
        finally:
            process.kill()
    assert names(prefix.parent) == ["corpus.megalm-parts"]

    tokenizer = CodePoints()
    prepare(sources, prefix, tokenizer)
    assert tokenizer.calls == 2
    assert names(prefix.parent) == ["corpus.bin", "corpus.idx", "corpus.meta.json"]
    prepare(sources, tmp_path / "straight", CodePoints())
    assert corpus_bytes(prefix) == corpus_bytes(tmp_path / "straight")


def test_resuming_redoes_only_shards_that_changed(tmp_path, file_shards):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", [text]) for n, text in enumerate(["a", "b", None])]
    with pytest.raises(DataError, match=r"2\.jsonl, line 1"):
        prepare(sources, tmp_path / "out", CodePoints())
    write_jsonl(sources[0], ["A"])
    write_jsonl(sources[2], ["c"])
    tokenizer = CodePoints()
    prepare(sources, tmp_path / "out", tokenizer)
    assert (texts_of(IndexedCorpus(tmp_path / "out")), tokenizer.calls) == (["A\0", "b\0", "c\0"], 2)


def test_a_job_array_merges_to_the_same_bytes(tmp_path, monkeypatch):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", [f"text {n}", ""]) for n in range(5)]
    prepare(sources, tmp_path / "one", CodePoints())
    monkeypatch.setattr(inputs, "_MIN_SHARD_BYTES", 1)
    shares = [prepare(sources, tmp_path / "out", CodePoints(), job=(index, 3)) for index in (2, 0, 1)]
    assert [share["documents"] for share in shares] == [1, 2, 2]
    assert not is_corpus(tmp_path / "out")
    tokenizer = CodePoints()
    prepare(sources, tmp_path / "out", tokenizer)
    assert tokenizer.calls == 0
    assert corpus_bytes(tmp_path / "out") == corpus_bytes(tmp_path / "one")


def test_output_inside_the_input_folder_is_not_read_back(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    first = prepare([tmp_path], tmp_path / "out", load_tokenizer("byte"))
    assert prepare([tmp_path], tmp_path / "out", load_tokenizer("byte")) == first


def test_a_dead_worker_is_an_error(tmp_path, real_workers):
    with pytest.raises(DataError, match="ended with status 9"):
        prepare(
            [write_jsonl(tmp_path / "a.jsonl", ["a", "<die>", "b"])],
            tmp_path / "out",
            CodePoints(),
            workers=1,
        )
    assert names(tmp_path) == ["a.jsonl"]


def test_a_workers_warning_is_logged_once(tmp_path, real_workers, caplog):
    prepare([write_jsonl(tmp_path / "a.jsonl", ["<warn>"] * 3)], tmp_path / "out", CodePoints(), workers=1)
    assert caplog.messages == ["A warning from the tokenizer"]


def test_workers_end_with_their_parent(tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    code = (
        "from data_utils.preparation import sharded; sharded._WORTH_WORKERS_BYTES = 0\n"
        "import os; os.dup2(1, 2)\n"  # The worker inherits this pipe, which then closes only when it ends.
        "prepare([sys.argv[2]], sys.argv[3], CodePoints(gate=sys.argv[1]), workers=1)"
    )
    with start_python(code, gate, write_jsonl(tmp_path / "a.jsonl", ["<wait>"]), tmp_path / "out") as process:
        try:
            wait_for(lambda: any(tmp_path.glob("gate.reached.*")))
        finally:
            process.kill()
            gate.unlink()
        assert process.communicate(timeout=30)[0] == ""
    assert not is_corpus(tmp_path / "out")


def test_a_file_that_changes_meanwhile_is_refused(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])

    class Meddler(CodePoints):
        def encode_batch(self, texts):
            write_jsonl(source, ["b"])
            return super().encode_batch(texts)

    with pytest.raises(DataError, match="changed while it was read"):
        prepare([source], tmp_path / "out", Meddler())
    assert not is_corpus(tmp_path / "out")


def test_a_full_disk_and_bad_settings_are_named(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    for prefix, settings, message in [
        (source / "out", {}, "cannot be used"),
        (f"{tmp_path}/out/", {}, "is a folder"),
        (tmp_path / "out", {"job": (2, 2)}, "no job 2 of 2"),
        (tmp_path / "out", {"workers": -1}, "workers is -1"),
        (tmp_path / "out", {"dtype": "uint8"}, "too narrow"),
    ]:
        with pytest.raises(DataError, match=message):
            prepare([source], prefix, CodePoints(), **settings)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(CorpusWriter, "add_tokens", full)
    with pytest.raises(DataError, match="No space left"):
        prepare([source], tmp_path / "out", CodePoints())
    assert names(tmp_path) == ["a.jsonl"]


def test_half_a_pair_is_named(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"ab")
    for name in ("a", "a.bin", "a.idx"):
        with pytest.raises(DataError, match=r"a\.bin has no a\.idx"):
            check_inputs([tmp_path / name])


@pytest.mark.parametrize("document", ["file", "paragraph"])
def test_memory_is_flat_for_a_file_with_no_line_breaks(tmp_path, document):
    (tmp_path / "a.txt").write_text("no line breaks, " * 2**21)
    tokenizer = load_tokenizer("byte")
    tracemalloc.start()
    try:
        prepare([tmp_path / "a.txt"], tmp_path / "out", tokenizer, ReadOptions(document=document), workers=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert describe_corpus(tmp_path / "out")["tokens"] == 2**25 + 1 + (document == "file")
    assert peak < 2**24


@pytest.mark.slow
def test_a_long_real_text_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "_WORTH_WORKERS_BYTES", 0)
    vocab, merges = (
        str(shared_file(f"megatron-indexed/gpt2-tiny-{end}")) for end in ("vocab.json", "merges.txt")
    )
    text = shared_file("wikitext-2-raw/wiki.test.raw").read_text("utf-8")[:600_000].replace("\n", " ") + "\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    prepare(
        [tmp_path / "a.txt"],
        tmp_path / "out",
        load_tokenizer(f"{vocab},{merges}"),
        append_eod=False,
        workers=2,
    )
    oracle = tokenizers.ByteLevelBPETokenizer(vocab, merges)
    assert IndexedCorpus(tmp_path / "out").tokens.tolist() == oracle.encode(text).ids
