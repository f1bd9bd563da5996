"""A document keeps its side of `data.split` as the data grows, and a resume can tell when it would not."""

import json
import tracemalloc

import numpy as np
import pytest

from data_utils import DocumentWindows, PackedWindows, StreamWindows, load_tokenizer, split_corpus
from data_utils.sampling import IGNORE_INDEX, stable_assignment
from megalm.corpora import open_corpora
from tests.runs import tiny
from tests.test_data_utils.memory_corpus import MemoryCorpus

TOKENIZER = load_tokenizer("byte", langs=["en", "de"])
BOTH_MODELS = pytest.mark.parametrize("model", ["gpt2", "mbart"])


def _write(folder, name, numbers):
    (folder / name).parent.mkdir(exist_ok=True)
    stem = name.rpartition("/")[2].partition(".")[0]
    (folder / name).write_text("".join(f"<{stem} {number}\n" for number in numbers))


def _open(folder, model="gpt2", **data):
    data = {"split": [95, 5], "split_by": "documents", **data}
    if model == "gpt2":
        data = {"train": str(folder), "document": "line", "samples": "document", **data}
    else:
        data = {"train": [], "mono": {"en": str(folder)}, **data}
    return open_corpora(tiny(folder.parent / "run", model={"arch": model}, data=data), TOKENIZER)


def _texts(part):
    if isinstance(part, DocumentWindows):
        rows = part.read(range(len(part)))["labels"]
        return {TOKENIZER.decode(row[row != IGNORE_INDEX], skip_special=True) for row in rows}
    return {texts[0] for texts in part.read(np.arange(len(part)))}


def _sides(corpora):
    return [set().union(*map(_texts, parts.values())) for parts in (corpora.train, corpora.valid)]


def _saved(corpora):
    return json.loads(json.dumps(corpora.identity()))


@BOTH_MODELS
def test_documents_keep_their_sides_as_files_grow_are_added_and_move(tmp_path, model):
    _write(tmp_path, "data/b.txt", range(200))
    _write(tmp_path, "data/c.txt", range(100))
    before = _open(tmp_path / "data", model)
    train, valid = _sides(before)
    assert (len(train), len(valid)) == (285, 15)

    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert _open(moved, model).identity()["sources"][0]["content"] == _saved(before)["sources"][0]["content"]
    _write(tmp_path, "moved/a.txt", range(40))
    _write(tmp_path, "moved/b.txt", range(260))
    after = _open(moved, model)
    new_train, new_valid = _sides(after)
    assert train < new_train and valid < new_valid and (len(new_train), len(new_valid)) == (380, 20)
    assert after.split_conflict(_saved(before)) is None


@pytest.mark.parametrize("shares", [[19, 1], [7, 3], [949, 50, 1], [8, 0, 1], [10**16, 10**15 + 1]])
def test_a_file_of_any_size_gets_its_shares(shares):
    whole = stable_assignment([("a", 3000)], shares).parts
    for size in (*range(25, 100, 7), 999, 1500):
        parts, borrowed = stable_assignment([("a", size)], shares)
        counts = np.bincount(parts, minlength=len(shares))
        assert np.abs(counts - size * np.array(shares, float) / sum(shares)).max() < 2
        assert (counts > 0).tolist() == [share > 0 for share in shares]
        assert np.flatnonzero(parts != whole[:size]).tolist() == [document for document, _ in borrowed]


def test_neither_tiny_files_nor_alternating_records_bias_the_split():
    parts = stable_assignment([(f"{n}.txt", 1) for n in range(4000)], [9, 1]).parts
    assert parts.mean() == pytest.approx(0.1, abs=0.015)
    held_out = np.flatnonzero(stable_assignment([("a", 4000)], [9, 1]).parts)
    assert (held_out % 2).mean() == pytest.approx(0.5, abs=0.08)


def test_every_use_of_aligned_files_holds_out_the_same_lines(tmp_path):
    for lang in ("en", "de"):
        _write(tmp_path, f"data/train.{lang}", range(100))
    pairs = [
        {"from": a, "to": b, "source": f"{tmp_path}/data/*.{a}", "target": f"{tmp_path}/data/*.{b}"}
        for a, b in (("en", "de"), ("de", "en"))
    ]
    corpora = _open(tmp_path / "data", "mbart", mono={"en": f"{tmp_path}/data/train.en"}, parallel=pairs)
    mono, forward, backward = map(_texts, corpora.valid.values())
    assert mono == forward == backward and len(mono) == 5


def test_the_windows_of_a_document_stay_together(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"first-{n} second-{n} third-{n}\n" for n in range(40)))
    _, valid = _sides(_open(tmp_path / "a.txt", "mbart", windows=True))
    assert len(valid) == 6 and len({text.partition("-")[2] for text in valid}) == 2


@BOTH_MODELS
@pytest.mark.parametrize(
    ("data", "name", "numbers", "reason"),
    [
        ({"split_by": "tokens"}, "b.txt", range(120), "a split by tokens"),
        ({"split_assignment": "shuffled"}, "b.txt", range(120), "deals all documents anew"),
        ({}, "b.txt", [500, *range(100)], "have moved"),
        ({}, "b.txt", range(1, 120), "have moved"),
        ({}, "renamed.txt", range(120), "is now called"),
        ({}, "b.txt", [*range(99), 500, 501], None),
    ],
)
def test_a_change_that_moves_text_across_the_split_is_found(tmp_path, model, data, name, numbers, reason):
    _write(tmp_path, "data/b.txt", range(100))
    before = _open(tmp_path / "data", model, **data)
    saved = _saved(before)
    assert before.split_conflict(saved) is None
    _write(tmp_path, "data/b.txt", numbers)
    (tmp_path / "data/b.txt").rename(tmp_path / "data" / name)
    found = _open(tmp_path / "data", model, **data).split_conflict(saved)
    assert found is None if reason is None else reason in found


def test_another_source_is_no_conflict_even_in_a_split_by_tokens(tmp_path):
    _write(tmp_path, "web/a.txt", range(100))
    _write(tmp_path, "books/b.txt", range(100))
    web, books = (_open(tmp_path / name, split_by="tokens") for name in ("web", "books"))
    assert books.split_conflict(_saved(web)) is None


@pytest.mark.parametrize("kind", [DocumentWindows, PackedWindows, StreamWindows])
def test_windows_of_a_split_keep_under_a_byte_a_document(kind):
    corpus = MemoryCorpus([3] * 100_000)
    corpus.files = [("a", 100_000)]
    kind(
        split_corpus(MemoryCorpus([3] * 4), [1, 1], by="documents")[0], 8
    )  # NumPy imports parts of itself late.
    tracemalloc.start()
    windows = kind(split_corpus(corpus, [99, 1], by="documents", assignment="stable")[0], 8)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert windows.num_targets >= 2 * 99_000 and kept_bytes < 100_000


@pytest.mark.parametrize("kind", [DocumentWindows, PackedWindows, StreamWindows])
def test_the_parts_of_many_blocks_predict_each_token_once(kind):
    lengths = np.random.default_rng(0).integers(0, 12, 1000).tolist()
    corpus = MemoryCorpus(lengths, first=0)
    found = []
    for part in split_corpus(corpus, [99, 1], by="documents"):
        windows = kind(part, 4, seed=1, mask_eod_loss=True)
        labels = np.concatenate([windows.read(range(n, len(windows), 50))["labels"] for n in range(50)])
        found += labels[labels != IGNORE_INDEX].tolist()
    assert sorted(found) == sorted(set(range(sum(lengths))) - set(corpus.document_starts.tolist()))
