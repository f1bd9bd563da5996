"""Records become batches of text, batches become tokens, and tokens go to a writer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_utils.indexed import CorpusWriter, check_ids
from data_utils.preparation._cutting import PIECE_CHARS, Cutter, Encoder
from data_utils.readers import Record, TokenRecord

_BATCH_CHARS = 2**19
_BATCH_PIECES = 2**13

# What a piece is to its document.
_PROMPT, _INSIDE, _LAST = range(3)


@dataclass
class Batch:
    texts: list[str] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)
    drops: dict[int, int] = field(default_factory=dict)  # Leading tokens to drop, by the text's position.
    chars: int = 0


class Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray  # Of each piece.
    roles: np.ndarray


def encode(batch: Batch, tokenizer: Encoder, append_eod: bool) -> Encoded:
    pieces = list(tokenizer.encode_batch(batch.texts))
    for position, count in batch.drops.items():
        pieces[position] = pieces[position][count:]
    tokens = np.concatenate(pieces)
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    roles = np.array(batch.roles, np.int8)
    if append_eod:
        last = roles == _LAST
        tokens = np.insert(tokens, np.cumsum(lengths)[last], tokenizer.eod_id)
        lengths += last
    return Encoded(tokens, lengths, roles)


class Batcher:
    """Gathers the records of one file after another. Token ids need no encoding, and pass straight on."""

    def __init__(self, tokenizer: Encoder, append_eod: bool) -> None:
        self._tokenizer = tokenizer
        self._append_eod = append_eod
        self._batch = Batch()

    def add(self, records: Iterator[Record | TokenRecord], path: Path) -> Iterator[Batch | Encoded]:
        cutter = None
        for record in records:
            if isinstance(record, TokenRecord):
                yield from self.flush()
                yield self._from_ids(record, path)
                continue
            text, prompt, continues = record
            if prompt:
                prompt_cutter = Cutter(self._tokenizer, str(path))
                yield from self._add_pieces(prompt_cutter, prompt, _PROMPT)
                self._append(*prompt_cutter.rest(), _PROMPT)
            if cutter or continues or len(text) > PIECE_CHARS:
                cutter = cutter or Cutter(self._tokenizer, str(path))
                yield from self._add_pieces(cutter, text, _INSIDE)
                if not continues:
                    self._append(*cutter.rest(), _LAST)
                    cutter = None
            else:
                self._append(text, 0, _LAST)
            if self._is_full():
                yield from self.flush()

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
        batch.texts.append(text)
        batch.roles.append(role)
        batch.chars += len(text)

    def _is_full(self) -> bool:
        return self._batch.chars >= _BATCH_CHARS or len(self._batch.texts) >= _BATCH_PIECES

    def _from_ids(self, record: TokenRecord, path: Path) -> Encoded:
        check_ids(record.tokens, self._tokenizer, str(path))
        eod = self._tokenizer.eod_id
        tokens = record.tokens.astype(np.int64)
        if self._append_eod and not record.continues and tokens[-1] != eod:
            tokens = np.append(tokens, eod)
        ends = np.flatnonzero(tokens[:-1] == eod) + 1 if record.stream else np.zeros(0, np.int64)
        lengths = np.diff(ends, prepend=0, append=len(tokens))
        roles = np.full(len(lengths), _LAST, np.int8)
        if record.continues and not (record.stream and tokens[-1] == eod):
            roles[-1] = _INSIDE
        return Encoded(tokens, lengths, roles)


def write_shard(results: Iterator[Encoded | Counter[str]], writer: CorpusWriter) -> None:
    """Write results up to the counts of skipped records, which end a shard."""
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
    """The sum over each run that `last` closes, and over the open run after them."""
    totals = carried + np.cumsum(values)
    sums = np.diff(totals[last], prepend=0)
    return sums, int(totals[-1] - sums.sum())
