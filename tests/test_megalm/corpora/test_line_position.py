"""An encoder-decoder that resumes with other batches reads exactly what it has not read yet."""

import json
import shutil
from collections import Counter

import pytest

from data_utils import load_tokenizer
from data_utils.sampling import Schedule
from data_utils.seq2seq import batches as batches_module
from megalm import load_config
from megalm.corpora import LinePosition, choose_tokenizer, open_corpora
from tests.runs import tiny
from tests.shared_data import REPO

SIZES = {"a": 230, "b": 90}
TOKENIZER = load_tokenizer("byte", langs=["en", "de"])


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(batches_module, "_POOL", 100)
    monkeypatch.setattr(batches_module, "_BATCHES_IN_POOL", 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for name, size in SIZES.items():
        (folder / f"{name}.en").write_text("".join(f"{name}{n}\n" for n in range(size)))
        (folder / f"{name}.de").write_text("".join("x" * (1 + n * 7 % 50) + "\n" for n in range(size)))
    return folder


class _Reader:
    """Takes steps as a run does, and passes its position through JSON at each change."""

    def __init__(self, folder):
        self.folder, self.step, self.position, self.read = folder, 0, None, []

    def resume(self, names="a", order="shuffled", batch=None, tokens=None):
        sides = [(f"{self.folder}/{name}.en", f"{self.folder}/{name}.de") for name in names]
        pairs = [{"from": "en", "to": "de", "source": source, "target": target} for source, target in sides]
        config = tiny(
            self.folder,
            model={"arch": "mbart"},
            data={"train": [], "parallel": pairs, "split": None, "seq_len": 64, "order": order},
            train={"global_batch": batch, "global_tokens": tokens},
        )
        position = LinePosition(config, open_corpora(config, TOKENIZER))
        if self.position:
            position.load_state_dict(json.loads(json.dumps(self.position.state_dict(self.step))))
        self.position = position
        return self

    def take(self, steps):
        for _ in range(steps):
            self.step += 1
            corpora, batch = self.position.batch(self.step)
            for row, corpus in enumerate(batch.corpora):
                self.read += corpora[corpus].read(batch.numbers[row : row + 1])
        return self

    def sources(self, name, at_least):
        while len(own := [source for source, _ in self.read if source[0] == name]) < at_least:
            self.take(1)
        return own


def _epoch(name):
    return Counter(f"{name}{n}" for n in range(SIZES[name]))


@pytest.mark.parametrize("order", ["shuffled", "sorted", "bucketed"])
@pytest.mark.parametrize("size", [{"batch": 15}, {"tokens": 300}, {"tokens": 40}], ids=str)
def test_the_rest_of_the_epoch_comes_next_after_each_change(folder, order, size):
    reader = _Reader(folder).resume(order="sorted", batch=8).take(4)
    reader.resume(order=order, **size).take(3).resume(order="bucketed", tokens=200).take(12)
    reader.resume(order=order, **size)
    assert Counter(reader.sources("a", 230)[:230]) == _epoch("a")
    assert reader.position.consumed(reader.step)[0] == len(reader.read) == 230


def test_corpora_that_come_and_go_each_finish_their_epoch(folder):
    reader = _Reader(folder).resume("a", batch=8).take(4).resume("ab", "sorted", tokens=300).take(3)
    reader.resume("b", batch=5).take(2).resume("ba", "bucketed", batch=7)
    for name, size in SIZES.items():
        assert Counter(reader.sources(name, size)[:size]) == _epoch(name)


def test_a_change_in_a_pool_that_spans_two_epochs_loses_nothing(folder):
    reader = _Reader(folder).resume(batch=10).take(25)
    unread = _epoch("a") - Counter(reader.sources("a", 0))
    sources = reader.resume(order="sorted", batch=7).sources("a", 460)
    assert unread and Counter(sources[250:][: unread.total()]) == unread
    assert Counter(sources) == _epoch("a") + _epoch("a")


def test_a_resume_after_a_change_equals_not_stopping_and_counts_what_was_read(folder):
    unbroken, stopped = (_Reader(folder).resume(batch=8).take(4) for _ in range(2))
    unbroken.resume(order="sorted", tokens=300).take(60)
    for _ in range(6):
        stopped.resume(order="sorted", tokens=300).take(10)
    labels = sum(len(target) + 1 for _, target in unbroken.read)
    assert stopped.read == unbroken.read
    assert stopped.position.state_dict(64)["consumed"] == [len(unbroken.read), labels]


def test_a_released_checkpoint_goes_on_with_its_unread_examples(tmp_path, monkeypatch):
    monkeypatch.undo()
    for name in ("stopped/mbart", "text", "tokenizer"):
        shutil.copytree(REPO / "tests/released/0.1.0" / name, tmp_path / name, symlinks=True)
    monkeypatch.chdir(tmp_path)
    manifest = max(tmp_path.glob("stopped/mbart/checkpoints/*[0-9]/manifest.json"))
    state = json.loads(manifest.read_text())["state"]["task"]
    config = load_config("stopped/mbart")
    corpora = open_corpora(config, choose_tokenizer(config.data))

    def numbers(position, steps):
        batches = map(position.batch, steps)
        return [int(number) for lines, batch in batches if lines[0].langs[1:] for number in batch.numbers]

    before = numbers(LinePosition(config, corpora), range(1, state["step"] + 1))
    changed = LinePosition(config.replace("train", global_tokens=None, global_batch=3), corpora)
    changed.load_state_dict(state)
    after = numbers(changed, range(state["step"] + 1, 200))
    (size,) = (len(lines) for lines in corpora.train.values() if lines.langs[1:])
    assert 0 < len(before) < size and sorted((before + after)[:size]) == list(range(size))


def test_a_schedule_knows_when_a_source_has_given_so_many():
    schedule = Schedule([7, 0, 1, 3, 3])
    for source in (0, 2, 3, 4):
        for count in range(1, 9):
            assert schedule.needed(source, count) == [schedule.drawn(n)[source] for n in range(200)].index(
                count
            )
