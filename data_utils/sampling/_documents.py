"""Samples that keep documents apart. A document's last token is never an input, and its first never a label."""

from typing import Any

import numpy as np

from data_utils.sampling._parts import Corpus, CorpusPart
from data_utils.sampling._permutation import permute, shuffle_key
from data_utils.sampling._windows import Located, Windows


def _spans(part: CorpusPart) -> tuple[np.ndarray, ...]:
    """The part's documents, and where their inputs start and stop. A lone token makes none."""
    documents, starts, stops = map(np.concatenate, zip(*part._spans(), strict=True))
    kept = stops - starts > 1
    return documents[kept], starts[kept], stops[kept] - 1


def _running_total(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])


class DocumentWindows(Windows):
    """One document a window, padded. A long one is cut from its end, so that a text keeps its prompt in view.

    A window that would hold nothing but prompt is left out.
    """

    def _index(self) -> None:
        corpus, self._skips_first_tokens = self._part.corpus, True
        documents, self._starts, self._stops = _spans(self._part)
        first_scored = self._starts
        if corpus.prompt_lengths is not None:
            first_scored = np.maximum(
                first_scored, corpus.document_starts[documents] + corpus.prompt_lengths[documents] - 1
            )
        self._first_windows = _running_total(-(-np.maximum(self._stops - first_scored, 0) // self.seq_len))

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def _locate(self, windows: np.ndarray) -> Located:
        span = np.searchsorted(self._first_windows, windows, side="right") - 1
        stops = self._stops[span] - (self._first_windows[span + 1] - 1 - windows) * self.seq_len
        places = np.maximum(stops - self.seq_len, self._starts[span])[:, None] + np.arange(self.seq_len)
        inputs = np.minimum(places, stops[:, None] - 1)
        return Located(inputs, inputs + 1, places > inputs, {})


class StreamWindows(Windows):
    """Windows of one stream of documents, in order, so that window n + 1 continues window n.

    A `seed` shuffles the documents, once. `read` also gives "offsets": how many inputs of its document come
    before each token, in this window and in earlier ones.
    """

    def __init__(
        self, source: Corpus | CorpusPart, seq_len: int, *, seed: int | None = None, **options: Any
    ) -> None:
        self._document_seed = seed
        super().__init__(source, seq_len, **options)

    def _index(self) -> None:
        self._skips_first_tokens = True
        _, starts, stops = _spans(self._part)
        if self._document_seed is not None and len(starts):
            order = permute(np.arange(len(starts)), len(starts), shuffle_key("stream", self._document_seed))
            starts, stops = starts[order], stops[order]
        self._starts, self._stream_starts = starts, _running_total(stops - starts)

    def __len__(self) -> int:
        return -(-int(self._stream_starts[-1]) // self.seq_len)

    def _locate(self, windows: np.ndarray) -> Located:
        places = windows[:, None] * self.seq_len + np.arange(self.seq_len)
        real = np.minimum(places, self._stream_starts[-1] - 1)
        span = np.searchsorted(self._stream_starts, real, side="right") - 1
        offsets = real - self._stream_starts[span]
        inputs = self._starts[span] + offsets
        return Located(inputs, inputs + 1, places > real, {"offsets": np.where(places > real, 0, offsets)})
