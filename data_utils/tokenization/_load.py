"""From a name to a tokenizer."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from data_utils.errors import DataError
from data_utils.tokenization._base import Tokenizer
from data_utils.tokenization._hub import hub_folder
from data_utils.tokenization._huggingface import HuggingFaceTokenizer
from data_utils.tokenization._simple import ByteTokenizer, CharTokenizer


def load_tokenizer(
    name: str | os.PathLike[str], *, alphabet: Callable[[], str] | None = None, langs: Sequence[str] = ()
) -> Tokenizer:
    """Load "byte", "char", a file, a folder or a Hugging Face hub name."""
    if name == "byte":
        return ByteTokenizer(langs)
    if name == "char":
        if alphabet is None:
            raise DataError("The char tokenizer needs a corpus to take its alphabet from.")
        return CharTokenizer(alphabet(), langs)
    path = Path(name) if Path(name).exists() else hub_folder(str(name))
    path = path / "tokenizer.json" if path.is_dir() else path
    manifest = path.with_name("megalm_tokenizer.json")
    saved = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    if saved.get("kind") == "byte":
        return ByteTokenizer(saved["langs"])
    if saved.get("kind") == "char":
        return CharTokenizer(saved["alphabet"], saved["langs"])
    return HuggingFaceTokenizer(str(name), json.loads(path.read_bytes()), saved.get("roles", {}))
