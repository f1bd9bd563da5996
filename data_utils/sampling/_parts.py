"""Parts of a corpus, such as those for training and validation. Each is one stream of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling._permutation import permute, shuffle_key
from data_utils.sampling._weights import whole_weights

# Work on all documents goes in pieces of this many, which keeps its temporary arrays small.
_CHUNK = 1 << 16


class Corpus(Protocol):
    """What the samplers need of a corpus. `IndexedCorpus` is one."""

    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the content."""

    @property
    def tokens(self) -> np.ndarray:
        """All documents, end to end."""

    @property
    def document_starts(self) -> np.ndarray:
        """Where each document starts in `tokens`, and then the number of tokens."""

    @property
    def prompt_lengths(self) -> np.ndarray | None:
        """How many leading tokens of each document carry no loss."""


class CorpusPart(ABC):
    """Some of a corpus, as `split_corpus` returns it. `PackedWindows` reads it."""

    def __init__(self, corpus: Corpus, name: str, num_tokens: int, selection: str) -> None:
        self.corpus = corpus
        self.name = name
        self.num_tokens = num_tokens
        self._selection = selection

    @property
    def fingerprint(self) -> str:
        """Equal for parts that hold the same stretch of the same content."""
        return f"{self.corpus.fingerprint}/{self._selection}"

    @abstractmethod
    def _locate(self, places: np.ndarray) -> np.ndarray:
        """Where these places of the part's stream lie in `corpus.tokens`."""

    @abstractmethod
    def _spans(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """In chunks: its documents, and where its share of each starts and stops in `corpus.tokens`."""


class _TokenRange(CorpusPart):
    def __init__(self, corpus: Corpus, name: str, start: int, stop: int) -> None:
        super().__init__(corpus, name, stop - start, f"tokens-{start}-{stop}")
        self._start, self._stop = start, stop

    def _locate(self, places: np.ndarray) -> np.ndarray:
        return places + self._start

    def _spans(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        starts = self.corpus.document_starts
        first = int(np.searchsorted(starts, self._start, side="right")) - 1
        last = int(np.searchsorted(starts, self._stop, side="left"))
        for documents in _chunks(first, last):
            yield (
                documents,
                np.maximum(starts[documents], self._start),
                np.minimum(starts[documents + 1], self._stop),
            )


class _DocumentSet(CorpusPart):
    def __init__(self, corpus: Corpus, name: str, documents: np.ndarray, selection: str) -> None:
        self.corpus, self._documents = corpus, documents
        self._stream_starts = np.zeros(len(documents) + 1, np.int64)
        for chunk, (_, starts, stops) in zip(_chunks(0, len(documents)), self._spans(), strict=True):
            self._stream_starts[chunk + 1] = self._stream_starts[chunk[0]] + np.cumsum(stops - starts)
        super().__init__(corpus, name, int(self._stream_starts[-1]), selection)

    def _locate(self, places: np.ndarray) -> np.ndarray:
        rank = np.searchsorted(self._stream_starts, places, side="right") - 1
        return self.corpus.document_starts[self._documents[rank]] + places - self._stream_starts[rank]

    def _spans(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        starts = self.corpus.document_starts
        for chunk in _chunks(0, len(self._documents)):
            documents = self._documents[chunk]
            yield documents, starts[documents], starts[documents + 1]


def whole_corpus(corpus: Corpus) -> CorpusPart:
    return _TokenRange(corpus, corpus.name, 0, len(corpus.tokens))


def split_corpus(
    corpus: Corpus, weights: Sequence[float], *, by: str = "tokens", seed: int = 0
) -> list[CorpusPart | None]:
    """One part for each weight, or None where the weight is 0.

    `by="tokens"` cuts contiguous ranges, even inside a document. `by="documents"` deals out whole
    documents, shuffled by `seed`; the weights are then shares of the number of documents.
    """
    if by not in ("tokens", "documents"):
        raise DataError(f"A corpus cannot be split by {by!r}. Split it by 'tokens' or by 'documents'.")
    shares = whole_weights(weights, "split")
    size = len(corpus.tokens) if by == "tokens" else len(corpus.document_starts) - 1
    cuts = list(pairwise(size * share // sum(shares) for share in accumulate(shares, initial=0)))
    roles = ["the training part", "the validation part", "the test part"][: len(shares)]
    roles += [f"part {number}" for number in range(4, len(shares) + 1)]
    names = [f"{role} of {corpus.name}" for role in roles]
    for name, share, (start, stop) in zip(names, shares, cuts, strict=True):
        if share and start == stop:
            raise DataError(
                f"The split {', '.join(map(str, weights))} leaves {name} none of its {size:,} {by}. "
                f"Raise that weight{', split by tokens' if by == 'documents' else ''} or add data."
            )
    if max(shares) == sum(shares):
        return [whole_corpus(corpus) if share else None for share in shares]
    if by == "tokens":
        return [
            _TokenRange(corpus, name, start, stop) if start < stop else None
            for name, (start, stop) in zip(names, cuts, strict=True)
        ]
    owners = _deal(size, cuts, seed)
    return [
        _DocumentSet(corpus, name, np.flatnonzero(owners == part), f"documents-{seed}-{start}-{stop}")
        if start < stop
        else None
        for part, (name, (start, stop)) in enumerate(zip(names, cuts, strict=True))
    ]


def _deal(size: int, cuts: list[tuple[int, int]], seed: int) -> np.ndarray:
    """The part of each document. The largest takes what is left, so most of the shuffle is never computed."""
    largest = int(np.argmax([stop - start for start, stop in cuts]))
    owners = np.full(size, largest, np.min_scalar_type(len(cuts)))
    for part, (start, stop) in enumerate(cuts):
        if part != largest:
            for chunk in _chunks(start, stop):
                owners[permute(chunk, size, shuffle_key("split", seed))] = part
    return owners


def _chunks(start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, _CHUNK):
        yield np.arange(first, min(first + _CHUNK, stop))
