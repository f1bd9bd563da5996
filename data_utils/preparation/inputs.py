"""The inputs of a preparation: what they are, how they group into shards, and whether they changed."""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.indexed import corpus_files, corpus_prefix, is_corpus, recorded_files, summarize_corpus
from data_utils.indexed.pair import SIDECAR, beside
from data_utils.liveness import report_progress
from data_utils.readers import (
    PARTS_SUFFIX,
    Inputs,
    ReadOptions,
    as_list,
    file_format,
    find_files,
    open_source,
)
from data_utils.readers.files import matching_paths, name_below
from data_utils.readers.raw_tokens import HEAD_BYTES, token_layout
from data_utils.remote import AnyPath, RemotePath, as_path, remote_session

# Raise this when the same files and settings start to give other tokens, so that caches are rebuilt.
_RULES_VERSION = 1
_MIN_SHARD_BYTES = 2**22
_SHARDS_WANTED = 1024


@dataclass(frozen=True)
class Input:
    """A raw file, or a corpus that is prepared already."""

    path: AnyPath
    prepared: bool
    size: int
    changed_ns: int
    stamp: str  # The path, size and times. It changes with any write, and needs no read.
    # What `IndexedCorpus.files` calls it: one name for a raw file, and a prepared corpus's own list.
    file_names: tuple[str, ...] = field(compare=False)

    @classmethod
    def at(cls, path: AnyPath, *, prepared: bool, file_names: Sequence[str] = ()) -> "Input":
        if isinstance(path, RemotePath):
            objects = corpus_files(path) if prepared else [path]
            size, stamp = (
                sum(file.stat().st_size for file in objects),
                " ".join(file.identity for file in objects),
            )
            return cls(path, prepared, size, 0, stamp, tuple(file_names))
        try:
            stats = [file.stat() for file in (corpus_files(path) if prepared else [path])]
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None
        # The change time is there because `cp -p`, rsync and tar set the modification time back.
        facts = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        size, changed_ns = sum(stat.st_size for stat in stats), max(stat.st_ctime_ns for stat in stats)
        return cls(path, prepared, size, changed_ns, f"{os.path.abspath(path)} {facts}", tuple(file_names))

    def files(self) -> list[AnyPath]:
        return corpus_files(self.path) if self.prepared else [self.path]

    def content_digest(self) -> str:
        return digest([_sha256(path) for path in self.files()])


def _sha256(path: AnyPath) -> str:
    if isinstance(
        path, RemotePath
    ):  # Its version stands for its content, which is then downloaded only once.
        return path.identity
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
            report_progress()
    return checksum.hexdigest()


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def reading_key(inputs: Sequence[Input], options: ReadOptions) -> str:
    """Return a hash of everything that determines the documents, apart from the bytes of the files."""
    formats = ["corpus" if item.prepared else file_format(item.path, options) for item in inputs]
    return digest(_RULES_VERSION, formats, options.key())


@remote_session()
def find_inputs(names: Inputs) -> list[Input]:
    found = []
    direct_names: set[str] = set()
    for name in _expand_pairs(names):
        if is_corpus(name):
            summary = summarize_corpus(name)
            if not summary["tokens"]:
                raise DataError(f"{name} holds no tokens. Prepare it again, or leave it out.")
            file_names = [file_name for file_name, _ in recorded_files(name)]
            found.append(Input.at(corpus_prefix(name), prepared=True, file_names=file_names))
        else:
            _refuse_half_a_pair(name)
            for path in find_files([name]):
                file_name = _stable_name(path, name, direct_names)
                found.append(Input.at(path, prepared=False, file_names=[file_name]))
    return found


def _stable_name(file: AnyPath, given: AnyPath, direct_names: set[str]) -> str:
    """A name for the file that depends neither on where the data lies nor on the files beside it.

    `given` is the file, folder or pattern that the user named. `direct_names` collects the names of the files
    that were named one by one: of a/text.txt and b/text.txt, the second takes its folder into its name.
    """
    if file == given:
        parts = file.parts if isinstance(file, RemotePath) else Path(os.path.abspath(file)).parts
        endings = ("/".join(parts[-count:]) for count in range(1, len(parts)))
        name = next((ending for ending in endings if ending not in direct_names), file.name)
        direct_names.add(name)
    else:
        name = name_below(file, given)
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def file_names_of(inputs: Sequence[Input]) -> list[str]:
    return [name for item in inputs for name in item.file_names]


def _expand_pairs(names: Inputs) -> Iterator[AnyPath]:
    """Expand patterns such as *.idx. A corpus that is listed by both of its files is yielded once."""
    listed = [as_path(name) for name in as_list(names)]
    given = set(listed)
    for name in listed:
        if name.suffix == ".bin" and name.with_suffix(".idx") in given:
            continue
        if name.suffix in (".bin", ".idx") and not _exists(name):
            yield from matching_paths(name) or [name]
        else:
            yield name


def _exists(path: AnyPath) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.exists(path)


def _refuse_half_a_pair(path: AnyPath) -> None:
    """A .bin file that is named directly may be a raw token file, unless `prepare` has left its traces beside it."""
    is_bucket = isinstance(path, RemotePath) and path.is_root
    if is_bucket or (path.suffix not in (".bin", ".idx") and _exists(path)):
        return
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    is_unfinished = (_exists(beside(prefix, suffix)) for suffix in (SIDECAR, PARTS_SUFFIX))
    if _exists(beside(prefix, ".bin")) and (path.suffix != ".bin" or any(is_unfinished)):
        raise DataError(
            f"{prefix}.bin has no {prefix.name}.idx beside it. Copy that too, or run `megalm prepare` to "
            "its end. A file of bare token ids is given by its full name."
        )


def check_inputs(inputs: Inputs, options: ReadOptions = ReadOptions()) -> None:  # noqa: B008
    """Raise DataError if an input is missing, empty or unreadable. Reads no more than a few samples."""
    found = find_inputs(inputs)
    for item in found:
        if not item.prepared and isinstance(item.path, Path) and not os.access(item.path, os.R_OK):
            raise DataError(f"{item.path} cannot be read. Check its permissions.")
    raw = (item.path for item in found if item.size and not item.prepared)
    token_files = (path for path in raw if path.suffix == ".bin" and file_format(path, options) == "tokens")
    if (first := next(token_files, None)) is not None:  # It may be half of an indexed corpus.
        with open_source(first, options, Counter()) as source:
            token_layout(first, source.binary.read(HEAD_BYTES), options)


def raw_files(inputs: Inputs) -> list[AnyPath]:
    """Return the files of the inputs that are not prepared corpora."""
    return [item.path for item in find_inputs(inputs) if not item.prepared]


def let_stamps_settle(inputs: Sequence[Input]) -> None:
    """Sleep until the file system's clock has ticked, so that any later write changes the inputs' stamps."""
    newest = max(item.changed_ns for item in inputs)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def check_unchanged(inputs: Sequence[Input]) -> None:
    for item in inputs:
        if Input.at(item.path, prepared=item.prepared) != item:
            raise DataError(f"{item.path} changed while it was read. Run again once it is complete.")


def shards_of(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    """Group consecutive files into shards, the unit of work that survives a kill. A prepared corpus is one shard."""
    enough = max(_MIN_SHARD_BYTES, sum(item.size for item in inputs) // _SHARDS_WANTED)
    shard: list[Input] = []
    size = 0
    for item in inputs:
        if shard and (size >= enough or item.prepared or shard[0].prepared):
            yield shard
            shard, size = [], 0
        shard.append(item)
        size += item.size
    yield shard


def label(names: Inputs) -> str:
    """A short name for the inputs, for messages."""
    first, *others = as_list(names)
    return (as_path(first).name or str(first)) + (f" and {len(others)} more" if others else "")
