"""Samples that keep documents apart."""

import random

import numpy as np
import pytest

from data_utils import DataError, DocumentWindows, PackedWindows, RowStreams, StreamWindows
from data_utils.sampling import IGNORE_INDEX


class _Corpus:
    """Token n stands at place n."""

    name = fingerprint = "corpus"

    def __init__(self, lengths, prompts=None):
        self.document_starts = np.cumsum([0, *lengths])
        self.tokens = np.arange(sum(lengths))
        self.prompt_lengths = prompts and np.array(prompts)


def _cases():
    draw = random.Random(0)
    for _ in range(100):
        lengths = [5, *(draw.randint(1, 12) for _ in range(draw.randint(0, 8)))]
        prompts = [2, *(draw.randint(0, n) for n in lengths[1:])] if draw.random() < 0.5 else None
        corpus = _Corpus(lengths, prompts)
        spans = zip(corpus.document_starts, lengths, prompts or [0] * len(lengths), strict=False)
        yield (
            corpus,
            draw.randint(1, 7),
            [n for start, size, prompt in spans for n in range(start + max(1, prompt), start + size)],
        )


@pytest.mark.parametrize("kind", [DocumentWindows, StreamWindows, PackedWindows])
def test_an_epoch_predicts_each_token_once_but_for_prompts_and_first_tokens(kind):
    for corpus, length, targets in _cases():
        windows = kind(corpus, length, seed=1, mask_eod_loss=True)
        rows = windows.read(range(len(windows)))
        real = rows["labels"] != IGNORE_INDEX
        assert sorted(rows["labels"][real]) == targets and windows.num_targets == len(targets)
        assert (rows["labels"] == rows["tokens"] + 1)[real].all()


def test_a_window_holds_one_document_and_a_text_keeps_its_prompt():
    rows = DocumentWindows(_Corpus([3, 12], [1, 10]), 4).read([0, 1])
    assert rows["tokens"].tolist() == [[0, 1, 0, 0], [10, 11, 12, 13]]
    assert rows["labels"].tolist() == [[1, 2, -100, -100], [-100, -100, 13, 14]]


def test_a_stream_leaves_out_last_tokens_and_counts_offsets_across_windows():
    rows = StreamWindows(_Corpus([6, 1, 3]), 4).read([0, 1])
    assert rows["tokens"].tolist() == [[0, 1, 2, 3], [4, 7, 8, 0]]
    assert rows["offsets"].tolist() == [[0, 1, 2, 3], [4, 0, 1, 0]]


def test_rows_go_on_from_batch_to_batch_around_the_ring():
    sources = [StreamWindows(_Corpus([size]), 2) for size in (9, 15)]
    streams = RowStreams(sources, 3)
    for batch in range(25):
        found = [streams.locate(3 * batch + row) for row in range(3)]
        assert [4 * source + sample for source, sample in found] == [
            (batch + row * 3) % 11 for row in range(3)
        ]
    assert streams.repeats(22) == [2, 2]
    with pytest.raises(DataError, match="11 samples"):
        RowStreams(sources, 12)
