"""Samples for a causal language model: a stream of tokens, cut into windows."""

import copy
import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling.blocks import BlockOrder
from data_utils.sampling.gather import gather_rows
from data_utils.sampling.parts import Corpus, CorpusPart, find_document, whole_corpus
from data_utils.sampling.permutation import permute, shuffle_key

IGNORE_INDEX = -100
"""The label of a position that has no loss, such as padding or a prompt. It is -100, as in torch."""


class Located(NamedTuple):
    """Positions [samples, seq_len] in the corpus's tokens, the padding mask, and extra outputs for `read`."""

    inputs: np.ndarray
    targets: np.ndarray
    padding: np.ndarray
    extras: dict[str, np.ndarray]


class Windows(ABC):
    """Samples of `seq_len` tokens, each a pure function of its index.

    With a `seed`, epochs follow one another without end, each in a new order. Without one there is
    a single epoch, in order, as validation wants it.

    Attributes:
        num_targets: the labels of an epoch that are not `IGNORE_INDEX`.
    """

    def __init__(
        self,
        source: Corpus | CorpusPart,
        seq_len: int,
        *,
        seed: int | None = None,
        reset_positions: bool = False,
        reset_attention: bool = False,
        mask_eod_loss: bool = False,
    ) -> None:
        if seq_len < 1:
            raise DataError(f"The sequence length is {seq_len}. It must be at least 1.")
        self._part = source if isinstance(source, CorpusPart) else whole_corpus(source)
        self.name = self._part.name
        self.seq_len = seq_len
        self.seed = seed
        self.reset_positions = reset_positions
        self.reset_attention = reset_attention
        self._skips_first_tokens = reset_positions or reset_attention or mask_eod_loss
        self.order: BlockOrder | None = None  # It takes the place of the plain shuffle.
        self._index()

        fix = "Add data, or give this part a larger share of the split."
        if self._part.num_tokens < 2:
            raise DataError(
                f"{self.name} has {self._part.num_tokens} of the 2 tokens that a sample needs. {fix}"
            )
        self.num_targets = self._count_targets()
        if not self.num_targets:
            raise DataError(
                f"{self.name} has nothing to predict: each token starts a document or belongs to a prompt. "
                + fix
            )

    def _index(self) -> None:  # noqa: B027
        """Build the index that `_locate` needs."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of windows in an epoch."""

    @abstractmethod
    def _locate(self, windows: np.ndarray) -> Located: ...

    @property
    def fingerprint(self) -> str:
        """A hash of the corpus's content and of the split. It does not depend on `seq_len`, the seed or the resets."""
        return hashlib.sha256(self._part.fingerprint.encode()).hexdigest()[:32]

    @property
    def is_remote(self) -> bool:
        """Whether a read may have to wait for object storage."""
        return getattr(self._part.corpus.tokens, "is_remote", False)

    @property
    def documents_per_sample(self) -> float:
        """The average number of documents in `seq_len` tokens of the corpus."""
        starts = self._part.corpus.document_starts
        return self.seq_len * (len(starts) - 1) / int(starts[-1])

    def read(self, indices: Iterable[int]) -> dict[str, np.ndarray]:
        """Return the samples at `indices`, as a dict of int64 arrays of shape [samples, seq_len].

        "tokens" and "labels" are always there, "positions" with `reset_positions`, and "documents",
        which numbers the documents of each row from 0, with `reset_attention`.
        """
        corpus = self._part.corpus
        inputs, targets, padding, extras = self._locate(self._windows(indices))
        located = np.hstack([inputs, targets])
        tokens, labels = np.hsplit(gather_rows(corpus.tokens, located), 2)

        ignored, prompt_lengths = padding, corpus.prompt_lengths
        if self._skips_first_tokens or prompt_lengths is not None:
            documents = np.searchsorted(corpus.document_starts, located, side="right") - 1
            offsets, target_offsets = np.hsplit(located - corpus.document_starts[documents], 2)
            if prompt_lengths is not None:
                ignored = ignored | (target_offsets < prompt_lengths[documents[:, self.seq_len :]])
            if self._skips_first_tokens:
                ignored = ignored | (target_offsets == 0)
            # A row begins anew even in the middle of a document: the model sees nothing before it.
            positions = np.minimum(offsets, np.arange(self.seq_len))
            if self.reset_positions:
                extras["positions"] = positions
            if self.reset_attention:
                extras["documents"] = np.cumsum(positions == 0, axis=1, dtype=np.int64) - 1
        return {
            "tokens": np.where(padding, 0, tokens),
            "labels": np.where(ignored, IGNORE_INDEX, labels),
            **extras,
        }

    def origins(self, index: int) -> list[tuple[str, int, int]]:
        """Where each label of the sample at `index` comes from.

        That is its file, the number of its document in that file, and its offset in the document, both from 0.
        """
        corpus = self._part.corpus
        targets = self._locate(self._windows([index])).targets[0]
        documents = np.searchsorted(corpus.document_starts, targets, side="right") - 1
        offsets = targets - corpus.document_starts[documents]
        in_file = {document: find_document(corpus.files, document) for document in set(documents.tolist())}
        pairs = zip(documents.tolist(), offsets.tolist(), strict=True)
        return [(*in_file[document], offset) for document, offset in pairs]

    def _windows(self, indices: Iterable[int]) -> np.ndarray:
        size = len(self)
        epochs, places = [], []
        for index in indices:
            epoch, place = divmod(operator.index(index), size)
            if epoch < 0 or (epoch > 0 and self.seed is None):
                raise IndexError(f"Sample {index} is outside the {size} windows of {self.name}")
            epochs.append(epoch)
            places.append(place)
        if self.seed is None:
            return np.array(places, np.int64)
        if self.order is not None:
            return self.order.windows(np.array(epochs, np.int64), np.array(places, np.int64))
        key_of = {epoch: shuffle_key("epoch", self.seed, epoch) for epoch in set(epochs)}
        keys = np.array([key_of[epoch] for epoch in epochs], np.uint64)
        return permute(np.array(places, np.int64), size, keys)

    def _count_targets(self) -> int:
        corpus = self._part.corpus
        prompt_lengths = corpus.prompt_lengths
        if not self._skips_first_tokens and prompt_lengths is None:
            return self._part.num_tokens - 1
        stream_start = self._part._locate(np.zeros(1, np.int64))[0]
        count = 0
        for documents in self._part._documents.chunks():
            starts, stops = self._part._spans(documents)
            first_target = starts + (self._skips_first_tokens | (starts == stream_start))
            if prompt_lengths is not None:
                prompt_ends = corpus.document_starts[documents] + prompt_lengths[documents].astype(np.int64)
                first_target = np.maximum(first_target, prompt_ends)
            count += int(np.maximum(stops - first_target, 0).sum())
        return count


class PackedWindows(Windows):
    """Packed language-model samples: the documents are concatenated and cut into windows of `seq_len` tokens.

    Window w starts at token w * seq_len, and its labels start one token later, so an epoch predicts every token but
    the first exactly once. With a `seed`, epochs repeat without end, each in a new order. Without one there is a
    single epoch, in order. `reset_positions` restarts position ids at each document, `reset_attention` adds
    document ids for masking, and `mask_eod_loss` masks the loss at document boundaries.
    """

    def __len__(self) -> int:
        return -(-(self._part.num_tokens - 1) // self.seq_len)

    def in_blocks(self, block_tokens: int, cuts: Sequence[int]) -> "PackedWindows":
        """A copy that is read in the `BlockOrder` of blocks with that many tokens, a multiple of `seq_len`."""
        assert self.seed is not None
        windows, whole_blocks = copy.copy(self), (self._part.num_tokens - 1) // block_tokens
        windows.order = BlockOrder(
            len(self), whole_blocks, block_tokens // self.seq_len, self.seed, tuple(cuts)
        )
        return windows

    def _locate(self, windows: np.ndarray) -> Located:
        last = self._part.num_tokens - 1
        places = windows[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        located = self._part._locate(np.minimum(places, last))
        return Located(located[:, :-1], located[:, 1:], places[:, 1:] > last, {})
