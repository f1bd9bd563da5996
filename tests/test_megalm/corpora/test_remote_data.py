"""Data on a real S3 server on loopback, against its local copy."""

import gzip
import json
import os
import pickle
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from data_utils import (
    Blend,
    CorpusWriter,
    DataError,
    IndexedCorpus,
    PackedWindows,
    load_tokenizer,
    open_corpus,
    prepare,
)
from data_utils.remote import BLOCK_BYTES, remote_session, requests, stores
from data_utils.seq2seq import open_mono
from data_utils.storage import open_file_system
from megalm.runtime.errors import UserError
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import TEXT, assert_same_run, tiny
from tests.s3 import KEY, SECRET, s3  # noqa: F401
from tests.test_data_utils.test_dataset_formats import TEXTS, write_table, write_tokens

BYTE = load_tokenizer("byte")


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3.new_bucket()


def upload(folder, bucket):
    files, root = open_file_system(bucket)
    files.pipe(
        {
            f"{root}/{path.relative_to(folder)}": path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
    )


def write_corpus(prefix, seed=0, documents=100):
    random = np.random.default_rng(seed)
    with CorpusWriter(prefix, BYTE) as writer:
        for _ in range(documents):
            writer.add_document(random.integers(256, size=1000), prompt_length=3)
    return IndexedCorpus(prefix)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each range that is requested from S3."""
    sizes, read = [], stores._S3Bucket.read

    def counted(self, key, version, start, stop):
        sizes.append(stop - start)
        return read(self, key, version, start, stop)

    monkeypatch.setattr(stores._S3Bucket, "read", counted)
    return sizes


def test_samples_cost_one_small_request_cold_and_none_warm(tmp_path, bucket, fetched):
    local = [write_corpus(tmp_path / "data" / name, seed) for seed, name in enumerate("ab")]
    upload(tmp_path / "data", bucket)
    with remote_session(tmp_path / "cache"):
        remote = [IndexedCorpus(f"{bucket}/{name}") for name in ("a", "b.idx")]
    assert [corpus.fingerprint for corpus in remote] == [corpus.fingerprint for corpus in local]
    expected, blend = (
        Blend([PackedWindows(corpus, 3000, seed=1) for corpus in own]) for own in (local, remote)
    )
    for most_requests in (8, 0):
        fetched.clear()
        np.testing.assert_equal(blend.read(range(8)), expected.read(range(8)))
        assert len(fetched) <= most_requests
        assert sum(fetched) <= most_requests * 2 * BLOCK_BYTES
    assert pickle.loads(pickle.dumps(remote[0]))[-1].tolist() == local[0][-1].tolist()


def test_a_cache_smaller_than_the_corpus_gives_the_same_tokens(tmp_path, bucket):
    tokens = write_corpus(tmp_path / "data/a", documents=200).tokens
    upload(tmp_path / "data", bucket)
    with remote_session(tmp_path / "cache", range_cache_gib=2**-11):
        remote = IndexedCorpus(f"{bucket}/a").tokens
    random = np.random.default_rng(0)
    for _ in range(6):
        places = random.integers(len(tokens) - 9000, size=(4, 1)) + np.arange(9000)
        assert (remote[places] == tokens[places]).all()
    assert (np.asarray(remote) == tokens).all()
    assert (tmp_path / "cache/ranges/blocks").stat().st_size <= 2**19


@pytest.mark.parametrize("store", ["s3", "file"])
def test_a_replaced_object_is_never_served_stale_or_mixed(tmp_path, bucket, store):
    url = f"{bucket}/a" if store == "s3" else f"file://{tmp_path}/a"
    first = write_corpus(tmp_path / "a")[0].tolist()
    upload(tmp_path, bucket)
    old = IndexedCorpus(url)
    assert old[0].tolist() == first
    second = write_corpus(tmp_path / "a", seed=1)[0].tolist()
    upload(tmp_path, bucket)
    assert IndexedCorpus(url)[0].tolist() == second
    with pytest.raises(DataError, match=r"a\.bin was replaced"):
        old[-1]


def test_an_outage_stalls_and_says_so_and_a_long_one_fails(tmp_path, s3, bucket, monkeypatch, caplog):  # noqa: F811
    local = write_corpus(tmp_path / "a")
    upload(tmp_path, bucket)
    remote = IndexedCorpus(f"{bucket}/a")
    monkeypatch.setattr(requests, "_FIRST_NOTE_S", 0.05)
    s3.suspend()
    try:
        with (
            remote_session(timeout=0.2),
            pytest.raises(DataError, match=r"no answer.*after trying for 0.2 s"),
        ):
            IndexedCorpus(f"{bucket}/a")
        caplog.clear()
    finally:
        threading.Timer(0.5, s3.resume).start()
    assert remote[50].tolist() == local[50].tolist()
    assert "a.bin cannot be read (no answer)" in caplog.text
    assert "answers again" in caplog.text


def test_only_passing_failures_are_tried_again_and_none_is_quoted(monkeypatch):
    from botocore.exceptions import ClientError, EndpointConnectionError, NoCredentialsError
    from s3fs.errors import translate_boto_error

    def answer(code, status):
        response = {
            "Error": {"Code": code, "Message": SECRET},
            "ResponseMetadata": {"HTTPStatusCode": status},
        }
        return translate_boto_error(ClientError(response, "GetObject"))

    def send(*outcomes):
        return requests.send_all([requests.Request("s3://b/a", mock.Mock(side_effect=outcomes))], 60)

    monkeypatch.setattr(requests, "_FIRST_PAUSE_S", 0.001)
    passing = [EndpointConnectionError(endpoint_url="x"), answer("SlowDown", 503), ConnectionResetError()]
    assert send(*passing, b"data") == [b"data"]
    for error in (answer("AccessDenied", 403), answer("ExpiredToken", 400), NoCredentialsError()):
        with pytest.raises(DataError, match="Access to s3://b/a is denied") as raised:
            send(error, b"data")
        assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{}/nothing", "nothing does not exist"),
        ("{}/*.jsonl", "matches no file"),
        ("{}-missing/corpus", "corpus does not exist"),
        ("{}/half", r"half\.bin has no half\.idx"),
        (f"s3://{KEY}:{SECRET}@bucket/corpus", "put the credentials in the environment"),
        (f"s3://{KEY}:ab/{SECRET}@bucket/corpus", "put the credentials in the environment"),
        (f"{{}}/a.jsonl?X-Amz-Signature={SECRET}", "put the credentials in the environment"),
    ],
)
def test_a_wrong_url_is_refused_before_anything_is_written(tmp_path, bucket, url, message):
    open_file_system(bucket)[0].pipe(f"{bucket}/half.bin", b"12")
    kind = UserError if SECRET in url else DataError  # A secret is refused as soon as the config is read.
    with pytest.raises(kind, match=message) as raised:
        train(tiny(tmp_path / "run", data={"train": url.format(bucket)}))
    assert SECRET not in str(raised.value)
    assert not list(tmp_path.rglob("*.yaml"))


def test_raw_files_are_streamed_once(tmp_path, bucket, fetched):
    (folder := tmp_path / "raw/set").mkdir(parents=True)
    write_corpus(folder / "prepared", documents=1)
    (folder / "README.md").write_text("A card.")
    (folder / "a.txt").write_text(Path(TEXT).read_text() * 5)
    (folder / "sub").mkdir()
    (folder / "sub/b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "b"}).encode()))
    for name in ("c.parquet", "d.arrow", "e.feather"):
        write_table(folder / name, {"text": TEXTS})
    upload(tmp_path / "raw", bucket)
    for name in ("set/", "set/**/*.gz", "set/c.parquet"):
        local, remote = (open_corpus([f"{root}/{name}"], BYTE) for root in (tmp_path / "raw", bucket))
        assert (remote.fingerprint, remote.files) == (local.fingerprint, local.files)
    tagged = load_tokenizer("byte", langs=["en"])
    fetched.clear()
    open_corpus([f"{bucket}/set"], BYTE)
    assert not fetched

    local, remote = (
        open_mono([f"{root}/set/*.parquet"], "en", tagged) for root in (tmp_path / "raw", bucket)
    )
    assert remote.fingerprint == local.fingerprint

    local, remote = (
        prepare([f"{root}/set/*.idx", f"{root}/set/*.arrow"], tmp_path / "merged", BYTE)
        for root in (tmp_path / "raw", bucket)
    )
    assert remote == local
    with pytest.raises(DataError, match="is a URL"):
        prepare([TEXT], f"{bucket}/output", BYTE)


def _train(config, environment):
    with mock.patch.dict(os.environ, environment):
        open_file_system("s3://")[0].clear_instance_cache()  # This rank may have known another server.
        train(config)


def test_a_run_is_the_same_on_the_local_and_the_remote_copy(tmp_path, s3, bucket):  # noqa: F811
    write_corpus(tmp_path / "data/web", documents=40)
    for number in range(2):
        tokens = np.random.default_rng(number).integers(BYTE.vocab_size, size=5000)
        write_tokens(tmp_path / f"data/shard-{number}.bin", tokens, "<u2")
    upload(tmp_path / "data", bucket)

    def run(name, root, steps):
        sources = [{"path": f"{root}/{path}", "weight": 1} for path in ("web", "shard-*.bin")]
        data = {"train": sources, "token_dtype": "uint16", "tokenizer": None, "prefetch": None}
        data |= {"split_by": "documents", "reset_attention": True, "cache_dir": str(tmp_path / "cache")}
        length = {"steps": steps, "eval_every": 2, "eval_samples": 8}
        config = tiny(tmp_path / name, data=data, train=length, optim={"decay_steps": 6})
        on_ranks(2, _train, config, s3.environment)

    run("local", tmp_path / "data", 6)
    for root, steps in ((bucket, 4), (tmp_path / "data", 6)):
        run("moved", root, steps)
    assert_same_run(tmp_path / "moved", tmp_path / "local", tolerance=0)
    assert (tmp_path / "cache/ranges/blocks").exists()
    written = [path.read_bytes() for path in (tmp_path / "moved").rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in written for secret in (KEY, SECRET))
