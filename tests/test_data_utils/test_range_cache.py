"""The range cache on its own: it returns what was stored or nothing, within its size, whatever befalls its file."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_utils import DataError
from data_utils.remote.range_cache import BLOCK_BYTES, RangeCache


def block(number):
    source = random.Random(number)
    return source.randbytes(source.choice([BLOCK_BYTES, source.randint(1, BLOCK_BYTES)]))


def use(cache, number):
    """Read a block as a rank does, and return whether it was cached."""
    expected = block(number)
    found = cache.get(str(number), len(expected))
    assert found in (None, expected)
    if found is None:
        cache.put(str(number), expected)
    return found is not None


@pytest.mark.parametrize("seed", range(4))
def test_damage_and_resizing_only_cause_misses(tmp_path, seed):
    path, source, hits = tmp_path / "blocks", random.Random(seed), 0
    for _ in range(8):
        size = source.randint(2**19, 2**21)
        cache = RangeCache(path, size)
        for _ in range(150):
            hits += use(cache, source.randrange(100))
            assert path.stat().st_size <= size
            if source.random() < 0.1:  # A write that a kill cut short, or a lost tail.
                with open(path, "r+b") as file:
                    file.seek(source.randrange(4096, size - 2**18))
                    file.write(source.randbytes(5000)) if source.random() < 0.8 else file.truncate()
    assert hits > 50


def test_users_that_race_never_see_another_block(tmp_path):
    def work(seed):
        cache, source = RangeCache(tmp_path / "blocks", 2**19), random.Random(seed)
        return sum(use(cache, source.randrange(24)) for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_what_fits_is_kept_for_the_next_process(tmp_path):
    assert not any(use(RangeCache(tmp_path / "blocks", 2**24), number) for number in range(300))
    assert all(use(RangeCache(tmp_path / "blocks", 2**24), number) for number in range(300))


def test_a_file_or_link_that_megalm_did_not_write_is_left_alone(tmp_path):
    (tmp_path / "own").write_bytes(b"mine" * 2**18)
    (tmp_path / "link").symlink_to(tmp_path / "own")
    for name in ("own", "link"):
        with pytest.raises(DataError, match=name):
            RangeCache(tmp_path / name, 2**19)
    assert (tmp_path / "own").read_bytes() == b"mine" * 2**18


def test_a_full_disk_gives_one_warning(tmp_path, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = RangeCache(tmp_path / "blocks", 2**20)
    monkeypatch.setattr(os, "pwrite", no_space)
    assert not any(use(cache, 1) for _ in range(3))
    assert caplog.text.count("No space left") == 1
