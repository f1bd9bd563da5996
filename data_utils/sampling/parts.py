"""Parts of a corpus, such as those for training and validation. Each is one stream of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling.assignment import shuffled_assignment, stable_assignment
from data_utils.sampling.permutation import shuffle_key
from data_utils.sampling.selection import RunningTotal, Selection
from data_utils.sampling.weights import integer_weights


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

    @property
    def files(self) -> list[tuple[str, int]]:
        """The name of each input file and its number of documents. Only a stable split reads this."""


class CorpusPart(ABC):
    """One part of a split corpus, as `split_corpus` returns it and `PackedWindows` reads it.

    Attributes:
        rule: how it was chosen: "tokens", or the `assignment` of a split by documents.
        borrowed: the (document, part) pairs that a stable split moved, since some part would have been empty.
    """

    def __init__(
        self,
        corpus: Corpus,
        name: str,
        documents: Selection,
        num_tokens: int,
        description: str,
        rule: str = "tokens",
        borrowed: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.corpus = corpus
        self.name = name
        self.num_tokens = num_tokens
        self.rule = rule
        self.borrowed = borrowed
        self._documents = documents
        self._description = description

    @property
    def fingerprint(self) -> str:
        """Equal for parts that hold the same subset of the same content."""
        return f"{self.corpus.fingerprint}/{self._description}"

    @abstractmethod
    def _locate(self, places: np.ndarray) -> np.ndarray:
        """Map positions in this part's token stream to positions in `corpus.tokens`."""

    def _spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop in `corpus.tokens` of each document, clipped to this part."""
        starts = self.corpus.document_starts
        return starts[documents], starts[documents + 1]


class _TokenRange(CorpusPart):
    def __init__(self, corpus: Corpus, name: str, start: int, stop: int) -> None:
        first = int(np.searchsorted(corpus.document_starts, start, side="right")) - 1
        last = int(np.searchsorted(corpus.document_starts, stop, side="left"))
        super().__init__(corpus, name, Selection(range(first, last)), stop - start, f"tokens-{start}-{stop}")
        self._start, self._stop = start, stop

    def _locate(self, places: np.ndarray) -> np.ndarray:
        return places + self._start

    def _spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = super()._spans(documents)
        return np.maximum(starts, self._start), np.minimum(stops, self._stop)


class _DocumentSet(CorpusPart):
    def __init__(
        self,
        corpus: Corpus,
        name: str,
        chosen: np.ndarray,
        description: str,
        rule: str,
        borrowed: Sequence[tuple[int, int]],
    ) -> None:
        self.corpus = corpus
        documents = Selection(range(len(chosen)), chosen)
        self._stream = RunningTotal(documents, self._lengths)
        super().__init__(corpus, name, documents, self._stream.total, description, rule, borrowed)

    def _lengths(self, documents: np.ndarray) -> np.ndarray:
        starts, stops = self._spans(documents)
        return stops - starts

    def _locate(self, places: np.ndarray) -> np.ndarray:
        documents, offsets = self._stream.locate(places)
        return self.corpus.document_starts[documents] + offsets


def find_document(files: Sequence[tuple[str, int]], document: int) -> tuple[str, int]:
    """Return the file that holds a document of a corpus with these `files`, and the document's number in it."""
    for name, count in files:
        if document < count:
            return name, document
        document -= count
    raise IndexError("The document lies beyond the corpus's files")


def whole_corpus(corpus: Corpus) -> CorpusPart:
    return _TokenRange(corpus, corpus.name, 0, len(corpus.tokens))


def split_corpus(
    corpus: Corpus,
    weights: Sequence[float],
    *,
    by: str = "tokens",
    seed: int = 0,
    assignment: str = "shuffled",
) -> list[CorpusPart | None]:
    """Split a corpus into parts such as train, validation and test: one for each weight, or None for a weight of 0.

    `by="tokens"` cuts contiguous ranges, even inside a document. `by="documents"` assigns whole documents, and
    the weights are then shares of the number of documents. `assignment="shuffled"` uses one shuffle of all
    documents. `assignment="stable"` uses each document's file and its index there, so that the document keeps
    its part when the corpus grows.
    """
    if assignment not in ("stable", "shuffled"):
        raise DataError(f"A split's assignment cannot be {assignment!r}. Give 'stable' or 'shuffled'.")
    if by not in ("tokens", "documents"):
        raise DataError(f"A corpus cannot be split by {by!r}. Split it by 'tokens' or by 'documents'.")
    shares = integer_weights(weights, "split")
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
    if assignment == "stable":
        files = corpus.files
        owners, borrowed = stable_assignment(files, shares, seed)
        key = shuffle_key(seed, str(shares), *(f"{name}:{count}" for name, count in files))
        descriptions = [f"stable-{key}-{part}" for part in range(len(shares))]
    else:
        owners, borrowed = shuffled_assignment(size, cuts, seed)
        descriptions = [f"documents-{seed}-{start}-{stop}" for start, stop in cuts]
    return [
        _DocumentSet(corpus, names[part], owners == part, descriptions[part], assignment, borrowed)
        if share
        else None
        for part, share in enumerate(shares)
    ]
