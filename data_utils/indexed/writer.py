"""Writing a corpus atomically: it appears complete or not at all."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from data_utils.errors import DataError
from data_utils.indexed.corpus import summarize_corpus
from data_utils.indexed.index import BLOCK, DTYPES, write_index
from data_utils.indexed.pair import (
    BIN,
    IDX,
    PROMPTS,
    SIDECAR,
    TOKENIZER,
    UNNAMED_FILE,
    ContentDigest,
    Pair,
    Sidecar,
    TokenizerInfo,
    TokenizerRecord,
    beside,
    corpus_files,
    id_outside,
    sample_digest,
    writable_prefix,
)
from data_utils.indexed.publishing import check_not_an_output, check_replaceable, checksum, publish
from data_utils.liveness import report_progress
from data_utils.remote import AnyPath, local_copy


def token_dtype(vocab_size: int) -> np.dtype:
    """Return the narrowest of Megatron's usual dtypes that holds every id below `vocab_size`."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4" if vocab_size <= 2**31 else "<i8")


class CorpusWriter:
    """Writes documents of token ids to an indexed corpus, PREFIX.bin and PREFIX.idx, in constant memory.

        with CorpusWriter("corpus", tokenizer) as writer:
            writer.add_document([*tokenizer.encode(text), tokenizer.eod_id])

    The files appear when the block ends without an error. Until then they are in a hidden folder, in
    `scratch` (which must be on the same file system) or beside the prefix. The dtype of the tokens comes
    from the tokenizer, or from `dtype`. A tokenizer that has `save` is stored beside the pair, unless
    `save_tokenizer` is off. A corpus that megalm wrote at the prefix is replaced. Any other file at one of
    its paths raises DataError.
    """

    def __init__(
        self,
        prefix: str | Path,
        tokenizer: TokenizerInfo | None = None,
        *,
        dtype: DTypeLike | None = None,
        scratch: Path | None = None,
        save_tokenizer: bool = True,
    ) -> None:
        self._prefix = writable_prefix(prefix)
        self._tokenizer = tokenizer
        self._save_tokenizer = getattr(tokenizer, "save", None) if save_tokenizer else None
        self._dtype = checked_dtype(dtype, tokenizer)
        self._id_limit = tokenizer.vocab_size if tokenizer else int(np.iinfo(self._dtype).max) + 1
        self._digest = ContentDigest()
        self._counts: Counter[str] = Counter()
        self._input_files: list[tuple[str, int]] = []

        check_replaceable(self._prefix)
        self._prefix.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix=".writing-", dir=scratch or self._prefix.parent)
            self._draft = Path(stack.enter_context(folder)) / "draft"
            self._files = {
                suffix: stack.enter_context(open(beside(self._draft, suffix), "w+b"))
                for suffix in (BIN, PROMPTS, ".lengths")
            }
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "CorpusWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                self._finish_draft()
                publish(self._draft, self._prefix)

    @property
    def num_tokens(self) -> int:
        """The number of tokens added so far."""
        return self._counts["tokens"]

    def add_document(self, tokens: ArrayLike, prompt_length: int = 0) -> None:
        """Add one document. Its first `prompt_length` tokens have no loss. No end-of-document token is appended."""
        tokens = np.asarray(tokens)
        self.add_tokens(tokens)
        self.end_documents([len(tokens)], [prompt_length])

    def add_tokens(self, tokens: ArrayLike) -> None:
        """Append the tokens of several documents, or of part of one. Call `end_documents` to mark the boundaries."""
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise DataError(f"Tokens must be a flat array of integers, not {tokens.dtype} {tokens.shape}.")
        if (token := id_outside(tokens, self._id_limit)) is not None:
            raise DataError(
                f"Token id {token} cannot be stored: this corpus takes ids 0 to {self._id_limit - 1}. "
                "Check the tokenizer's vocabulary size."
            )
        data = tokens.astype(self._dtype, copy=False).tobytes()
        self._files[BIN].write(data)
        self._digest.tokens.update(data)
        self._counts["tokens"] += len(tokens)
        report_progress()

    def end_documents(self, lengths: ArrayLike, prompt_lengths: ArrayLike | None = None) -> None:
        """Mark the boundaries of the next documents by their lengths in tokens, which include their prompts."""
        lengths = np.asarray(lengths, "<i8")
        prompts = np.zeros_like(lengths) if prompt_lengths is None else np.asarray(prompt_lengths, "<i8")
        if prompts.shape != lengths.shape or ((prompts < 0) | (prompts > lengths)).any():
            raise DataError("Each document needs a prompt length between 0 and its own length.")
        self._files[".lengths"].write(lengths.tobytes())
        self._files[PROMPTS].write(prompts.tobytes())
        self._digest.add_documents(lengths, prompts)
        self._counts["documents"] += len(lengths)
        self._counts["tokens_in_documents"] += int(lengths.sum())
        self._counts["prompt_tokens"] += int(prompts.sum())

    def end_file(self, name: str) -> None:
        """Record that the documents added since the last call came from the input file with this name."""
        self._record_file(name, self._documents_without_file())

    def _documents_without_file(self) -> int:
        return self._counts["documents"] - self._counts["documents_in_files"]

    def _record_file(self, name: str, documents: int) -> None:
        self._input_files.append((name, documents))
        self._counts["documents_in_files"] += documents

    def count_skipped(self, *, empty_records: int = 0, bad_records: int = 0) -> None:
        """Add to the counts of skipped input records, which are stored in PREFIX.meta.json."""
        self._counts.update(empty_records=empty_records, bad_records=bad_records)

    def add_corpus(self, prefix: str | AnyPath, *, file_names: Sequence[str] | None = None) -> None:
        """Append every document of another indexed corpus, converting its tokens to this corpus's dtype.

        Its input files keep their recorded names, unless `file_names` gives others.
        """
        pair = Pair(prefix)
        if self._tokenizer:
            pair.check_tokenizer(self._tokenizer)
        if self._documents_without_file():
            self.end_file(UNNAMED_FILE)
        for name, documents in pair.files(file_names):
            self._record_file(name, documents)
        read = ContentDigest()
        for lengths, prompts in pair.document_blocks():
            self.end_documents(lengths, prompts)
            read.add_documents(lengths, prompts)
        for tokens in pair.token_blocks():
            self.add_tokens(tokens)
            read.tokens.update(tokens.tobytes())
        if pair.sidecar:
            if read.hexdigest() != pair.sidecar.fingerprint:  # Otherwise the copy would hide the damage.
                raise DataError(
                    f"{pair.prefix} does not match its checksum. Delete it, and copy or prepare it again."
                )
            self.count_skipped(empty_records=pair.sidecar.empty_records, bad_records=pair.sidecar.bad_records)

    def _length_blocks(self) -> Iterator[np.ndarray]:
        file = self._files[".lengths"]
        file.seek(0)
        while data := file.read(8 * BLOCK):
            report_progress()
            yield np.frombuffer(data, "<i8")

    def _finish_draft(self) -> None:
        counts = self._counts
        if counts["tokens"] != counts["tokens_in_documents"]:
            raise DataError(
                f"{counts['tokens']} tokens were added, but the documents' lengths sum to "
                f"{counts['tokens_in_documents']}."
            )
        for file in self._files.values():
            file.flush()
        with open(beside(self._draft, IDX), "wb") as index:
            write_index(index, self._dtype, self._length_blocks)
        if self._documents_without_file():
            self.end_file(UNNAMED_FILE)
        tokenizer_folder = beside(self._draft, TOKENIZER)
        if self._save_tokenizer:
            tokenizer_folder.mkdir()
            self._save_tokenizer(tokenizer_folder)
        sidecar = Sidecar(
            documents=counts["documents"],
            tokens=counts["tokens"],
            fingerprint=self._digest.hexdigest(),
            sample_digest=sample_digest(self._draft),
            has_prompts=counts["prompt_tokens"] > 0,
            empty_records=counts["empty_records"],
            bad_records=counts["bad_records"],
            tokenizer=TokenizerRecord.of(self._tokenizer) if self._tokenizer else None,
            tokenizer_checksum=checksum(tokenizer_folder) if tokenizer_folder.exists() else "",
            files=self._input_files,
        )
        beside(self._draft, SIDECAR).write_text(sidecar.to_json(), encoding="utf-8")
        if not sidecar.has_prompts:
            beside(self._draft, PROMPTS).unlink()


def checked_dtype(dtype: DTypeLike | None, tokenizer: TokenizerInfo | None) -> np.dtype:
    if dtype is None:
        if tokenizer is None:
            raise DataError("A corpus needs a tokenizer or a dtype, to set the width of its tokens.")
        return token_dtype(tokenizer.vocab_size)
    known = {kind.name: kind for kind in DTYPES.values()}
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in known:
        raise DataError(f"Tokens cannot be stored as {name}; use one of {', '.join(known)}.")
    if tokenizer and tokenizer.vocab_size - 1 > np.iinfo(known[name]).max:
        raise DataError(
            f"{name} is too narrow for the tokenizer {tokenizer.name}, whose ids go up to "
            f"{tokenizer.vocab_size - 1}. Use {token_dtype(tokenizer.vocab_size).name}, the default."
        )
    return known[name]


def merge_corpora(
    prefixes: Sequence[str | Path], output_prefix: str | Path, *, dtype: DTypeLike | None = None
) -> dict[str, Any]:
    """Concatenate indexed corpora into one, with a dtype wide enough for all. Return its summary statistics."""
    pairs = [Pair(prefix) for prefix in prefixes]
    if not pairs:
        raise DataError("No corpus was given to merge.")
    input_files = [file for pair in pairs for file in corpus_files(pair.prefix)]
    check_not_an_output(input_files, writable_prefix(output_prefix))
    named = next((pair for pair in pairs if pair.tokenizer), None)
    tokenizer = named.tokenizer if named else None
    if tokenizer:
        for pair in pairs:
            pair.check_tokenizer(tokenizer)
    if dtype is None and tokenizer is None:
        dtype = max((pair.index.dtype for pair in pairs), key=lambda kind: int(np.iinfo(kind).max))
    with CorpusWriter(output_prefix, tokenizer, dtype=dtype) as writer:
        for pair in pairs:
            writer.add_corpus(pair.prefix)
        if named and beside(named.prefix, TOKENIZER).is_dir():
            shutil.copytree(local_copy(beside(named.prefix, TOKENIZER)), beside(writer._draft, TOKENIZER))
    return summarize_corpus(output_prefix)
