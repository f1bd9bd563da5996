"""Finding a tokenizer's files in a folder, and reading the settings that lie beside them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from data_utils.tokenization.spec import Spec, added_token
from data_utils.tokenization.special import USUAL_NAMES

MANIFEST = "megalm_tokenizer.json"
# How the name of a vocabulary ends, in order of preference.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "encoder.json", ".model", ".spm", "vocab.txt")
_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
# A folder's settings apply only to vocabularies with these names, and not to others in the same folder.
_STANDARD_NAMES = ("tokenizer.json", "vocab.json", "vocab.txt")


def is_tokenizer(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a tokenizer file or a folder with one, judging by file names only."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        return os.path.isfile(path / MANIFEST) or bool(_vocabularies(path))
    endings = (*_VOCABULARIES, *(merges for _, merges in _PAIRS))
    return os.path.isfile(path) and path.name.lower().endswith(endings)


def vocabulary_in(folder: Path) -> Path:
    found = _vocabularies(folder)
    if not found:
        raise DataError(
            f"{folder} holds no tokenizer: no tokenizer.json, vocab.json with merges.txt, vocab.txt or "
            "SentencePiece .model file. Give the folder that does, or the file itself."
        )
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise DataError(f"{folder} holds several tokenizers ({names}). Give the file of the one you mean.")
    return found[0]


def _vocabularies(folder: Path) -> list[Path]:
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file())
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from None
    for ending in _VOCABULARIES:
        found = [path for path in files if path.name.lower().endswith(ending) and path.name != MANIFEST]
        if found:
            return [path for path in found if path.name == ending] or found
    return []


def is_merges(path: Path) -> bool:
    return path.name.lower().endswith(tuple(merges for _, merges in _PAIRS))


def other_of_pair(path: Path) -> Path:
    """Return the merges file of a vocabulary, or the reverse: gpt2-merges.txt for gpt2-vocab.json."""
    pairs = [pair[::-1] for pair in _PAIRS] if is_merges(path) else _PAIRS
    for ending, other in pairs:
        if path.name.lower().endswith(ending):
            partner = path.with_name(path.name[: -len(ending)] + other)
            if partner.is_file():
                return partner
    raise DataError(
        f"{path} is half of a BPE tokenizer, and the other half is not beside it. Name them NAME-vocab.json "
        "and NAME-merges.txt, or give both with a comma between: VOCAB,MERGES."
    )


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text_file(path), path)


def parse_json(text: str, path: Path) -> dict[str, Any]:
    fix = "Copy the file again from its source."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). {fix}") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} nests too deeply, or holds a number that is too long. {fix}") from None
    if not isinstance(value, dict):
        raise DataError(f"{path} is JSON, but not an object in braces, as a tokenizer's files are. {fix}")
    return value


@dataclass
class Settings:
    """The content of tokenizer_config.json and of the older special_tokens_map.json."""

    roles: dict[str, str] = field(default_factory=dict)
    added: list[Spec] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)


def settings_for(vocabulary: Path) -> Settings:
    if vocabulary.name not in _STANDARD_NAMES:
        return Settings()
    folder = vocabulary.parent
    config = _optional(folder / "tokenizer_config.json")
    # Like transformers, we read the older file only where the newer one does not list the added tokens.
    if "added_tokens_decoder" not in config:
        config = {**config, **_optional(folder / "special_tokens_map.json")}
    try:
        stated = {role: config.get(f"{role}_token") for role in USUAL_NAMES}
        roles = {role: _content(token) for role, token in stated.items() if token}
        added = [
            {**added_token(_content(entry), int(number), special=False), **entry}
            for number, entry in config.get("added_tokens_decoder", {}).items()
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"The special tokens in {folder / 'tokenizer_config.json'} or special_tokens_map.json are not "
            "written as transformers writes them. Copy these files again from their source."
        ) from None
    return Settings(roles, added, config)


def names_transformers_class(folder: Path) -> bool:
    """Whether a class of transformers, and not the vocabulary alone, decides this folder's ids."""
    config = _optional(folder / "tokenizer_config.json")
    return "tokenizer_class" in config or "model_type" in _optional(folder / "config.json")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _content(token: Any) -> str:
    content = token if isinstance(token, str) else token["content"]
    if not isinstance(content, str):
        raise TypeError(content)
    return content
