"""Fetching a tokenizer's files from the Hugging Face hub."""

import difflib
from contextlib import suppress
from pathlib import Path

from data_utils.errors import DataError
from data_utils.hub import could_not_fetch, is_hub_name

_FILE_SUFFIXES = (".json", ".txt", ".model")
_CONFIG = "tokenizer_config.json"
_SETTINGS = (_CONFIG, "special_tokens_map.json", "added_tokens.json", "config.json")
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
    """A local folder with the tokenizer files of a repository. The network is used only if it must be."""
    if not is_hub_name(name) or name.endswith(_FILE_SUFFIXES):
        raise DataError(f"The tokenizer {name} does not exist.{_suggestion(name)} {_choices()}")
    from huggingface_hub import try_to_load_from_cache

    folder = _cached(name)
    # Other programs may have fetched the vocabulary alone, without the file that names its end token.
    if folder and try_to_load_from_cache(name, _CONFIG) is not None:
        return folder
    try:
        return _download(name)
    except Exception as error:  # Besides its own errors, the client lets those of its HTTP library through.
        if folder:
            return folder
        raise DataError(
            f"The tokenizer {name} is not a file or folder in {Path.cwd()}, and {could_not_fetch(error)}."
            f"{_suggestion(name)} {_choices()}"
        ) from None


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for files in _VOCABULARIES:
        found = [try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(path, str) for path in found):
            return Path(str(found[0])).parent
    return None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    present = set(list_repo_files(name))
    vocabulary = next((files for files in _VOCABULARIES if present.issuperset(files)), None)
    if vocabulary is None:
        raise FileNotFoundError("the repository has no tokenizer files")
    if _CONFIG not in present:
        # Asking makes the cache note the absence. Mirrors report it with errors of several kinds.
        with suppress(Exception):
            hf_hub_download(name, _CONFIG)
    # The vocabulary comes last, so that an interrupted download does not pass for a cached tokenizer.
    paths = [hf_hub_download(name, file) for file in (*_SETTINGS, *vocabulary) if file in present]
    return Path(paths[-1]).parent


def _suggestion(name: str) -> str:
    path = Path(name).expanduser()
    try:
        neighbours = [str(entry) for entry in path.parent.iterdir()]
    except OSError:
        neighbours = []
    close = difflib.get_close_matches(str(path).lower(), ["byte", "char"], n=1, cutoff=0.75)
    close = close or difflib.get_close_matches(path.name, [Path(entry).name for entry in neighbours], 1, 0.8)
    if not close:
        return ""
    return f" Did you mean {close[0] if close[0] in ('byte', 'char') else path.with_name(close[0])}?"


def _choices() -> str:
    return "Give byte, char, the path of a tokenizer, or a hub name such as openai-community/gpt2."
