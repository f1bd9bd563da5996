"""Where a preparation writes, and the checks that keep it away from its inputs and from other files."""

import os
import re
import shutil
from pathlib import Path

from data_utils.errors import DataError, suggest
from data_utils.indexed.pair import is_corpus, writable_prefix
from data_utils.indexed.publishing import check_not_an_output, check_replaceable, output_paths
from data_utils.preparation.inputs import find_inputs
from data_utils.preparation.locks import disk_errors
from data_utils.readers import PARTS_SUFFIX, Inputs, as_list, could_match

# What a preparation puts into its parts folder: shards, scratch folders, locks, and hidden temporary files.
_OWN_PART = re.compile(r"([0-9a-f]{32}|merge|job-\d+-of-\d+)(\..+)?|\..+")

# A file of each kind that the cache holds, to test a folder or a pattern against.
_ENTRY = "0" * 32
_CACHE_FILES = (
    f"alphabets/{_ENTRY}.json",
    f"contents/{_ENTRY}.json",
    f"contents/{_ENTRY}.lock",
    f"corpora/{_ENTRY}/lock",
    f"corpora/{_ENTRY}/corpus.bin",
    f"corpora/{_ENTRY}/corpus.idx",
    f"documents/{_ENTRY}/starts",
    f"objects/{_ENTRY}/pieces",
    "ranges/blocks",
    f"outputs/{_ENTRY}",
    f"texts/{_ENTRY}/texts.bin",
)


def parts_folder(prefix: Path) -> Path:
    """The folder of an unfinished preparation, which is deleted when the corpus is complete."""
    return Path(f"{prefix}{PARTS_SUFFIX}")


def check_output(inputs: Inputs, prefix: str | Path) -> None:
    """Raise DataError if preparing `inputs` at `prefix` would destroy an input, or a file that is not megalm's."""
    output = writable_prefix(prefix)
    if str(prefix).endswith(os.sep) or Path(prefix).name in ("", ".."):
        raise DataError(f"The output {prefix} is a folder. Add a name, as in {Path(prefix, 'corpus')}.")
    files = [file for item in find_inputs(inputs) for file in item.files()]
    with disk_errors(output.parent, "Choose another output."):
        check_not_an_output(files, output)
        check_replaceable(output)
        _check_parts_folder(parts_folder(output), [file for file in files if isinstance(file, Path)])


def _check_parts_folder(parts: Path, inputs: list[Path]) -> None:
    if parts.is_symlink() or (parts.exists() and not parts.is_dir()):
        foreign = [parts]
    elif parts.is_dir():
        real_folder = parts.resolve()
        foreign = [path for path in inputs if path.resolve().is_relative_to(real_folder)]
        foreign += [path for path in sorted(parts.iterdir()) if not _OWN_PART.fullmatch(path.name)]
    else:
        foreign = []
    if foreign:
        raise DataError(
            f"megalm keeps unfinished work in {parts} and deletes that folder at the end, which would destroy "
            f"{foreign[0]}. Choose another output, or move it away."
        )


def discard_corpus(prefix: Path) -> None:
    """Delete what is left of a damaged corpus. This is only for the cache and for a parts folder."""
    for path in output_paths(prefix):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def check_outside_cache(inputs: Inputs, cache: Path) -> None:
    """Raise DataError if a folder or a pattern among the inputs covers the files of the cache."""
    for name in as_list(inputs):
        if not is_corpus(name) and any(could_match(name, cache / file) for file in _CACHE_FILES):
            setting = suggest("{}", "cache_dir", otherwise="$MEGALM_CACHE")
            raise DataError(
                f"{name} covers the cache in {cache}, whose files would be read as data. Put the cache "
                f"elsewhere ({setting}), or name the data more narrowly."
            )
