"""Expanding files, folders and glob patterns into lists of files, and inferring formats from file names."""

import fnmatch
import functools
import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_utils.errors import DataError
from data_utils.readers.options import ReadOptions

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
    ".npy": "npy",
}
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS")
_PREPARED = (".bin", ".idx", ".meta.json", ".prompts", ".tokenizer")

PARTS_SUFFIX = ".megalm-parts"  # The folder of an unfinished `prepare`.

Inputs = Sequence[str | Path]


def file_format(path: Path, options: ReadOptions) -> str:
    if options.format:
        return options.format
    name = Path(path.name.lower())
    if name.suffix in _COMPRESSED:
        name = name.with_suffix("")
    return _FORMATS.get(name.suffix, "text")


def as_list(inputs: Inputs) -> list[str | Path]:
    # A bare string is a sequence too, of one-letter names.
    names: list[str | Path] = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    if not names or not all(names):
        raise DataError("No input was given. Name at least one file, folder or pattern.")
    return names


def find_files(inputs: Inputs) -> list[Path]:
    """List the files that the given file names, folders and glob patterns refer to.

    Inputs keep their order; within a folder or a pattern, files are sorted by path. Folders and patterns
    leave out hidden files and the output of `prepare`.
    """
    return [path for name in as_list(inputs) for path in _expand(Path(os.path.expanduser(name)))]


def could_match(name: str | Path, file: Path) -> bool:
    """Whether `find_files([name])` lists `file`, or will once that file exists."""
    given = Path(os.path.expanduser(name))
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


def _is_pattern(path: Path) -> bool:
    return any(mark in str(path) for mark in "*?[")


def _expand(path: Path) -> list[Path]:
    if os.path.isfile(path):
        if path.stat().st_size == 0:
            raise DataError(f"{path} is empty. Check that it was copied in full, or leave it out.")
        return [path]
    if os.path.isdir(path):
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
    if not any(file.stat().st_size for file in files):
        raise DataError(
            f"{path} holds or matches no file with raw data in it. Check the name; "
            "a prepared corpus is given by its prefix."
        )
    formats = sorted({file_format(file, ReadOptions()) for file in files})
    if len(formats) > 1:
        _warn_once(f"{path} mixes {' and '.join(formats)} files, and all are read. A pattern picks some.")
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


def _is_left_out(path: Path) -> bool:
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
