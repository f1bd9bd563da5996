"""Raw token files as a corpus, read where they are."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np

from data_utils.errors import DataError
from data_utils.indexed import TokenizerInfo, check_ids, map_array
from data_utils.indexed.pair import sample
from data_utils.indexed.token_array import TokenArray, TokenSpan
from data_utils.liveness import report_progress
from data_utils.preparation.inputs import Input, check_unchanged, digest, file_names_of, let_stamps_settle
from data_utils.preparation.locks import disk_errors, locked
from data_utils.readers import ReadOptions
from data_utils.readers.files import may_be_raw_tokens
from data_utils.readers.raw_tokens import HEAD_BYTES, NPY_MAGIC, has_llmc_header, token_layout

_log = logging.getLogger(__name__)

_SAMPLES, _FEWEST_SAMPLES = 64, 3  # In all, and from each file.
_SCAN_BYTES = 2**22
_FILES_AT_ONCE = 16


class TokenFiles:
    """A corpus of flat token files. Each file counts as one document, until `find_documents` is called.

    It has the attributes of `IndexedCorpus` that the samplers read.
    """

    prompt_lengths = None

    def __init__(
        self,
        inputs: Sequence[Input],
        spans: Sequence[TokenSpan],
        dtype: np.dtype,
        name: str,
        fingerprint: str,
    ) -> None:
        self._inputs, self._spans = inputs, spans
        self._array = TokenArray(spans, dtype)
        self.name, self.fingerprint = name, fingerprint
        self.tokens = cast(np.ndarray, self._array)
        self.num_tokens = len(self._array)
        self.document_starts = self._array.file_starts

    def __len__(self) -> int:
        return len(self.document_starts) - 1

    @property
    def files(self) -> list[tuple[str, int]]:
        counts = np.diff(np.searchsorted(self.document_starts, self._array.file_starts))
        return list(zip(file_names_of(self._inputs), counts.tolist(), strict=True))

    def find_documents(self, eod_id: int, cache: Path) -> None:
        """End a document at each end-of-document token and file. One pass finds them, and the cache keeps them."""
        entry = cache / "documents" / digest([item.stamp for item in self._inputs], self.fingerprint, eod_id)
        starts = entry / "starts"
        with disk_errors(cache, "Free some space, or set $MEGALM_CACHE to a folder that can be written."):
            if not self._load_starts(starts):
                with locked(entry / "lock"):
                    if not self._load_starts(starts):
                        _log.info("Reading %s once, to find where its documents end.", self.name)
                        self._write_starts(eod_id, entry / "partial")
                        (entry / "partial").replace(starts)
                        self._load_starts(starts)
        if len(self) == len(self._spans):
            _log.warning(
                "%s has no end-of-document token (id %d) inside it, so each file is one document.",
                self.name,
                eod_id,
            )

    def _load_starts(self, path: Path) -> bool:
        if not path.is_file() or (starts := map_array(path, "<i8"))[-1:].tolist() != [self.num_tokens]:
            return False
        self.document_starts = starts
        return True

    def _write_starts(self, eod_id: int, path: Path) -> None:
        let_stamps_settle(self._inputs)
        with open(path, "wb") as file:
            for span, first in zip(self._spans, self._array.file_starts, strict=False):
                for starts in _document_starts(span, self._array.dtype, eod_id):
                    file.write((first + starts).astype("<i8").tobytes())
            file.write(self.num_tokens.to_bytes(8, "little"))
            file.flush()
            os.fsync(file.fileno())
        check_unchanged(self._inputs)


def _document_starts(span: TokenSpan, dtype: np.dtype, eod_id: int) -> Iterator[np.ndarray]:
    if span.tokens:
        yield np.zeros(1, np.int64)
    with span.path.open("rb") as file:
        file.seek(span.offset)
        position = 0
        while data := file.read(_SCAN_BYTES):
            tokens = np.frombuffer(data, dtype)
            starts = position + np.flatnonzero(tokens == eod_id) + 1
            yield starts[starts < span.tokens]
            position += len(tokens)
            report_progress()


def open_token_files(
    inputs: Sequence[Input], tokenizer: TokenizerInfo, options: ReadOptions, name: str
) -> TokenFiles | None:
    """Open the inputs in place, or return None unless all are uncompressed token files of one dtype."""
    if any(item.prepared or not may_be_raw_tokens(item.path, options) for item in inputs):
        return None
    pieces = max(_FEWEST_SAMPLES, _SAMPLES // len(inputs))

    def sample_of(item: Input) -> bytes:
        try:
            return sample(item.path, pieces)
        except OSError as error:
            raise DataError(f"{item.path} cannot be read: {error.strerror}.") from None

    def is_raw(sampled: bytes) -> bool:
        return has_llmc_header(sampled) or bool(options.token_dtype and not sampled.startswith(NPY_MAGIC))

    if not is_raw(sample_of(inputs[0])):
        return None
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        samples = list(pool.map(sample_of, inputs))
    if not all(map(is_raw, samples)):
        return None
    spans, dtypes, checksum = [], set(), hashlib.sha256()
    for item, sampled in zip(inputs, samples, strict=True):
        layout = token_layout(item.path, sampled[:HEAD_BYTES], options)
        spans.append(TokenSpan(item.path, layout.offset, layout.count_tokens(item.path, item.size)))
        check_ids(
            np.frombuffer(sampled[layout.offset :], layout.dtype),
            tokenizer,
            f"{item.path}, read as {layout.dtype.name},",
        )
        dtypes.add(layout.dtype)
        checksum.update(f"{layout.dtype.name} {item.size} ".encode() + sampled)
    return TokenFiles(inputs, spans, dtypes.pop(), name, checksum.hexdigest()) if len(dtypes) == 1 else None
