"""Expanding files, folders and glob patterns into lists of files, and inferring formats from file names."""

import fnmatch
import functools
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from data_utils.errors import DataError
from data_utils.readers.datasets import data_files
from data_utils.readers.options import ReadOptions
from data_utils.remote import AnyPath, RemotePath, as_path

_log = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".xz", ".bz2", ".zst", ".zstd")
_FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
    ".bin": "tokens",
}
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS")
_PREPARED = (".bin", ".idx", ".meta.json", ".prompts", ".tokenizer")
_SPLIT_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # As datasets on the hub name their files.

PARTS_SUFFIX = ".megalm-parts"  # The folder of an unfinished `prepare`.

Inputs = Sequence[str | AnyPath]


def file_format(path: AnyPath, options: ReadOptions) -> str:
    if options.format:
        return options.format
    name = Path(path.name.lower())
    if name.suffix in _COMPRESSED:
        name = name.with_suffix("")
    return _FORMATS.get(name.suffix, "text")


def may_be_raw_tokens(path: AnyPath, options: ReadOptions) -> bool:
    """Whether its name allows that the file is an uncompressed array of token ids. Dolma names those .npy."""
    return file_format(path, options) in ("tokens", "npy") and path.suffix.lower() not in _COMPRESSED


def as_list(inputs: Inputs) -> list[str | AnyPath]:
    # A bare string is a sequence too, of one-letter names.
    names: list[str | AnyPath] = [inputs] if isinstance(inputs, str | AnyPath) else list(inputs)
    if not names or not all(names):
        raise DataError("No input was given. Name at least one file, folder or pattern.")
    return names


def find_files(inputs: Inputs) -> list[AnyPath]:
    """List the files that the given file names, folders and glob patterns refer to.

    Inputs keep their order; within a folder or a pattern, files are sorted by path. Folders and patterns
    leave out hidden files, the output of `prepare`, and a dataset's README and metadata. Any name may be a URL.
    """
    return [path for name in as_list(inputs) for path in _expand(as_path(name))]


def matching_paths(pattern: AnyPath) -> list[AnyPath]:
    """Return what a glob pattern matches, sorted, with prepared corpora included."""
    if isinstance(pattern, RemotePath):
        return sorted(_remote_matches(pattern), key=str) if _is_pattern(pattern) else []
    return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]


def name_below(file: AnyPath, given: AnyPath) -> str:
    """Return the path of a file below the folders that `given`, the name by which it was found, spells out."""
    folders = zip(file.parts[:-1], given.parts, strict=False)
    spelled_out = list(takewhile(lambda pair: pair[0] == pair[1], folders))
    return "/".join(file.parts[len(spelled_out) :])


def could_match(name: str | AnyPath, file: Path) -> bool:
    """Whether `find_files([name])` lists `file`, or will once that file exists."""
    given = as_path(name)
    if isinstance(given, RemotePath):
        return False
    if os.path.isfile(given):
        return given.resolve() == file.resolve()
    fixed_paths = (path for path in (given, *given.parents) if not _is_pattern(path))
    root = given if os.path.exists(given) else next(fixed_paths)
    pattern = given.parts[len(root.parts) :]
    # The file may lie below the root as it is spelled, by way of a link, or only once links are followed.
    for normalized in (os.path.abspath, os.path.realpath):
        top, path = Path(normalized(root)), Path(normalized(file))
        if path.is_relative_to(top) and _parts_match(pattern, path.relative_to(top).parts):
            return True
    return False


def _parts_match(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    if not pattern:  # A folder stands for all that it holds.
        return not any(map(_is_skipped_name, parts))
    if not parts:
        return False
    if pattern[0] == "**":
        descends = not _is_skipped_name(parts[0]) and _parts_match(pattern, parts[1:])
        return descends or _parts_match(pattern[1:], parts)
    matches_wildcard = fnmatch.fnmatchcase(parts[0], pattern[0]) and not _is_skipped_name(parts[0])
    matches = parts[0] == pattern[0] or matches_wildcard
    return matches and _parts_match(pattern[1:], parts[1:])


def _is_pattern(path: AnyPath) -> bool:
    return any(mark in str(path) for mark in "*?[")


def _expand(path: AnyPath) -> list[AnyPath]:
    found: set[AnyPath]
    if path.is_file() if isinstance(path, RemotePath) else os.path.isfile(path):
        if path.stat().st_size == 0:
            raise DataError(f"{path} is empty. Check that it was copied in full, or leave it out.")
        return [path]
    if isinstance(path, RemotePath):
        if not (_is_pattern(path) or path.files_below()):
            raise DataError(f"{path} does not exist. Check the name of the bucket and the path in it.")
        found = {file for file in _remote_matches(path) if not _is_in_a_corpus(file, path)}
    elif os.path.isdir(path):
        found = set(_walk(path))
    elif os.path.exists(path):
        raise DataError(f"{path} is a pipe or a device. Save its content to a file first.")
    elif _is_pattern(path):
        found = {file for match in _matches(path) for file in (_walk(match) if match.is_dir() else [match])}
    else:
        raise DataError(f"{path} does not exist. Check the name; relative names start from {Path.cwd()}.")

    files = sorted(found, key=lambda file: file.parts)
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is a broken link, a pipe or a device. Fix it or move it away.")
    files = data_files(path, files, lambda file: file_format(file, ReadOptions()))
    if not any(file.stat().st_size for file in files):
        raise DataError(
            f"{path} holds or matches no file with raw data in it. Check the name; "
            "a prepared corpus is given by its prefix."
        )
    formats = sorted({file_format(file, ReadOptions()) for file in files})
    if len(formats) > 1:
        _warn_once(f"{path} mixes {' and '.join(formats)} files, and all are read. A pattern picks some.")
    splits = {match[1] for file in files if (match := _SPLIT_SHARD.match(file.name))}
    if "train" in splits and len(splits) > 1:
        _warn_once(
            f"{path} mixes the splits {' and '.join(sorted(splits))}, and all are read. A pattern picks one."
        )
    return files


@functools.cache  # A job lists its inputs several times.
def _warn_once(message: str) -> None:
    _log.warning(message)


def _matches(pattern: Path) -> Iterator[Path]:
    for match in map(Path, glob.glob(str(pattern), recursive=True)):
        # A hidden name is kept if the pattern spells it out, and skipped if a wildcard matched it.
        by_wildcard = (path for path in (match, *match.parents) if path.name not in pattern.parts)
        if not any(map(_is_left_out, by_wildcard)):
            yield match


def _remote_matches(given: RemotePath) -> Iterator[RemotePath]:
    """The files of a folder or a pattern, from one listing of the part of it that is spelled out."""
    root = given
    while _is_pattern(root) and root != root.parent:
        root = root.parent
    depth = len(root.parts)
    return (file for file in root.files_below() if _parts_match(given.parts[depth:], file.parts[depth:]))


def _is_in_a_corpus(file: RemotePath, given: RemotePath) -> bool:
    """Whether the file, or its folder, belongs to a prepared corpus that `given` does not spell out."""
    return any(
        _is_left_out(path) for path in (file, file.parent) if path.name not in (*given.parts, given.name)
    )


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # A link to a parent would never end.
        return
    try:
        entries = [entry for entry in folder.iterdir() if not _is_left_out(entry)]
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from None
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, (*above, folder.resolve()))
        else:
            yield entry


def _is_skipped_name(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name in _CLUTTER or name.endswith(PARTS_SUFFIX)


def _is_left_out(path: AnyPath) -> bool:
    name = path.name
    if _is_skipped_name(name):
        return True
    if name.endswith(".idx") and path.with_suffix(".bin").exists():
        _warn_once(
            f"The prepared corpus {path.with_suffix('')} is left out. To use it, name that prefix, or *.idx."
        )
    # A corpus prepared into its own input folder must not become input the next time.
    return any(
        path.with_name(name.removesuffix(suffix) + sign).exists()
        for suffix in _PREPARED
        if name.endswith(suffix)
        for sign in (".idx", PARTS_SUFFIX)
    )
