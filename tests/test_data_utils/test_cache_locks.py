"""Waiting for the holder of a cache lock: for as long as it makes progress, and from any host."""

import fcntl
import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_utils.errors import DataError
from data_utils.preparation import batches, locks, open_corpus, prepare
from tests.test_data_utils.corpus_helpers import CodePoints, wait_for, write_jsonl


@pytest.fixture(autouse=True, params=["locks that all hosts see", "locks that hold within a host"])
def quick_locks(request, monkeypatch):
    monkeypatch.setattr(locks, "_STATUS_EVERY_S", 0.01)
    if "within a host" in request.param:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_a_stuck_holder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_STUCK_AFTER_S", 0.1)
    source, gate = write_jsonl(tmp_path / "a.jsonl", ["<wait>"]), tmp_path / "gate"
    gate.touch()
    with ThreadPoolExecutor(1) as threads:
        holder = threads.submit(
            open_corpus, [source], CodePoints(gate=str(gate)), cache_dir=tmp_path / "cache"
        )
        try:
            wait_for(lambda: any(tmp_path.glob("gate.reached.*")))
            name = re.escape(f"process {os.getpid()} on {socket.gethostname()}")
            with pytest.raises(DataError, match=f"held by {name}.* no progress .* End that process"):
                open_corpus([source], CodePoints(), cache_dir=tmp_path / "cache")
        finally:
            gate.unlink()
        assert len(holder.result()) == 1


def test_a_slow_holder_is_waited_for_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_STUCK_AFTER_S", 1.0)
    monkeypatch.setattr(batches, "_BATCH_PIECES", 1)
    source, started = write_jsonl(tmp_path / "a.jsonl", ["text"] * 30), threading.Event()

    class Slow(CodePoints):
        def encode_batch(self, texts):
            started.set()
            time.sleep(0.05)
            return super().encode_batch(texts)

    with ThreadPoolExecutor(1) as threads:
        holder, tokenizer = (
            threads.submit(open_corpus, [source], Slow(), cache_dir=tmp_path / "c"),
            CodePoints(),
        )
        assert started.wait(60)
        assert (
            open_corpus([source], tokenizer, cache_dir=tmp_path / "c").fingerprint
            == holder.result().fingerprint
        )
    assert tokenizer.calls == 0


def test_a_holder_that_was_superseded_stops_and_leaves_the_folder_alone(tmp_path):
    status = tmp_path / "out.megalm-parts/merge.lock.holder"

    class Suspended(CodePoints):
        def encode_batch(self, texts):
            status.write_text("process 1 on another-host\n")
            time.sleep(0.02)
            return super().encode_batch(texts)

    with pytest.raises(DataError, match="has lost the lock"):
        prepare([write_jsonl(tmp_path / "a.jsonl", ["text"])], tmp_path / "out", Suspended())
    assert status.exists()
    assert not (tmp_path / "out.idx").exists()
