"""Which files of an encoder-decoder are paired, and what is too long to be an example."""

import numpy as np
import pytest

from data_utils import DataError, ReadOptions, load_tokenizer
from data_utils.seq2seq import corpora, open_mono, open_parallel, pair_files

BYTE = load_tokenizer("byte", langs=["en", "fr"])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _write(folder, *names, text="a\n"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("source", "target", "pairs"),
    [
        (["*.en"], ["*.fr"], "train.en train.fr train.extra.en train.extra.fr"),
        (["*.en"], ["*.fr"], "t.en-fr.en t.en-fr.fr t.en-fr.extra.en t.en-fr.extra.fr"),
        (["*.src*"], ["*.tgt"], "a.src.gz a.tgt a.sub.src a.sub.tgt"),
        (["en"], ["fr"], "en/a.en fr/a.fr en/a.f.en fr/a.f.fr en/x/1.en fr/x/1.fr"),
        (["*/en/*"], ["*/fr/*"], "news/en/1 news/fr/1 web/en/2 web/fr/2"),
        (["*En.txt"], ["*Fr.txt"], "aEn.txt aFr.txt aExtraEn.txt aExtraFr.txt"),
        (["*.l1"], ["*.l2"], "1.l1 1.l2 2.l1 2.l2 3.l1 3.l2"),
        (["*.en"], ["a.fr", "a.extra.fr"], "a.en a.fr a.extra.en a.extra.fr"),
        (["one", "*.en"], ["un", "*.fr"], "one un a.en a.fr a.extra.en a.extra.fr"),
        (["one", "two"], ["un", "deux"], "one un two deux"),
    ],
)
def test_each_line_meets_its_translation(tmp_path, source, target, pairs):
    names = pairs.split()
    for number, name in enumerate(names):
        _write(tmp_path, name, text=f"{number // 2}\n")
    lines = open_parallel(source, target, ("en", "fr"), BYTE)
    assert sorted(lines.read(np.arange(len(lines)))) == [[str(n), str(n)] for n in range(len(names) // 2)]


def test_files_whose_names_do_not_pair_are_refused(tmp_path):
    _write(tmp_path, "a.en", "b.en", "a.fr", "c.fr")
    with pytest.raises(DataError, match=r"b\.en has no target file .* c\.fr has no source file"):
        pair_files(["*.en"], ["*.fr"])


def test_sides_in_other_shards_are_read_end_to_end_unless_their_order_is_in_doubt(tmp_path):
    _write(tmp_path, "t.en.0", "t.en.1", "t.fr.0", "t.fr.1", "t.fr.2")
    assert [path.name for path in pair_files(["t.en.*"], ["t.fr.*"])[1]] == ["t.fr.0", "t.fr.1", "t.fr.2"]
    _write(tmp_path, "t.en", "t.extra.en", "t.fr", "t.extra.0.fr", "t.extra.1.fr")
    with pytest.raises(DataError, match="do not show which lines go together"):
        pair_files(["*.en"], ["*.fr"])


@pytest.mark.parametrize(
    ("reading", "text", "message"),
    [
        (ReadOptions(document="paragraph"), "a\n\n" + "word\n" * 300, "paragraph 2 is longer than 1,000"),
        (ReadOptions(skip_bad_records=True), "word " * 300, "line 1 is longer than 1,000"),
    ],
)
def test_an_example_too_long_for_memory_is_refused(tmp_path, monkeypatch, reading, text, message):
    monkeypatch.setattr(corpora, "MAX_RECORD_CHARS", 1000)
    _write(tmp_path, "a.txt", text=text)
    with pytest.raises(DataError, match=message):
        open_mono(["a.txt"], "en", BYTE, reading=reading)
