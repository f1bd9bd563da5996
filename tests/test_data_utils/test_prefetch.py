"""Prefetching changes when batches are made, and nothing else."""

import queue
import random
import subprocess
import sys
import threading

import pytest

from data_utils.errors import DataError
from data_utils.prefetch import Prefetcher
from tests.shared_data import REPO


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_any_order_of_indices_gives_their_results(depth):
    rng, index = random.Random(depth), 0
    with Prefetcher(lambda number: number * number, depth) as prefetcher:
        for _ in range(300):
            index = max(0, index + rng.choice([1, 1, 1, 0, 2, -1, -7, 50]))
            assert prefetcher.get(index) == index * index


def test_it_works_ahead_by_its_depth_and_fetches_each_index_once():
    fetched = queue.Queue()
    with Prefetcher(fetched.put, depth=2) as prefetcher:
        prefetcher.get(10)
        assert [fetched.get(timeout=10) for _ in range(3)] == [10, 11, 12]
        prefetcher.get(11)
        assert fetched.get(timeout=10) == 13
    assert fetched.empty()


def test_an_error_comes_only_at_its_own_index():
    def fetch(index):
        if index == 2:
            raise DataError("bad batch")
        return index

    with Prefetcher(fetch) as prefetcher:
        assert [prefetcher.get(0), prefetcher.get(1)] == [0, 1]
        with pytest.raises(DataError, match="bad batch"):
            prefetcher.get(2)
        assert prefetcher.get(3) == 3


@pytest.mark.parametrize("depth", [0, 2])
def test_closing_ends_the_thread(depth):
    prefetcher = Prefetcher(lambda _: threading.current_thread(), depth)
    worker = prefetcher.get(0)
    prefetcher.close()
    prefetcher.close()
    assert not worker.is_alive() if depth else worker is threading.current_thread()
    with pytest.raises(RuntimeError, match="closed"):
        prefetcher.get(1)


def test_a_fetch_that_hangs_does_not_keep_a_failed_job_alive():
    code = (
        "import time; from data_utils.prefetch import Prefetcher\n"
        "Prefetcher(lambda index: time.sleep(600 * index)).get(0); raise SystemExit(3)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=REPO, timeout=60).returncode == 3


def test_a_negative_depth_is_refused():
    with pytest.raises(DataError, match="depth is -1"):
        Prefetcher(str, -1)
