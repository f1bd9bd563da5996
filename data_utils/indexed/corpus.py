"""Reading a corpus: documents by number, and all tokens as one array."""

import operator
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from data_utils.errors import DataError
from data_utils.indexed.mapping import map_array
from data_utils.indexed.pair import TOKENIZER, ContentDigest, Pair, TokenizerInfo, beside
from data_utils.indexed.starts import DocumentStarts
from data_utils.indexed.token_array import TokenArray, TokenSpan
from data_utils.remote import AnyPath, local_copy


class IndexedCorpus:
    """A tokenized corpus in Megatron's .bin and .idx format, memory-mapped. `corpus[n]` is the tokens of document n.

    `prefix` may be PREFIX, PREFIX.bin or PREFIX.idx. If it is a URL, the index is downloaded into the cache, and
    `tokens` is an array-like that fetches the ranges that are indexed.

    Attributes:
        tokens: all tokens in order, as a read-only array.
        document_starts: the offset in `tokens` of each document, followed by the number of tokens. It is an
            array-like view of the index, which `np.asarray` copies into memory.
        prompt_lengths: the number of leading tokens of each document that have no loss, or None without prompts.
        fingerprint: a hash of the content, which does not depend on the path.
        tokenizer_fingerprint: the fingerprint of the tokenizer that made it, or None if that was not recorded.
        tokenizer_path: the folder in which that tokenizer is saved, or None.
    """

    def __init__(self, prefix: str | AnyPath, *, name: str | None = None) -> None:
        self._pair = pair = Pair(prefix)
        self.prefix = pair.prefix
        self.name = name or pair.prefix.name
        self.num_tokens = pair.index.tokens
        self.fingerprint = pair.fingerprint
        self.tokenizer_fingerprint = pair.tokenizer.fingerprint if pair.tokenizer else None
        self._files = pair.files()
        stored = beside(pair.prefix, TOKENIZER)
        self.tokenizer_path = local_copy(stored) if pair.tokenizer and stored.is_dir() else None

        # This pass checks the whole index, a block at a time, and keeps almost none of it.
        starts = DocumentStarts(pair.index, (lengths for lengths, _ in pair.document_blocks()))
        self.document_starts = cast(np.ndarray, starts)
        if isinstance(pair.bin, Path):
            self.tokens = map_array(pair.bin, pair.index.dtype)
        else:
            self.tokens = cast(
                np.ndarray, TokenArray([TokenSpan(pair.bin, 0, self.num_tokens)], pair.index.dtype)
            )
        self.prompt_lengths = map_array(local_copy(pair.prompts), "<i8") if pair.prompts else None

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
        """The name and the number of documents of each input file, in order.

        A name is the file's path below the folder or pattern that it was found by, or its base name if it was
        named directly. It survives moving the data, appending to the file and adding other files. Files from
        different folders can have the same name. A corpus that does not record its files has a single entry,
        whose name is empty.
        """
        return self._files

    def rename_files(self, names: Sequence[str]) -> None:
        """Replace the names in `files`, in this object only. The corpus on disk does not change."""
        self._files = self._pair.files(names)

    def check_tokenizer(self, tokenizer: TokenizerInfo) -> None:
        """Raise DataError if the corpus was made with another tokenizer.

        Without a sidecar, all that can be checked is that a sample of the ids lies in the vocabulary.
        """
        self._pair.check_tokenizer(tokenizer)


def describe_corpus(prefix: str | AnyPath) -> dict[str, Any]:
    """Read a whole corpus and return its statistics as JSON data. Raise DataError if it is damaged."""
    pair = Pair(prefix)
    digest = ContentDigest()
    length_range: list[int] = []
    prompt_tokens = 0
    for lengths, prompts in pair.document_blocks():
        digest.add_documents(lengths, prompts)
        length_range += [int(lengths.min()), int(lengths.max())]
        prompt_tokens += int(prompts.sum())
    id_range: list[int] = []
    for tokens in pair.token_blocks():
        digest.tokens.update(tokens.tobytes())
        id_range += [int(tokens.min()), int(tokens.max())]
    fix = "Copy or prepare it again."
    if min(id_range, default=0) < 0:
        raise DataError(f"{pair.bin} is damaged: it holds token id {min(id_range)}. {fix}")
    if pair.sidecar and pair.sidecar.fingerprint != digest.hexdigest():
        raise DataError(f"{pair.prefix} is damaged: it does not match its checksum. {fix}")
    return {
        **_summary(pair),
        "sequences": pair.index.sequences,
        "prompt_tokens": prompt_tokens,
        "shortest_document": min(length_range, default=None),
        "longest_document": max(length_range, default=None),
        "largest_id": max(id_range, default=None),
    }


def summarize_corpus(prefix: str | AnyPath) -> dict[str, Any]:
    """Return the statistics of `describe_corpus` that need no pass over the corpus."""
    return _summary(Pair(prefix))


def recorded_files(prefix: str | AnyPath) -> list[tuple[str, int]]:
    """Return `IndexedCorpus(prefix).files`, without a pass over the index."""
    return Pair(prefix).files()


def _summary(pair: Pair) -> dict[str, Any]:
    return {
        "kind": "corpus",
        "prefix": str(pair.prefix),
        "documents": pair.index.documents,
        "tokens": pair.index.tokens,
        "dtype": pair.index.dtype.name,
        "fingerprint": pair.fingerprint,
        "tokenizer": asdict(pair.tokenizer) if pair.tokenizer else None,
        "empty_records": pair.sidecar.empty_records if pair.sidecar else None,
        "bad_records": pair.sidecar.bad_records if pair.sidecar else None,
    }
