"""Matching source files with target files by their names."""

import operator
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from pathlib import Path, PurePosixPath

from data_utils.errors import DataError
from data_utils.readers import Inputs, as_list, find_files
from data_utils.remote import AnyPath

# Numbers, and words in any script. A capital letter after a small one begins a new word, as in `newsEn`.
_WORD = re.compile(r"\d+|[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")
_COMPRESSION = re.compile(r"\.(gz|gzip|xz|bz2|zst|zstd)$", re.IGNORECASE)


def pair_files(source: Inputs, target: Inputs) -> tuple[list[AnyPath], list[AnyPath]]:
    """The files of both sides, ordered so that their lines go together.

    Files that both sides list one by one are paired as listed. Those that a folder or a pattern finds are
    paired by name, since the two sides may sort differently: train.en comes before train.extra.en, but
    train.fr after train.extra.fr.
    """
    found = [[find_files([name]) for name in as_list(side)] for side in (source, target)]
    listed_one_by_one = all(len(files) == 1 for side in found for files in side)
    if listed_one_by_one:
        return [files[0] for files in found[0]], [files[0] for files in found[1]]
    if [len(files) for files in found[0]] == [len(files) for files in found[1]]:
        groups = list(zip(*found, strict=True))
    else:
        all_sources, all_targets = ([path for files in side for path in files] for side in found)
        groups = [(all_sources, all_targets)]
    sources = [path for group_sources, _ in groups for path in group_sources]
    targets = [path for group in groups for path in _in_order_of(*group)]
    return sources, targets


def _in_order_of(sources: list[AnyPath], targets: list[AnyPath]) -> list[AnyPath]:
    """Reorder the targets to match the sources. Two files match if their names differ only in the language."""
    if len(sources) == 1 or len(targets) == 1:
        return targets
    source_keys, target_keys = _names_without_side(sources, targets)
    if len(sources) != len(targets):
        # The sides are cut into files at different lines, and are read end to end. That is safe only if their
        # order does not depend on the language's name.
        if source_keys == sorted(source_keys) and target_keys == sorted(target_keys):
            return targets
        raise DataError(
            f"The source has {len(sources)} files, such as {sources[0]}, and the target has {len(targets)}, such "
            f"as {targets[0]}, and their names do not show which lines go together. List the files of both sides "
            "one by one, in the same order."
        )

    if lone_sources := Counter(source_keys) - Counter(target_keys):
        lone_targets = Counter(target_keys) - Counter(source_keys)
        lone_source = sources[source_keys.index(next(iter(lone_sources)))]
        lone_target = targets[target_keys.index(next(iter(lone_targets)))]
        raise DataError(
            f"{lone_source} has no target file of the same name, and {lone_target} has no source file. Give each "
            "pair one name but for the language, or list the files of both sides one by one, in the same order."
        )
    by_key: dict[tuple[str, ...], list[AnyPath]] = {}
    for key, path in zip(target_keys, targets, strict=True):
        by_key.setdefault(key, []).append(path)
    return [by_key[key].pop(0) for key in source_keys]


def _names_without_side(*sides: Sequence[AnyPath]) -> list[list[tuple[str, ...]]]:
    """The words of each path, without those that mark its side, such as a language or a folder `src`."""
    full_names = [
        [os.path.abspath(path) if isinstance(path, Path) else str(path) for path in side] for side in sides
    ]
    names = [[_WORD.findall(_COMPRESSION.sub("", name)) for name in side] for side in full_names]
    in_all_sources, in_all_targets = (reduce(operator.and_, map(Counter, side)) for side in names)
    marks = (in_all_sources - in_all_targets) + (in_all_targets - in_all_sources)
    return [[tuple(word for word in name if word not in marks) for name in side] for side in names]


def split_name(names: Sequence[str], langs: Sequence[str]) -> str:
    """Return the name by which a stable split knows a file or a pair of files.

    It leaves out languages and suffixes. So train.en, train.de and train.en-de.fr hold out the same lines, and
    a pair that validates one direction is not trained on in another, or as monolingual text.
    """
    language_words = {word.lower() for lang in langs for word in _WORD.findall(lang)}
    sides = []
    for name in names:
        path = PurePosixPath(_COMPRESSION.sub("", name))
        stem, _, suffixes = path.name.partition(".")
        words = [*_WORD.findall(f"{path.parent}/{stem}"), *re.findall(r"\d+", suffixes)]
        sides.append([word for word in words if word.lower() not in language_words])
    return "-".join(word for word in sides[0] if word in sides[-1])
