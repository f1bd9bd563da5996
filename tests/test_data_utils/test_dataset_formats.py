"""Arrow files, dataset folders, list fields and raw token files, as pyarrow, `datasets` and NumPy write them."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from data_utils import DataError, ReadOptions, load_tokenizer, open_corpus
from data_utils.preparation import find_inputs, open_token_files
from data_utils.readers import find_files

BYTE = load_tokenizer("byte")
TEXTS = [f"Text {number}: äö\nmore" for number in range(300)]


def documents(path, tokenizer=BYTE, **options):
    corpus = open_corpus([path], tokenizer, ReadOptions(**options), workers=0)
    return [corpus[number].tolist() for number in range(len(corpus))]


def encoded(texts):
    return [[*BYTE.encode(text), BYTE.eod_id] for text in texts]


def write_table(path, columns):
    table = pa.table(columns)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif path.suffix == ".parquet":
        pa.parquet.write_table(table, path)
    else:
        write = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        with write(str(path), table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".feather"])
def test_text_lines_and_ids_give_the_same_documents(tmp_path, suffix):
    ids = [list(BYTE.encode(text)) for text in TEXTS]
    tables = {
        "text": {"text": TEXTS},
        "lines": {"text": [text.split("\n") for text in TEXTS] + [[]]},
        "ended": {"text": [text.splitlines(keepends=True) for text in TEXTS]},
        "ids": {"text": [*ids, []]},
        "padded": {
            "text": [[*row, 0] for row in ids],
            "attention_mask": [[1] * len(row) + [0] for row in ids],
        },
    }
    for name, columns in tables.items():
        assert documents(write_table(tmp_path / f"{name}{suffix}", columns)) == encoded(TEXTS), name


@pytest.mark.parametrize("suffix", [".jsonl", ".arrow"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": [[1, None]]}, "1: 'text' is a list, but neither"),
        ({"text": [["a", None]]}, "1: 'text' is a list, but neither"),
        ({"text": [[1, -100]]}, "1: 'text' is a list, but neither"),
        ({"text": [[1.5]]}, "neither|not text"),
        ({"input_ids": [["5", "7"]]}, "not of token ids as integers"),
        ({"text": [[9999]]}, "holds token id 9999"),
        ({"text": [[1]], "prompt": ["a"]}, "cannot follow a prompt"),
        ({"text": [[1]], "attention_mask": [[1, 1]]}, "a 0 or a 1 for each token"),
    ],
)
def test_a_bad_list_is_named(tmp_path, suffix, columns, message):
    with pytest.raises(DataError, match=message):
        documents(write_table(tmp_path / f"bad{suffix}", columns), text_key=next(iter(columns)))


@pytest.mark.parametrize("suffix", [".arrow", ".feather"])
def test_a_cut_arrow_file_is_refused(tmp_path, suffix):
    path = write_table(tmp_path / f"cut{suffix}", {"text": TEXTS})
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(DataError, match=r"cut off|not a readable Arrow"):
        documents(path)


def test_a_saved_dataset_is_read_without_its_metadata_and_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    train = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=train, test=train).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert documents(tmp_path / "train") == encoded(TEXTS)
    with pytest.raises(DataError, match=r"holds the splits train, test.*/train\."):
        documents(tmp_path)
    next(tmp_path.glob("train/data-00001*")).unlink()
    with pytest.raises(DataError, match="which is missing"):
        documents(tmp_path / "train")


def test_a_readme_is_no_document(tmp_path):
    for name in (
        "set/README.md",
        "set/en/README.md",
        "set/en/a.jsonl",
        "code/LICENSE",
        "code/lib/README.md",
        "code/a.py",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('"text"')

    def found(name):
        return [str(path.relative_to(tmp_path)) for path in find_files([tmp_path / name])]

    assert found("set") == found("set/**") == ["set/en/a.jsonl"]
    assert found("code") == ["code/a.py", "code/lib/README.md"]
    assert found("set/README.md") == ["set/README.md"]


class WideTokenizer:
    name, vocab_size, eod_id, fingerprint = "wide", 60000, 50256, "wide"


def write_tokens(path, tokens, dtype, magic=None):
    header = np.zeros(256 if magic else 0, np.int32)
    if magic:
        header[:3] = (*magic, len(tokens))
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def in_place(path, **options):
    return open_token_files(find_inputs([path]), WideTokenizer(), ReadOptions(**options), "tokens")


@pytest.mark.parametrize(
    ("suffix", "dtype", "magic"),
    [
        (".bin", "uint16", None),
        (".npy", "uint32", None),
        (".bin", "uint16", (20240520, 1)),
        (".bin", "uint32", (20240801, 7)),
    ],
)
def test_token_files_are_read_in_place_as_they_are_copied(tmp_path, suffix, dtype, magic):
    random = np.random.default_rng(0)
    tokens = random.integers(50000, size=40000)
    tokens[[*random.integers(40000, size=50), 16999]] = WideTokenizer.eod_id
    tokens[0] = 0x8B1F  # As a gzip file begins.
    (folder := tmp_path / "data").mkdir()
    for number, shard in enumerate(np.split(tokens, [17000, 17003])):
        write_tokens(folder / f"part-{number}{suffix}", shard, dtype, magic)
        if suffix == ".npy":
            (folder / f"part-{number}.csv.gz").write_bytes(gzip.compress(b"0,5,id,source,1\n"))
    options = {} if magic else {"token_dtype": dtype}
    corpus = in_place(folder / f"*{suffix}", **options)
    places = random.integers(40000, size=(7, 9))
    assert (corpus.tokens[places] == tokens[places]).all()
    assert corpus.tokens[16990:17010].tolist() == tokens[16990:17010].tolist()

    corpus.find_documents(WideTokenizer.eod_id, tmp_path / "cache")
    starts = sorted({0, 17003, 40000, *(np.flatnonzero(tokens == WideTokenizer.eod_id) + 1)})
    copied = open_corpus([folder], WideTokenizer(), ReadOptions(**options), workers=0)
    assert corpus.document_starts.tolist() == copied.document_starts.tolist() == starts
    assert (copied.tokens == tokens).all()
    assert corpus.files == copied.files


def test_the_dtype_is_never_guessed(tmp_path):
    tokens = np.arange(1000, 1101)
    narrow, wide = (
        write_tokens(tmp_path / "a.bin", tokens, "<u2"),
        write_tokens(tmp_path / "b.npy", tokens, "<u4"),
    )
    for path in (narrow, wide):
        with pytest.raises(DataError, match="state their width: token_dtype='uint16' or uint32"):
            documents(path, WideTokenizer())
    with pytest.raises(DataError, match="seems to hold uint32"):
        in_place(wide, token_dtype="uint16")
    with pytest.raises(DataError, match="no whole number of uint32"):
        in_place(narrow, token_dtype="uint32")
    with pytest.raises(DataError, match="read as uint32, holds token id"):
        in_place(write_tokens(narrow, tokens[1:], "<u2"), token_dtype="uint32")
    write_tokens(narrow, tokens, "<u2", (20240520, 1))
    narrow.write_bytes(narrow.read_bytes()[:-2])
    for read in (in_place, lambda path: documents(path, WideTokenizer())):
        with pytest.raises(DataError, match="its header calls for 101 tokens"):
            read(narrow)
