"""The files of one corpus, checked against each other without reading much of them."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from data_utils.errors import DataError
from data_utils.indexed.index import Index
from data_utils.remote import AnyPath, RemotePath, as_path, local_copy, read_pieces

BIN, IDX, SIDECAR, PROMPTS, TOKENIZER = ".bin", ".idx", ".meta.json", ".prompts", ".tokenizer"
UNNAMED_FILE = ""  # Stands for documents whose input file was not recorded.

_FORMAT = "megalm-corpus"
_VERSION = 1
# The sample's size and places are part of the format: the sidecar holds its digest.
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_MAX_SIDECAR_BYTES = 2**29  # Room for the names of several million input files.

_P = TypeVar("_P", bound=AnyPath)


class TokenizerInfo(Protocol):
    """The attributes of a tokenizer that a corpus needs."""

    @property
    def name(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def eod_id(self) -> int: ...
    @property
    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class TokenizerRecord:
    """What the sidecar stores about the corpus's tokenizer."""

    name: str
    vocab_size: int
    eod_id: int
    fingerprint: str

    @classmethod
    def of(cls, tokenizer: TokenizerInfo) -> "TokenizerRecord":
        sizes = int(tokenizer.vocab_size), int(tokenizer.eod_id)
        return cls(str(tokenizer.name), *sizes, tokenizer.fingerprint)


@dataclass(frozen=True)
class Sidecar:
    """The content of PREFIX.meta.json."""

    documents: int
    tokens: int
    fingerprint: str
    sample_digest: str
    has_prompts: bool
    empty_records: int
    bad_records: int
    tokenizer: TokenizerRecord | None
    # The last two are None in a sidecar of version 0.1.0.
    tokenizer_checksum: str | None  # Of PREFIX.tokenizer/, or "" if no tokenizer was saved.
    files: list | None  # The name and the number of documents of each input file.

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, path: AnyPath) -> "Sidecar | None":
        if not path.exists():
            return None
        local_path = local_copy(path)
        try:
            with open(local_path, "rb") as file:
                fields = json.loads(file.read(min(path.stat().st_size, _MAX_SIDECAR_BYTES)))
            if fields.get("format") != _FORMAT:  # Another tool's file with the same name.
                return None
            version = fields["version"]
            if version == _VERSION:
                record = fields["tokenizer"]
                fields["tokenizer"] = record and _typed(TokenizerRecord, record)
                fields["files"] = _checked_files(fields.get("files"), fields["documents"])
                return _typed(cls, {"tokenizer_checksum": None, **fields})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"{path} is damaged ({error}). Copy or prepare the corpus again.") from None
        raise DataError(f"{path} has format version {version}, and this megalm reads {_VERSION}. Upgrade it.")


def _checked_files(files: Any, documents: int) -> list[tuple[str, int]] | None:
    if files is None:
        return None
    entries = [(name, count) for name, count in files]
    well_formed = all(isinstance(name, str) and type(count) is int and count >= 0 for name, count in entries)
    if not well_formed or sum(count for _, count in entries) != documents:
        raise ValueError("its list of files does not add up to its documents")
    return entries


def _typed(cls: Any, fields: dict[str, Any]) -> Any:
    for name, kind in cls.__annotations__.items():
        if not isinstance(fields[name], kind):
            raise TypeError(f"{name} has the wrong type")
    return cls(**{name: fields[name] for name in cls.__annotations__})


def beside(prefix: _P, suffix: str) -> _P:
    # Not with_suffix: a prefix may hold dots.
    is_remote = isinstance(prefix, RemotePath)
    return cast(_P, prefix.with_name(prefix.name + suffix) if is_remote else Path(f"{prefix}{suffix}"))


def _is_file(path: AnyPath) -> bool:
    return path.is_file() if isinstance(path, RemotePath) else os.path.isfile(path)


def corpus_prefix(path: str | AnyPath) -> AnyPath:
    """Return PREFIX, given any of PREFIX, PREFIX.bin and PREFIX.idx."""
    prefix = as_path(path)
    if prefix.suffix in (BIN, IDX) and not _is_file(beside(prefix, IDX)):
        return prefix.with_suffix("")
    return prefix


def writable_prefix(path: str | Path) -> Path:
    """Return `corpus_prefix(path)` for a corpus that is to be written."""
    prefix = as_path(path)
    if isinstance(prefix, RemotePath):
        raise DataError(
            f"The output {prefix} is a URL. Write the corpus to a local folder, and upload its files."
        )
    return cast(Path, corpus_prefix(prefix))


def is_corpus(path: str | AnyPath) -> bool:
    """Whether the path is the prefix of an indexed corpus, or one of its two files. Nothing is checked."""
    given = as_path(path)
    if isinstance(given, RemotePath) and given.is_root:
        return False
    prefix = corpus_prefix(given)
    if prefix == given and _is_file(prefix):
        return False  # A raw file that shares its name with the corpus made from it.
    return _is_file(beside(prefix, IDX))


def corpus_files(prefix: _P) -> list[_P]:
    """The files that hold a corpus's content."""
    optional = [beside(prefix, suffix) for suffix in (SIDECAR, PROMPTS)]
    return [beside(prefix, BIN), beside(prefix, IDX), *(path for path in optional if path.exists())]


def sample(path: AnyPath, pieces: int = _SAMPLES) -> bytes:
    """Read all of a small file, or evenly spaced pieces of a large one that start on token boundaries."""
    size = path.stat().st_size
    if size <= pieces * _SAMPLE_BYTES:
        return read_pieces(path, [(0, size)])
    starts = [(size - _SAMPLE_BYTES) * number // (pieces - 1) // 8 * 8 for number in range(pieces)]
    return read_pieces(path, [(start, start + _SAMPLE_BYTES) for start in starts])


def sample_digest(prefix: AnyPath) -> str:
    # The index's header, which the sample holds, fixes the sizes of both files.
    return hashlib.sha256(sample(local_copy(beside(prefix, IDX))) + sample(beside(prefix, BIN))).hexdigest()


class ContentDigest:
    """Computes a corpus's fingerprint block by block. The result does not depend on the block sizes."""

    def __init__(self) -> None:
        self.tokens, self.lengths, self.prompts = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()

    def add_documents(self, lengths: np.ndarray, prompt_lengths: np.ndarray) -> None:
        self.lengths.update(lengths.astype("<i8", copy=False).tobytes())
        self.prompts.update(prompt_lengths.astype("<i8", copy=False).tobytes())

    def hexdigest(self) -> str:
        digests = self.tokens.digest() + self.lengths.digest() + self.prompts.digest()
        return hashlib.sha256(digests).hexdigest()


class Pair:
    """A .bin and .idx pair. Blocks are read rather than mapped, so a full pass uses constant memory."""

    def __init__(self, path: str | AnyPath) -> None:
        self.prefix = prefix = corpus_prefix(path)
        self.bin = beside(prefix, BIN)
        try:
            self.index = Index(beside(prefix, IDX))
            size = self.bin.stat().st_size
            self.sample_digest = sample_digest(prefix)
            self.sidecar = Sidecar.read(beside(prefix, SIDECAR))
            self.prompts = beside(prefix, PROMPTS) if self.sidecar and self.sidecar.has_prompts else None
            prompts_size = self.prompts.stat().st_size if self.prompts else None
        except OSError as error:
            raise DataError(
                f"{error.filename or prefix} cannot be read: {error.strerror}. "
                "A corpus needs all the files that it was written with."
            ) from None
        expected = self.index.tokens * self.index.dtype.itemsize
        if size != expected:
            raise DataError(
                f"{self.bin} has {size:,} bytes where {self.index.path} calls for {expected:,}. "
                "One is damaged, or they are not a pair. Copy or prepare the corpus again."
            )
        if self.sidecar and self.sidecar.sample_digest != self.sample_digest:
            raise DataError(
                f"{prefix}{BIN} and {IDX} are not the files that {prefix}{SIDECAR} describes. If another "
                "tool wrote them anew, delete that file; if not, copy or prepare them again."
            )
        if not self.sidecar and beside(prefix, PROMPTS).exists():
            raise DataError(
                f"{prefix}{PROMPTS} needs {prefix}{SIDECAR} beside it, or prompts would carry a loss."
            )
        if prompts_size not in (None, 8 * self.index.documents):
            raise self._bad_prompts()
        self.tokenizer = self.sidecar.tokenizer if self.sidecar else None
        self.fingerprint = self.sidecar.fingerprint if self.sidecar else self.sample_digest

    def files(self, names: Sequence[str] | None = None) -> list[tuple[str, int]]:
        """Each input file's name and number of documents. `names` take the place of the recorded names."""
        recorded = (self.sidecar and self.sidecar.files) or [(UNNAMED_FILE, self.index.documents)]
        if names is None:
            return list(recorded)
        if len(names) != len(recorded):
            raise DataError(f"{self.prefix} records {len(recorded):,} input files, not {len(names):,}.")
        return [(name, documents) for name, (_, documents) in zip(names, recorded, strict=True)]

    def token_blocks(self) -> Iterator[np.ndarray]:
        with self.bin.open("rb") as file:
            while data := file.read(2**22):
                yield np.frombuffer(data, self.index.dtype)

    def document_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield validated blocks of (document lengths, prompt lengths)."""
        done = position = 0
        for ends in self.index.document_ends():
            lengths = np.diff(ends, prepend=position)
            prompts = np.zeros_like(lengths)
            if self.prompts:
                prompts = np.fromfile(local_copy(self.prompts), "<i8", len(lengths), offset=8 * done)
                if ((prompts < 0) | (prompts > lengths)).any():
                    raise self._bad_prompts()
            yield lengths, prompts
            done, position = done + len(lengths), int(ends[-1])

    def check_tokenizer(self, tokenizer: TokenizerInfo) -> None:
        if self.tokenizer is None:
            tokens = np.frombuffer(sample(self.bin), self.index.dtype)
            check_ids(tokens, tokenizer, str(self.bin))
        elif self.tokenizer.fingerprint != tokenizer.fingerprint:
            stored = beside(self.prefix, TOKENIZER)
            raise DataError(
                f"{self.prefix} was prepared with the tokenizer {_label(self.tokenizer)}, "
                f"not {_label(tokenizer)}. Use {stored if stored.is_dir() else 'that one'} as the tokenizer, "
                "or prepare the corpus again."
            )

    def _bad_prompts(self) -> DataError:
        return DataError(f"{self.prompts} does not fit {self.index.path}. Copy or prepare the corpus again.")


def _label(tokenizer: TokenizerInfo) -> str:
    return f"{tokenizer.name} ({tokenizer.vocab_size:,} ids, fingerprint {tokenizer.fingerprint[:12]})"


def id_outside(tokens: np.ndarray, limit: int) -> int | None:
    """Return a token id that is not in range(limit), or None if all are."""
    extremes = (int(tokens.min()), int(tokens.max())) if tokens.size else ()
    return next((token for token in extremes if not 0 <= token < limit), None)


def check_ids(tokens: np.ndarray, tokenizer: TokenizerInfo, where: str) -> None:
    if (token := id_outside(tokens, tokenizer.vocab_size)) is not None:
        raise DataError(
            f"{where} holds token id {token}, but the tokenizer {tokenizer.name} has ids 0 to "
            f"{tokenizer.vocab_size - 1}. Use the tokenizer that the tokens were made with."
        )
