"""Reading a corpus: documents by number, and all tokens as one array."""

import operator
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from data_utils.errors import DataError
from data_utils.indexed.mapping import map_array
from data_utils.indexed.pair import TOKENIZER, ContentDigest, Pair, TokenizerFacts, beside
from data_utils.indexed.starts import DocumentStarts


class IndexedCorpus:
    """A memory-mapped corpus, opened by PREFIX, PREFIX.bin or PREFIX.idx.

    tokens: every token in order, read-only.
    document_starts: the offset in `tokens` of each document, and then the number of tokens. It is an
        array-like view of the index, which `np.asarray` copies into memory.
    prompt_lengths: how many leading tokens of each document carry no loss, or None if all carry one.
    fingerprint: identifies the content, wherever it lies.
    tokenizer_fingerprint: that of the tokenizer it was made with, or None if no sidecar names one.
    tokenizer_path: a folder that holds that tokenizer, or None.
    """

    def __init__(self, prefix: str | Path, *, name: str | None = None) -> None:
        self._pair = pair = Pair(prefix)
        self.prefix = pair.prefix
        self.name = name or pair.prefix.name
        self.num_tokens = pair.index.tokens
        self.fingerprint = pair.sidecar.fingerprint if pair.sidecar else pair.sample_digest
        self.tokenizer_fingerprint = pair.tokenizer.fingerprint if pair.tokenizer else None
        self._files = pair.files()
        stored = beside(pair.prefix, TOKENIZER)
        self.tokenizer_path = stored if pair.tokenizer and stored.is_dir() else None

        # This pass checks the whole index, a block at a time, and keeps almost none of it.
        starts = DocumentStarts(pair.index, (lengths for lengths, _ in pair.document_blocks()))
        self.document_starts = cast(np.ndarray, starts)
        self.tokens = map_array(pair.bin, pair.index.dtype)
        self.prompt_lengths = map_array(pair.prompts, "<i8") if pair.prompts else None

    def __len__(self) -> int:
        return len(self.document_starts) - 1

    def __getitem__(self, document: int) -> np.ndarray:
        number = operator.index(document)
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self.name} has {len(self)} documents, so there is no document {number}")
        number %= len(self)
        start, stop = self.document_starts[number : number + 2]
        return self.tokens[start:stop]

    def __repr__(self) -> str:
        return f"IndexedCorpus({str(self.prefix)!r}: {len(self):,} documents, {self.num_tokens:,} tokens)"

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the files itself. The default would send it every token.
        return IndexedCorpus, (self.prefix,), {"name": self.name, "_files": self._files}

    @property
    def files(self) -> list[tuple[str, int]]:
        """Each input file's name and its number of documents, in order.

        A name is the file's path below the folder or pattern that it was found by, or its base name if it was
        named directly. It survives moving the data, appending to the file and adding other files. Files from
        different folders can have the same name. A corpus that does not record its files has a single entry,
        whose name is empty.
        """
        return self._files

    def rename_files(self, names: Sequence[str]) -> None:
        """Give `files` other names, in this object only. One cache entry serves all copies of its inputs."""
        self._files = self._pair.files(names)

    def check_tokenizer(self, tokenizer: TokenizerFacts) -> None:
        """Raise DataError if the corpus was made with another tokenizer.

        Without a sidecar, all that can be checked is that a sample of the ids lies in the vocabulary.
        """
        self._pair.check_tokenizer(tokenizer)


def describe_corpus(prefix: str | Path) -> dict[str, Any]:
    """Facts about a corpus, fit for JSON. Reads all of it, and raises DataError if it is damaged."""
    pair = Pair(prefix)
    digest = ContentDigest()
    length_range: list[int] = []
    prompt_tokens = 0
    for lengths, prompts in pair.document_blocks():
        digest.lengths.update(lengths.astype("<i8").tobytes())
        digest.prompts.update(prompts.astype("<i8").tobytes())
        length_range += [int(lengths.min()), int(lengths.max())]
        prompt_tokens += int(prompts.sum())
    id_range: list[int] = []
    for tokens in pair.token_blocks():
        digest.tokens.update(tokens.tobytes())
        id_range += [int(tokens.min()), int(tokens.max())]
    if min(id_range, default=0) < 0:
        raise DataError(
            f"{pair.bin} is damaged: it holds token id {min(id_range)}. Copy or prepare it again."
        )
    if pair.sidecar and pair.sidecar.fingerprint != digest.hexdigest():
        raise DataError(
            f"{pair.prefix} is damaged: it does not match its checksum. Copy or prepare it again."
        )
    return {
        **_summary(pair),
        "sequences": pair.index.sequences,
        "prompt_tokens": prompt_tokens,
        "shortest_document": min(length_range, default=None),
        "longest_document": max(length_range, default=None),
        "largest_id": max(id_range, default=None),
    }


def summarize_corpus(prefix: str | Path) -> dict[str, Any]:
    """Those facts of `describe_corpus` that cost no pass over the corpus."""
    return _summary(Pair(prefix))


def recorded_files(prefix: str | Path) -> list[tuple[str, int]]:
    """`IndexedCorpus(prefix).files`, without a pass over the index."""
    return Pair(prefix).files()


def _summary(pair: Pair) -> dict[str, Any]:
    return {
        "kind": "corpus",
        "prefix": str(pair.prefix),
        "documents": pair.index.documents,
        "tokens": pair.index.tokens,
        "dtype": pair.index.dtype.name,
        "fingerprint": pair.sidecar.fingerprint if pair.sidecar else pair.sample_digest,
        "tokenizer": asdict(pair.tokenizer) if pair.tokenizer else None,
        "empty_records": pair.sidecar.empty_records if pair.sidecar else None,
        "bad_records": pair.sidecar.bad_records if pair.sidecar else None,
    }
