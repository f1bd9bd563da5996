"""Samples that keep documents apart. A document's last token is never an input, and its first never a label."""

from typing import Any

import numpy as np

from data_utils.sampling.parts import Corpus, CorpusPart
from data_utils.sampling.permutation import permute, shuffle_key
from data_utils.sampling.selection import RunningTotal, Selection
from data_utils.sampling.windows import Located, Windows


def _input_spans(part: CorpusPart, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the inputs of these documents start and stop. A document of one token or none has no inputs."""
    starts, stops = part._spans(documents)
    return starts, np.maximum(starts, stops - 1)


class DocumentWindows(Windows):
    """Language-model samples that hold one document each, padded to `seq_len`.

    A long document is cut into several samples, counting from its end, so that a text stays with its prompt.
    A sample that would hold only prompt is left out. The arguments are those of `PackedWindows`.
    """

    def _index(self) -> None:
        self._skips_first_tokens = True
        self._all_windows = RunningTotal(self._part._documents, self._count_windows)

    def _count_windows(self, documents: np.ndarray) -> np.ndarray:
        corpus = self._part.corpus
        first_scored, stops = _input_spans(self._part, documents)
        if corpus.prompt_lengths is not None:
            last_of_prompt = corpus.document_starts[documents] + corpus.prompt_lengths[documents] - 1
            first_scored = np.maximum(first_scored, last_of_prompt)
        return -(-np.maximum(stops - first_scored, 0) // self.seq_len)

    def __len__(self) -> int:
        return self._all_windows.total

    def _locate(self, windows: np.ndarray) -> Located:
        documents, windows_before = self._all_windows.locate(windows)
        windows_after = self._count_windows(documents) - 1 - windows_before
        starts, stops = _input_spans(self._part, documents)
        stops = stops - windows_after * self.seq_len
        places = np.maximum(stops - self.seq_len, starts)[:, None] + np.arange(self.seq_len)
        inputs = np.minimum(places, stops[:, None] - 1)
        return Located(inputs, inputs + 1, places > inputs, {})


class StreamWindows(Windows):
    """Language-model samples cut in order from one stream of documents, so that sample n + 1 continues sample n.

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
        slots = self._part._documents
        if self._document_seed is not None:
            self._with_inputs = self._documents_with_inputs()
            slots = Selection(range(len(self._with_inputs)))
        self._stream = RunningTotal(slots, self._count_inputs)

    def _documents_with_inputs(self) -> np.ndarray:
        """Return the numbers of the documents that have any inputs, in the smallest dtype that holds them."""
        dtype = np.min_scalar_type(len(self._part.corpus.document_starts))
        found = [np.empty(0, dtype)]
        for documents in self._part._documents.chunks():
            starts, stops = _input_spans(self._part, documents)
            found.append(documents[starts < stops].astype(dtype))
        return np.concatenate(found)

    def _spans_at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the input spans of the documents in these slots. Without a shuffle, slot n holds document n."""
        if self._document_seed is None:
            return _input_spans(self._part, slots)
        order = permute(slots, len(self._with_inputs), shuffle_key("stream", self._document_seed))
        return _input_spans(self._part, self._with_inputs[order].astype(np.int64))

    def _count_inputs(self, slots: np.ndarray) -> np.ndarray:
        starts, stops = self._spans_at(slots)
        return stops - starts

    def __len__(self) -> int:
        return -(-self._stream.total // self.seq_len)

    def _locate(self, windows: np.ndarray) -> Located:
        places = windows[:, None] * self.seq_len + np.arange(self.seq_len)
        real = np.minimum(places, self._stream.total - 1)
        slots, offsets = self._stream.locate(real)
        distinct, which = np.unique(slots, return_inverse=True)
        starts, _ = self._spans_at(distinct)
        inputs = starts[which].reshape(slots.shape) + offsets
        return Located(inputs, inputs + 1, places > real, {"offsets": np.where(places > real, 0, offsets)})
