"""Telling a dataset's data from the files that only describe it."""

import json
import re
from collections.abc import Callable

from data_utils.errors import DataError
from data_utils.remote import AnyPath

_CARD = re.compile(r"(readme|licen[sc]e)(\.(md|txt|rst))?", re.IGNORECASE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def data_files(given: AnyPath, files: list[AnyPath], format_of: Callable[[AnyPath], str]) -> list[AnyPath]:
    """Of the `files` that the folder or pattern `given` stands for, return those that hold data."""
    present = set(files)
    left_out = {file for file in files if file.name in _METADATA}
    for file in files:
        if file.name == "dataset_dict.json":
            _refuse_several_splits(file)
        elif file.name == "state.json" and file.with_name("dataset_info.json") in present:
            # `save_to_disk` lists its shards here. `map` and `filter` later put their caches beside them.
            shards = _listed(file, "_data_files", "filename")
            if missing := [name for name in shards if file.with_name(name) not in present]:
                raise DataError(f"{file} lists {missing[0]}, which is missing. Copy the dataset again.")
            left_out |= {other for other in files if other.parent == file.parent and other.name not in shards}
        elif file.name.endswith(".csv.gz") and file.with_name(f"{file.name[:-7]}.npy") in present:
            left_out.add(file)  # Dolma's list of the documents in a token file.
    cards = {file for file in files if _CARD.fullmatch(file.name)}
    others = present - left_out - cards
    if any(format_of(file) == "text" for file in others):
        # Among text files, as in a corpus of source code, only the named folder's own README describes the data.
        cards = {file for file in cards if file.parent == given}
    if others:
        left_out |= cards
    return [file for file in files if file not in left_out]


def _refuse_several_splits(file: AnyPath) -> None:
    splits = _listed(file, "splits")
    if len(splits) > 1:
        raise DataError(
            f"{file.parent} holds the splits {', '.join(splits)}, which would all be read as one. Name one of "
            f"them, as in {file.parent / ('train' if 'train' in splits else splits[0])}."
        )


def _listed(file: AnyPath, key: str, field: str | None = None) -> list[str]:
    """The names in a list that the `datasets` library keeps in a JSON file."""
    try:
        with file.open("rb") as stream:
            names = [item[field] if field else item for item in json.load(stream)[key]]
        if all(isinstance(name, str) and name and "/" not in name for name in names):
            return names
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise DataError(
        f"{file} is not as `save_to_disk` writes it. Save the dataset again, or name its .arrow files."
    )
