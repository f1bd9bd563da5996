"""Writing a tokenizer's folder, without replacing files that megalm did not write or that something relies on."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.tokenization.files import MANIFEST, is_tokenizer

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "latest_checkpointed_iteration.txt")


def save_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a tokenizer's files in their order, in place of an earlier tokenizer that megalm saved there."""
    try:
        overwrites = any(_differs(folder / name, content) for name, content in files.items())
        hides_another = is_tokenizer(folder) and not any((folder / name).exists() for name in files)
        earlier_files = _replaceable_files(folder) if overwrites or hides_another else []
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _replace(folder / name, content)
        for name in earlier_files:
            if name not in files:
                (folder / name).unlink()
    except OSError as error:
        raise DataError(
            f"The tokenizer cannot be saved in {folder}: {error.strerror}. Choose another folder."
        ) from None


def check_new_tokenizer_fits(folder: Path) -> list[Path]:
    """Raise DataError unless a newly trained tokenizer may be saved here. Returns the files that it would replace."""
    _refuse_if_in_use(folder)
    if is_tokenizer(folder) or any((folder / name).exists() for name in _SETTINGS_FILES):
        return [folder / name for name in _replaceable_files(folder)]
    return []


def _replaceable_files(folder: Path) -> list[str]:
    """The files of the tokenizer in `folder`, provided that they are still just as megalm saved them."""
    from data_utils.tokenization.load import load_tokenizer  # It imports this module.

    _refuse_if_in_use(folder)
    if not (folder / MANIFEST).is_file():
        raise DataError(
            f"{folder} holds tokenizer files that megalm did not write. Choose another folder, or remove them."
        )
    try:
        saved = load_tokenizer(folder.absolute())._saved_files()
    except DataError:
        saved = {}
    if not saved or any(_differs(folder / name, content) for name, content in saved.items()):
        raise DataError(
            f"The tokenizer in {folder} has been changed since megalm saved it. Choose another folder, or "
            "remove its files."
        )
    return [name for name in saved if (folder / name).exists()]


def _refuse_if_in_use(folder: Path) -> None:
    if owner := _owner(folder.resolve()):
        raise DataError(
            f"{folder} belongs to {owner}, whose token ids would mean something else under a new tokenizer. "
            "Choose another folder."
        )


def _owner(folder: Path) -> str | None:
    """Describe the model, checkpoint, run or corpus that takes its tokenizer from this folder, if there is one."""
    parent = folder.parent
    if any(next(folder.glob(pattern), None) for pattern in _WEIGHT_FILES):
        return "a model"
    if folder.suffix == ".tokenizer" and folder.with_suffix(".idx").exists():
        return f"the corpus {folder.with_suffix('')}"
    if folder.name == "tokenizer" and (parent / "manifest.json").exists() and (parent / "model").is_dir():
        return f"the checkpoint {parent}"
    run = parent if folder.name == "tokenizer" else folder
    if (run / "checkpoints").is_dir() and (run / "metrics.jsonl").exists():
        return f"the run {run}"
    return None


def _differs(path: Path, content: bytes) -> bool:
    """Whether the file exists and holds something else. The layout of JSON does not count."""
    if not path.exists() or (present := path.read_bytes()) == content:
        return False
    return path.suffix != ".json" or _parsed(present) != _parsed(content)


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
