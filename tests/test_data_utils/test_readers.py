"""Every format, clean and as people save it."""

import bz2
import codecs
import csv
import gzip
import json
import lzma
import random
import re

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from data_utils.errors import DataError
from data_utils.readers import ReadOptions, find_files, json_records, plain, read_text_file, read_texts
from tests.shared_data import shared_file
from tests.test_data_utils.corpus_helpers import read

DOCUMENTS = ['Café, "quoted"; 猫', ("Why?", "two\nlines")]
CLEAN = {
    "a.jsonl": '{"text": "Café, \\"quoted\\"; 猫"}\n{"prompt": "Why?", "text": "two\\nlines"}\n',
    "a.json": '[\n {"text": "Café, \\"quoted\\"; 猫"},\n {"prompt": "Why?", "text": "two\\nlines"}\n]\n',
    "a.csv": 'prompt,text\n,"Café, ""quoted""; 猫"\nWhy?,"two\nlines"\n',
    "a.tsv": 'prompt\ttext\n\tCafé, "quoted"; 猫\nWhy?\t"two\nlines"\n',
    "a.txt": "Café 猫 is the first line\n\nand the third\n",
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}


def saved(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, way):
    suffix = {"gzip": ".gz", "xz": ".XZ", "bzip2": ".bz2", "zstd": ".zst"}.get(way, "")
    path = saved(tmp_path, name + suffix, SAVED_AS[way](CLEAN[name]))
    assert read(path) == ([CLEAN[name]] if name == "a.txt" else DOCUMENTS)


@pytest.mark.parametrize(
    "table",
    [
        "id;text\n1;one, two\n2;three\n",
        "ID|Text \n1|one, two\n2|three\n",
        'id, text\n1, "one, two"\n2, three\n',
        'My export, of May\n\nid,TEXT\n1,"one, two"\n,\n2,three,\n',
        "sep=;\nid;text\n1;one, two\n2;three\n",
        'id,text\n1,"one, two"\n\ufeffid,text\n2,three\n',
    ],
)
def test_tables_with_other_separators_and_headers(tmp_path, table):
    assert read(saved(tmp_path, "a.csv", table)) == ["one, two", "three"]


def test_options_choose_keys_format_separator_quotes_and_encoding(tmp_path):
    record = saved(tmp_path, "a.dump", '{"prompt": "p", "q": "ask", "body": "b", "text": "t"}')
    assert read(record, format="json", text_key="body", prompt_key="q") == [("ask", "b")]
    assert read(record, format="json", prompt_key="") == ["t"]
    assert read(saved(tmp_path, "a.csv", 'id~text\n1~"Hi," I said'), delimiter="~", quotes=False) == [
        '"Hi," I said'
    ]
    assert read(saved(tmp_path, "a.txt", "café\n".encode("cp1252")), encoding="cp1252") == ["café\n"]


def test_a_stray_nul_is_text(tmp_path):
    assert read(saved(tmp_path, "a.csv", "text\na\0\n")) == ["a\0"]


@pytest.mark.parametrize("seed", range(40))
def test_plain_text_agrees_with_splitting_the_whole(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(plain, "_BLOCK_CHARS", rng.randint(4, 30))
    lines = [rng.choice(["", "", " \t", "x" + "é b" * rng.randint(0, 40)]) for _ in range(30)]
    text = "\n".join(["first", *lines] if seed % 2 else [*lines, "last"])
    path = saved(tmp_path, "a.txt", text)
    assert read(path) == [text.strip("\n") + "\n"]
    assert read(path, document="line") == [line for line in text.split("\n") if line.strip()]
    paragraphs = re.split(r"\n\n+", text.replace(" \t", "").strip("\n"))
    assert read(path, document="paragraph") == paragraphs


@pytest.mark.parametrize("seed", range(30))
def test_what_the_standard_writers_write_is_read_back(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(json_records, "_BLOCK_CHARS", rng.randint(2, 40))
    texts = ["x" + "".join(rng.choices('ab ,;\t\n"\\[]{}é😀\u2028', k=rng.randint(0, 60))) for _ in range(12)]
    rows = [{"id": rng.random(), "text": text, "tags": [None, {"a": False}]} for text in texts]
    style = {"ensure_ascii": seed % 2 == 0}
    lines = "".join(json.dumps(row, **style) + "\n" for row in rows)
    assert read(saved(tmp_path, "a.jsonl", lines)) == texts
    assert read(saved(tmp_path, "a.json", json.dumps(rows, indent=seed % 3 or None, **style))) == texts
    assert read(saved(tmp_path, "b.json", json.dumps(texts, **style))) == texts
    assert read(saved(tmp_path, "c.json", "\n".join(json.dumps(row, indent=1) for row in rows))) == texts
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=rng.choice(",;\t|"))
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / "a.csv") == texts


def test_parquet(tmp_path):
    texts = [f"row {number} é" for number in range(700)]
    table = pyarrow.table({"id": range(700), "Text": texts, "prompt": ["ask"] + [None] * 699})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=300)
    assert read(tmp_path / "a.parquet") == [("ask", texts[0]), *texts[1:]]


def test_real_files_agree_with_the_standard_library():
    lambada, hindi = shared_file("lambada/lambada_test.jsonl"), shared_file("alt/dev.hi")
    assert read(lambada) == [json.loads(line)["text"] for line in lambada.read_bytes().splitlines()]
    assert read(hindi, document="line") == [
        line.decode("utf-8-sig") for line in hindi.read_bytes().splitlines()
    ]


def test_folders_and_patterns(tmp_path):
    wanted = [saved(tmp_path, name, "x") for name in ("a/2.txt", "a/b/1.txt", "c.txt")]
    for name in (".hidden", ".git/config", "Thumbs.db", "out.bin", "out.idx", "out.tokenizer/t.txt"):
        saved(tmp_path, name, "x")
    saved(tmp_path, "next.megalm-parts/deep/er/part.txt", "x")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_files([tmp_path]) == wanted
    (tmp_path / "a/loop").unlink()
    assert find_files([f"{tmp_path}/**/*.txt"]) == wanted
    assert find_files([f"{tmp_path}/.git/*"]) == [tmp_path / ".git/config"]
    assert find_files([tmp_path / "c.txt", tmp_path / "a"]) == [wanted[2], *wanted[:2]]
    assert find_files([saved(tmp_path, "[x].txt", "x")]) == [tmp_path / "[x].txt"]


def test_read_texts_gives_prompts_and_texts(tmp_path):
    path = saved(tmp_path, "a.jsonl", CLEAN["a.jsonl"])
    assert list(read_texts([path], ReadOptions())) == [DOCUMENTS[0], *DOCUMENTS[1]]


@pytest.mark.parametrize("way", ["clean", "bom", "crlf", "utf-16", "utf-16-be", "utf-16 unmarked"])
def test_read_text_file(tmp_path, way):
    text = "\nname: café\nlr: 1e-3"
    assert read_text_file(saved(tmp_path, "a.yaml", SAVED_AS[way](text))) == text


def test_read_text_file_names_the_fault(tmp_path):
    with pytest.raises(DataError, match=r"a\.yaml, line 2: .*UTF-8"):
        read_text_file(saved(tmp_path, "a.yaml", "a: 1\nb: é\n".encode("cp1252")))
    with pytest.raises(DataError, match=r"b\.yaml cannot be read: No such file"):
        read_text_file(tmp_path / "b.yaml")
