"""Samples of whole conversations, with a loss on the assistant's turns only."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from data_utils.errors import DataError, option_name
from data_utils.sampling.gather import gather_rows
from data_utils.sampling.packing import pack
from data_utils.sampling.windows import IGNORE_INDEX, Located, Windows


class ConversationWindows(Windows):
    """Samples that hold whole conversations of a `ConversationCorpus`, padded to `seq_len`.

    With both `reset_attention` and `reset_positions`, several conversations are packed into a sample. Otherwise each
    has its own. A conversation's last token is never an input, so one of `seq_len + 1` tokens just fits.

    Attributes:
        conversations: how many the samples hold.
        too_long: how many are left out because they do not fit into a sample.
        longest: the number of tokens of the longest, whether it fits or not.
        fill: the share of the samples' positions that are not padding.
    """

    def _index(self) -> None:
        self.corpus: Any = self._part.corpus
        documents = np.concatenate(list(self._part._documents.chunks()))
        starts, stops = self._part._spans(documents)
        lengths = stops - starts - 1
        fits = lengths <= self.seq_len
        self.conversations, self.too_long = int(fits.sum()), int((~fits).sum())
        self.longest = int(lengths.max()) + 1
        if not self.conversations:
            raise DataError(
                f"No conversation of {self.name} fits into {self.seq_len:,} tokens: the shortest needs "
                f"{lengths.min():,}. Raise {option_name('seq_len')}."
            )
        documents, lengths = documents[fits], lengths[fits]
        packs = self.reset_attention and self.reset_positions
        rows = pack(lengths, self.seq_len) if packs else np.arange(len(lengths))
        self._by_row = documents[np.argsort(rows, kind="stable")].astype(np.min_scalar_type(documents[-1]))
        self._row_starts = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.fill = int(lengths.sum()) / (len(self) * self.seq_len)

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    @property
    def documents_per_sample(self) -> float:
        return self.conversations / len(self) + 1  # The padding is a document too.

    def conversations_of(self, index: int) -> list[int]:
        """Return the numbers in the corpus of a sample's conversations, in order."""
        return self._row(self._windows([index])[0]).tolist()

    def _row(self, window: int) -> np.ndarray:
        return self._by_row[self._row_starts[window] : self._row_starts[window + 1]].astype(np.int64)

    def _locate(self, windows: np.ndarray) -> Located:
        inputs, positions, documents = np.zeros((3, len(windows), self.seq_len), np.int64)
        padding = np.zeros(inputs.shape, bool)
        for row, window in enumerate(windows):
            starts, stops = self._part._spans(self._row(window))
            lengths = stops - starts - 1
            used = int(lengths.sum())
            lengths = np.append(lengths, self.seq_len - used)
            documents[row] = np.repeat(np.arange(len(lengths)), lengths)
            positions[row] = np.arange(self.seq_len) - (np.cumsum(lengths) - lengths)[documents[row]]
            inputs[row, :used] = starts[documents[row, :used]] + positions[row, :used]
            inputs[row, used:], padding[row, used:] = starts[0], True
        extras = {"positions": positions} if self.reset_positions else {}
        return Located(
            inputs, inputs + 1, padding, extras | ({"documents": documents} if self.reset_attention else {})
        )

    def read(self, indices: Iterable[int]) -> dict[str, np.ndarray]:
        """Return the samples at `indices`, as the dict of arrays that `PackedWindows.read` returns."""
        inputs, targets, padding, extras = self._locate(self._windows(indices))
        tokens, labels = np.hsplit(gather_rows(self.corpus.tokens, np.hstack([inputs, targets])), 2)
        ignored = padding | (gather_rows(self.corpus.trained, targets) == 0)
        return {
            "tokens": np.where(padding, 0, tokens),
            "labels": np.where(ignored, IGNORE_INDEX, labels),
            **extras,
        }

    def _count_targets(self) -> int:
        """Count the trained tokens in each run of consecutive conversations that the samples hold."""
        trained, starts = self.corpus.trained, np.asarray(self.corpus.document_starts)
        is_held = np.zeros(len(starts) - 1, bool)
        is_held[self._by_row] = True
        edges = starts[np.flatnonzero(np.diff(is_held, prepend=False, append=False))]
        return sum(
            int(np.count_nonzero(trained[start:stop])) for start, stop in edges.reshape(-1, 2).tolist()
        )
