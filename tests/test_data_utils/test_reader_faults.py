"""Bad records, damaged files and limits."""

import gzip
import io
import lzma
import os
import random
import sys
import time
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from data_utils.errors import DataError
from data_utils.readers import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    ReadOptions,
    check_options_apply,
    find_files,
    open_source,
    read_records,
)
from tests.test_data_utils.corpus_helpers import read
from tests.test_data_utils.test_readers import CLEAN, saved


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"text": null}', "'text' is null"),
        ("a.jsonl", b'{"body": "x"}', r"no key 'text' \(found: 'body'\).*text_key"),
        ("a.jsonl", b'{"text": "cut o', "not valid JSON: unterminated string"),
        ("a.jsonl", b"// note", "not valid JSON: .*'// note'"),
        ("a.jsonl", b'{"text": "x", "prompt": 3}', "'prompt' is a number"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "not valid Unicode"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "encoding='cp1252'"),
        ("a.jsonl", b"12", "is a number"),
        ("a.json", b'{"text": ["x", 1]},', "'text' is a list"),
        ("a.csv", b"2,one,two", "3 cells and the header 2"),
        ("a.csv", b"2", "1 cells"),
        ("a.csv", b'2,"Hi," I said', "quotes=False"),
        ("a.csv", b"2,caf\xe9", "encoding='cp1252'"),
        ("a.txt", b"caf\xe9", "encoding='cp1252'"),
    ],
)
def test_a_bad_record_names_file_line_and_cause_or_is_skipped_and_counted(tmp_path, name, bad, cause):
    before, after = {
        "a.jsonl": (b'\n{"text": "a"}', b'{"text": "b"}'),
        "a.json": (b'[\n{"text": "a"},', b'{"text": "b"}]'),
        "a.csv": (b"id,text\n1,a", b"3,b"),
        "a.txt": (b"\na", b"b"),
    }[name]
    path = saved(tmp_path, name, b"\n".join([before, bad, after]))
    with pytest.raises(DataError, match=f"{name}, line 3: .*{cause}.*skip_bad_records=True"):
        read(path, document="line")
    counts = Counter()
    assert read(path, counts, document="line", skip_bad_records=True) == ["a", "b"]
    assert counts["bad_records"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the file ends inside the array"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: .*expecting ','"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: the quote marks do not pair up"),
        ("a.csv", "id;body\n1;a\n", r"no column 'text' \(found: 'id', 'body'\)"),
        ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
        ("a.txt", b"PK\x03\x04 a spreadsheet", "does not look like text"),
        ("a.txt", bytes(64), "does not look like text"),
        ("a.parquet", "text\na\n", "not a readable Parquet file"),
        ("a.npy", "1 2 3", r"not a readable \.npy file"),
    ],
)
def test_faults_that_skipping_cannot_pass(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(tmp_path, name, content), skip_bad_records=True)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstandard.compress])
def test_a_compressed_file_that_was_cut_off_is_refused(tmp_path, compress):
    data = compress(random.Random(0).randbytes(5000).hex().encode())
    for size in (20, len(data) // 2, len(data) - 1):
        with pytest.raises(DataError, match="damaged or cut off"):
            read(saved(tmp_path, "a.txt", data[:size]))


def test_parquet_faults(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", None, "b"], "id": [1, 2, 3]}), path)
    with pytest.raises(DataError, match="row 2: 'text' is null"):
        read(path)
    assert read(path, skip_bad_records=True) == ["a", "b"]
    with pytest.raises(DataError, match="column 'id' holds int64"):
        read(path, text_key="id")


def test_a_table_with_no_rows_is_reported(tmp_path, caplog):
    assert read(saved(tmp_path, "a.csv", "id,text\n")) == []
    assert "a.csv has no record" in caplog.text


@pytest.mark.parametrize(("name", "module"), [("a.parquet", "pyarrow"), ("a.txt.zst", "zstandard")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, name, module):
    path = saved(tmp_path, name, zstandard.compress(b"x") if module == "zstandard" else b"PAR1")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f"pip install {module}"):
        read(path)


@pytest.mark.parametrize("wrap", ["%s", "[%s]"])
def test_nesting_limit(tmp_path, wrap):
    def nested(depth):
        return saved(
            tmp_path, "a.json", wrap % f'{{"text": "a", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'
        )

    assert read(nested(MAX_NESTING)) == ["a"]
    for depth in (MAX_NESTING + 1, 10**6):
        with pytest.raises(DataError, match=f"line 1: .*limit of {MAX_NESTING} levels"):
            read(nested(depth))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'text\n"')]
)
def test_an_endless_record_is_refused_without_reading_it_all(tmp_path, name, start):
    path = saved(
        tmp_path, name, zstandard.compress(start.encode()) + zstandard.compress(b"a" * 2**20) * 50_000
    )
    began = time.process_time()
    with pytest.raises(DataError, match=f"limit of {MAX_RECORD_CHARS:,} characters"):
        read(path)
    assert time.process_time() - began < 10


def test_pickled_code_in_a_shard_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", np.array([MakesFolder()], object))
    with pytest.raises(DataError, match="pickled code is never run"):
        read(tmp_path / "a.npy")
    assert not (tmp_path / "ran").exists()


def _binary_samples():
    flat, ragged, table = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.save(flat, np.arange(12, dtype=np.uint16).reshape(3, 4))
    np.save(ragged, np.array([np.arange(3), [4, 5]], object))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "bc"]}), table)
    return {"flat.npy": flat.getvalue(), "ragged.npy": ragged.getvalue(), "a.parquet": table.getvalue()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*CLEAN, "flat.npy", "ragged.npy", "a.parquet"])
def test_random_damage_gives_records_or_a_data_error(tmp_path, name):
    clean = CLEAN[name].encode() if name in CLEAN else _binary_samples()[name]
    rng, refused = random.Random(name), 0
    for _ in range(int(os.environ.get("MEGALM_FUZZ_ROUNDS", 150))):
        data = bytearray(clean)
        place = rng.randrange(len(data))
        data[place : place + rng.randint(0, 3)] = rng.randbytes(rng.randint(0, 3))
        try:
            with open_source(saved(tmp_path, name, bytes(data)), ReadOptions(), Counter()) as source:
                list(read_records(source))
        except DataError as error:
            assert name in str(error)
            refused += 1
    assert refused


def test_missing_and_empty_inputs(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    saved(tmp_path, "empty.txt", "")
    causes = {
        "no.txt": "does not exist",
        "empty.txt": "is empty",
        "folder": "no file",
        "*.csv": "no file",
        "pipe": "a pipe",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            find_files([tmp_path / name])
    with pytest.raises(DataError, match="No input"):
        find_files([])


@pytest.mark.parametrize(
    "option", [{"document": "page"}, {"format": "xml"}, {"delimiter": "ab"}, {"encoding": "x"}]
)
def test_bad_options(option):
    with pytest.raises(DataError, match=next(iter(option))):
        ReadOptions(**option)


def test_an_option_that_no_input_uses_is_refused(tmp_path):
    with pytest.raises(DataError, match="text_key is for"):
        check_options_apply([tmp_path / "a.txt"], ReadOptions(text_key="body"))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"id,type,content\n1,text,Hello\n2,image,cat.png\n", "'content'.*If the header is line 2"),
        ("a.csv", b"id,text,label\n0,a,b\n1,Hello\nworld,pos\n", "line 3: the row has 2 cells"),
        ("a.csv", b"id,text,label\n0,a,b\n1,Hello, world,\n", "line 3: the row has 4 cells"),
        ("a.tsv", b'id\ttext\n1\t"Open\n2\tbetween\n3\tclose"\n', "line 2: a quote mark joins"),
        ("a.txt", "Привет мир".encode("utf-16-le"), "does not look like text"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        _texts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Text,,\nid,text,label\n1,a,x\n2,b,y\n"),
        ("a.csv", "text\na\nText\nb\n"),
        ("a.csv", "id,text\n1,a,\n2,b,\n"),
        ("a.txt", "a\n\ufeffb\n"),
    ],
)
def test_titles_and_joined_files(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert _texts(tmp_path / name) == ["a", "b"]


def _texts(path):
    with open_source(path, ReadOptions(document="line"), Counter()) as source:
        return [record.text for record in read_records(source)]


def test_a_prepared_corpus_in_a_folder_is_not_left_out_in_silence(tmp_path, caplog):
    for name in ("notes.txt", "web.bin", "web.idx"):
        (tmp_path / name).write_text("x")
    assert find_files([tmp_path]) == [tmp_path / "notes.txt"]
    assert f"{tmp_path / 'web'} is left out" in caplog.text
