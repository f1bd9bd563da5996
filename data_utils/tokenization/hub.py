"""Fetching a tokenizer's files from the Hugging Face hub."""

import difflib
import os
from pathlib import Path

from data_utils.errors import DataError
from data_utils.hub import HubError, Snapshot, fetch, is_hub_name

_FILE_SUFFIXES = (".json", ".txt", ".model")
_CONFIG = "tokenizer_config.json"
_SETTINGS = (
    _CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "specially_added_tokens",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_CHOICES = "Give byte, char, the path of a tokenizer, or a hub name such as openai-community/gpt2."
_NAMED_TEMPLATES = "additional_chat_templates/"
# In order of preference: only the first that the repository has is fetched.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("merges.txt", "vocab.json"),
    ("tokenizer.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
    ("vocab.txt",),
)


def hub_folder(name: str) -> Path:
    """Return a local folder with a repository's tokenizer files. They are downloaded only if they are not cached."""
    if not is_hub_name(name) or name.endswith(_FILE_SUFFIXES):
        raise DataError(f"The tokenizer {name} does not exist.{_suggestion(name)} {_CHOICES}")
    try:
        # Other programs may have fetched the vocabulary alone, without the file that names its end token.
        return fetch("tokenizer", name, _choose_files, _has_vocabulary, cached_if_it_has=_CONFIG)
    except HubError as error:
        raise DataError(
            f"The tokenizer {name} is not a file or folder in {Path.cwd()}, and {error}."
            f"{_suggestion(name)} {_CHOICES}"
        ) from None


def _choose_files(listing: Snapshot) -> list[str]:
    present = set(listing.files)
    vocabulary = next((files for files in _VOCABULARIES if present.issuperset(files)), None)
    if vocabulary is None:
        raise HubError(FileNotFoundError("the repository has no tokenizer files"))
    settings = [file for file in listing.files if file in _SETTINGS or file.startswith(_NAMED_TEMPLATES)]
    # The vocabulary comes last, so that an interrupted download does not pass for a cached tokenizer.
    return [*settings, *vocabulary]


def _has_vocabulary(folder: Path) -> bool:
    return any(all((folder / file).is_file() for file in files) for files in _VOCABULARIES)


def _suggestion(name: str) -> str:
    path = Path(name).expanduser()
    if close := difflib.get_close_matches(str(path).lower(), ["byte", "char"], n=1, cutoff=0.75):
        return f" Did you mean {close[0]}?"
    try:
        close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)
    except OSError:
        return ""
    return f" Did you mean {path.with_name(close[0])}?" if close else ""
