"""The stages of tokenization: records are gathered into batches of text, encoded, and written to a corpus."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from data_utils.indexed import CorpusWriter, check_ids
from data_utils.preparation.cutting import PIECE_CHARS, Cutter
from data_utils.preparation.encoding import DocumentEncoder
from data_utils.readers import Record, TokenRecord
from data_utils.remote import AnyPath

_BATCH_CHARS = 2**19
_BATCH_PIECES = 2**13

# The role of a piece of text in its document: part of the prompt, an inner piece, or the last piece.
_PROMPT, _INSIDE, _LAST = range(3)


class Work(ABC):
    """What a tokenizer process is sent to do."""

    @abstractmethod
    def run(self, encoder: Any) -> Any: ...


@dataclass
class Batch(Work):
    texts: list[str] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)
    drops: dict[int, int] = field(default_factory=dict)  # Leading tokens to drop, by the text's position.
    starts: list[int] = field(default_factory=list)  # The positions of the texts that begin a document.
    chars: int = 0

    def run(self, encoder: DocumentEncoder) -> "Encoded":
        return encode(self, encoder)


class Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray  # Of each piece.
    roles: np.ndarray


def encode(batch: Batch, encoder: DocumentEncoder) -> Encoded:
    pieces = _encode_pieces(batch, encoder)
    for position, count in batch.drops.items():
        pieces[position] = pieces[position][count:]
    if start_ids := encoder.start_ids:
        for position in batch.starts:
            if pieces[position][: len(start_ids)].tolist() != start_ids:
                pieces[position] = np.insert(pieces[position], 0, start_ids)
    tokens = np.concatenate(pieces)
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    roles = np.array(batch.roles, np.int8)
    if encoder.append_eod:
        needs_eod = roles == _LAST
        if encoder.end_ids:
            needs_eod &= [not len(piece) or piece[-1] not in encoder.end_ids for piece in pieces]
        tokens = np.insert(tokens, np.cumsum(lengths)[needs_eod], encoder.tokenizer.eod_id)
        lengths += needs_eod
    return Encoded(tokens, lengths, roles)


def _encode_pieces(batch: Batch, encoder: DocumentEncoder) -> list[np.ndarray]:
    """Encode each piece. The last piece of a prompt is encoded together with the first piece of its text."""
    texts, roles = batch.texts, batch.roles
    prompt_ends = [n for n in range(len(texts) - 1) if roles[n] == _PROMPT and roles[n + 1] != _PROMPT]
    if not prompt_ends:
        return list(encoder.encode_batch(texts))
    pieces = {}
    pairs = encoder.encode_pairs([(texts[position], texts[position + 1]) for position in prompt_ends])
    for position, pair in zip(prompt_ends, pairs, strict=True):
        pieces[position], pieces[position + 1] = pair
    others = [position for position in range(len(texts)) if position not in pieces]
    pieces.update(zip(others, encoder.encode_batch([texts[position] for position in others]), strict=True))
    return [pieces[position] for position in range(len(texts))]


class Batcher:
    """Gathers the records of one shard into batches. Records that are token ids already are passed through."""

    def __init__(self, encoder: DocumentEncoder) -> None:
        self._encoder = encoder
        self._census = encoder.census()
        self._batch = Batch()
        self._in_document = False

    def add(
        self, records: Iterator[Record | TokenRecord], path: AnyPath, is_one_text: bool
    ) -> Iterator[Batch | Encoded]:
        """Yield the batches that fill up. `is_one_text` means that the whole file is read as one document."""
        cutter, where = None, str(path)
        if splitter := self._encoder.splitter(is_one_text):
            records = splitter.split(records)
        for record in records:
            if isinstance(record, TokenRecord):
                yield from self.flush()
                yield self._from_ids(record, path)
                continue
            if self._census:
                self._census.count(record, where)
            text, prompt, continues = record
            if prompt:
                prompt_cutter = Cutter(self._encoder, where)
                yield from self._add_pieces(prompt_cutter, prompt, _PROMPT)
                self._append(*prompt_cutter.rest(), _PROMPT)
            if cutter or continues or len(text) > PIECE_CHARS:
                cutter = cutter or Cutter(self._encoder, where)
                yield from self._add_pieces(cutter, text, _INSIDE)
                if not continues:
                    self._append(*cutter.rest(), _LAST)
                    cutter = None
            else:
                self._append(text, 0, _LAST)
            if self._is_full():
                yield from self.flush()

    def check_markers(self) -> None:
        """Refuse text that uses special tokens as markers, if the settings do not say how to read them."""
        if self._census:
            self._census.check()

    def flush(self) -> Iterator[Batch]:
        batch, self._batch = self._batch, Batch()
        if batch.texts:
            yield batch

    def _add_pieces(self, cutter: Cutter, text: str, role: int) -> Iterator[Batch]:
        for piece, drop in cutter.feed(text):
            self._append(piece, drop, role)
            if self._is_full():
                yield from self.flush()

    def _append(self, text: str, drop: int, role: int) -> None:
        batch = self._batch
        if drop:
            batch.drops[len(batch.texts)] = drop
        if not self._in_document:
            batch.starts.append(len(batch.texts))
        self._in_document = role != _LAST
        batch.texts.append(text)
        batch.roles.append(role)
        batch.chars += len(text)

    def _is_full(self) -> bool:
        return self._batch.chars >= _BATCH_CHARS or len(self._batch.texts) >= _BATCH_PIECES

    def _from_ids(self, record: TokenRecord, path: AnyPath) -> Encoded:
        check_ids(record.tokens, self._encoder.tokenizer, str(path))
        eod = self._encoder.tokenizer.eod_id
        tokens = record.tokens.astype(np.int64)
        if self._encoder.append_eod and not (record.continues or record.is_shard) and tokens[-1] != eod:
            tokens = np.append(tokens, eod)
        ends = np.flatnonzero(tokens[:-1] == eod) + 1 if record.stream else np.zeros(0, np.int64)
        lengths = np.diff(ends, prepend=0, append=len(tokens))
        roles = np.full(len(lengths), _LAST, np.int8)
        if record.continues and not (record.stream and tokens[-1] == eod):
            roles[-1] = _INSIDE
        if start_ids := self._encoder.start_ids:
            starts = np.cumsum(lengths) - lengths
            lacks_start = tokens[starts] != start_ids[0]
            lacks_start[0] &= not self._in_document
            places = np.repeat(starts[lacks_start], len(start_ids))
            tokens = np.insert(tokens, places, np.tile(start_ids, lacks_start.sum()))
            lengths += lacks_start * len(start_ids)
        self._in_document = roles[-1] != _LAST
        return Encoded(tokens, lengths, roles)


def write_shard(results: Iterator[Encoded | Counter[str]], writer: CorpusWriter) -> None:
    """Write the results of one input file. They end with a Counter of its skipped records."""
    open_length = open_prompt = 0  # Of the document that the last batch left unfinished.
    for result in results:
        if isinstance(result, Counter):
            writer.count_skipped(**result)
            return
        tokens, lengths, roles = result
        last = roles == _LAST
        documents, open_length = _sums(lengths, last, open_length)
        prompts, open_prompt = _sums(lengths * (roles == _PROMPT), last, open_prompt)
        writer.add_tokens(tokens)
        writer.end_documents(documents, prompts)


def _sums(values: np.ndarray, last: np.ndarray, carried: int) -> tuple[np.ndarray, int]:
    """Sum `values` over each document that `last` ends. Also return the sum over the unfinished one after them."""
    totals = carried + np.cumsum(values)
    sums = np.diff(totals[last], prepend=0)
    return sums, int(totals[-1] - sums.sum())
