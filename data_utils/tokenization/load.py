"""Loading a tokenizer by name or path."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from data_utils.remote import as_path, local_copy
from data_utils.tokenization import commands, fairseq, files
from data_utils.tokenization.base import FORMAT_VERSION, Tokenizer
from data_utils.tokenization.commands import CommandTokenizer
from data_utils.tokenization.fairseq import MBART_MODEL_FILE, FairseqTokenizer
from data_utils.tokenization.files import MANIFEST
from data_utils.tokenization.hub import hub_folder
from data_utils.tokenization.huggingface import HuggingFaceTokenizer
from data_utils.tokenization.sentencepiece import MODEL_FILE, SentencePieceTokenizer, looks_like_sentencepiece
from data_utils.tokenization.sentencepiece_spec import is_bpe, subword_model
from data_utils.tokenization.simple import ByteTokenizer, CharTokenizer
from data_utils.tokenization.special import ADDED_EOD, check_langs
from data_utils.tokenization.vocab_files import bpe_spec, wordpiece_spec


def load_tokenizer(
    name: str | os.PathLike[str], *, alphabet: Callable[[], str] | None = None, langs: Sequence[str] = ()
) -> Tokenizer:
    """Load a tokenizer: "byte", "char", a file, a folder, "VOCAB,MERGES" or a Hugging Face Hub name.

    `alphabet` returns the characters for "char", and is not called otherwise. "byte" and "char" get a tag for
    each of `langs`; any other tokenizer must have those tags already.
    """
    check_langs(langs)
    if name == "byte":
        return ByteTokenizer(langs)
    if name == "char":
        if alphabet is None:
            raise DataError(
                "The char tokenizer takes its alphabet from a corpus, and there is none here. "
                "Give the folder that it was saved in, or use byte."
            )
        return CharTokenizer(alphabet(), langs)
    tokenizer = _find(os.fspath(name))
    for lang in langs:
        tokenizer.lang_id(lang)
    return tokenizer


def describe_tokenizer(name: str | os.PathLike[str] | Tokenizer) -> dict[str, Any]:
    """Return a tokenizer's size, special tokens and fingerprint as JSON data."""
    tokenizer = name if isinstance(name, Tokenizer) else load_tokenizer(name)
    facts = ("name", "model", "vocab_size", "eod_id", "pad_id", "bos_id", "unk_id", "mask_id", "fingerprint")
    return {
        "kind": "tokenizer",
        **{fact: getattr(tokenizer, fact) for fact in facts},
        "langs": tokenizer.langs,
        "special_tokens": dict(tokenizer.special_tokens),
    }


def _find(name: str) -> Tokenizer:
    if not name.strip():
        raise DataError("The tokenizer's name is empty. Give byte, char, a path or a hub name.")
    path = local_copy(as_path(name))
    if not os.path.exists(path) and (older := _by_older_name(name)) is not None:
        return older
    if os.path.isdir(path):
        return _from_folder(name, path)
    if os.path.isfile(path):
        return _from_file(name, path)
    if name.count(",") == 1:
        pair = [Path(os.path.expanduser(part.strip())) for part in name.split(",")]
        vocab, merges = sorted(pair, key=files.is_merges)
        return _from_file(name, vocab, merges)
    return _from_folder(name, hub_folder(name))


def _by_older_name(name: str) -> Tokenizer | None:
    if name.endswith("+eop"):
        return commands.with_paragraph_end(name, load_tokenizer(name.removesuffix("+eop")))
    if name == "CharacterLevelTokenizer":
        return commands.with_leading_commands(name, ByteTokenizer(()), 256)
    kind, _, file = name.partition(":")
    if kind not in ("SentencePieceTokenizer", "ChineseSPTokenizer"):
        return None
    if not isinstance(inner := _find(file), SentencePieceTokenizer):
        raise DataError(f"{kind} needs a SentencePiece .model file, and {file} is none.")
    if kind == "SentencePieceTokenizer":
        return commands.with_leading_commands(name, inner, inner.piece_count)
    roles = {"eos": ADDED_EOD, "pad": ADDED_EOD}
    return CommandTokenizer(name, inner, inner.piece_count, [], [ADDED_EOD], roles)


def _from_folder(name: str, folder: Path) -> Tokenizer:
    if os.path.isfile(folder / MANIFEST):
        return _from_manifest(name, folder / MANIFEST)
    vocabulary = files.vocabulary_in(folder)
    if vocabulary.name == MBART_MODEL_FILE and (folder / fairseq.ADDED_TOKENS_FILE).is_file():
        return FairseqTokenizer(name, _read_bytes(vocabulary), fairseq.read_added_tokens(folder))
    if vocabulary.name != "tokenizer.json" and files.names_transformers_class(folder):
        return _through_transformers(name, vocabulary)
    return _from_file(name, vocabulary)


def _from_file(name: str, path: Path, merges: Path | None = None) -> Tokenizer:
    """Load a tokenizer file, detecting its kind from its content. BPE's two files are paired by name."""
    if path.name in (MANIFEST, "tokenizer.json") and path.with_name(MANIFEST).is_file():
        return _from_manifest(name, path.with_name(MANIFEST))
    if merges is None and files.is_merges(path):
        path, merges = files.other_of_pair(path), path
    if merges is None and looks_like_sentencepiece(_read_bytes(path, 256)):
        return SentencePieceTokenizer(name, _read_bytes(path))

    settings = files.settings_for(path)
    text = read_text_file(path)
    if merges is None and path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        spec = wordpiece_spec(text, path, settings.config)
    else:
        spec = files.parse_json(text, path)
        if merges or not isinstance(spec.get("model"), dict):
            spec = bpe_spec(spec, path, merges, settings.config)
    return HuggingFaceTokenizer(name, spec, settings.roles, settings.added)


def _from_manifest(name: str, path: Path) -> Tokenizer:
    saved = files.read_json(path)
    if saved.get("format_version") != FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {saved.get('format_version')}, and this megalm reads "
            f"{FORMAT_VERSION}. Upgrade megalm."
        )
    tokenizer = _build_saved(name, path, saved)
    if tokenizer is None:
        raise DataError(f"{path} is damaged. Copy the tokenizer's folder again.")
    if tokenizer.fingerprint != saved.get("fingerprint"):
        raise DataError(
            f"The tokenizer in {path.parent} is not the one that was saved there: its files have changed. "
            f"Copy the folder again or, if the change is meant, delete {path.name}."
        )
    return tokenizer


def _build_saved(name: str, path: Path, saved: dict[str, Any]) -> Tokenizer | None:
    """Build the tokenizer that the manifest at `path` describes, or return None if the manifest is malformed."""
    kind, roles, alphabet = saved.get("kind"), saved.get("roles"), saved.get("alphabet", "")
    langs, added = saved.get("langs", []), saved.get("added", [])
    if not (isinstance(langs, list) and isinstance(added, list) and isinstance(roles, dict)):
        return None
    if not all(isinstance(text, str) for text in (*langs, *added, *roles.values(), alphabet)):
        return None
    if kind == "byte":
        return ByteTokenizer(langs)
    if kind == "char" and alphabet:
        return CharTokenizer(alphabet, langs)
    if kind == "sentencepiece":
        return SentencePieceTokenizer(name, _read_bytes(path.with_name(MODEL_FILE)))
    if kind == "fairseq":
        return FairseqTokenizer(name, _read_bytes(path.with_name(MBART_MODEL_FILE)), added)
    if kind == "huggingface":
        return HuggingFaceTokenizer(name, files.read_json(path.with_name("tokenizer.json")), roles)
    if kind == "commands":
        inner = _from_manifest(name, path.parent / commands.INNER_FOLDER / MANIFEST)
        with suppress(KeyError, TypeError, ValueError):
            return CommandTokenizer(name, inner, saved["size"], saved["before"], saved["after"], roles)
    return None


def _through_transformers(name: str, vocabulary: Path) -> Tokenizer:
    """Load with transformers, whose classes shift ids and add tokens: mBART's ids are SentencePiece's plus one."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise DataError(
            f"{name} has no tokenizer.json, so it needs transformers. Run `pip install transformers`, "
            'or `pip install ".[hf]"` in the megalm checkout.'
        ) from None
    try:
        loaded = AutoTokenizer.from_pretrained(
            str(vocabulary.parent), trust_remote_code=False, local_files_only=True
        )
        spec = json.loads(loaded.backend_tokenizer.to_str())
    except Exception as error:  # Each class fails in a way of its own.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise DataError(
            f"{name} has no tokenizer.json, and transformers could not make one ({cause}). "
            "Give its vocabulary file itself, to use the ids as they stand there."
        ) from None
    if spec["model"]["type"] == "Unigram":
        model = _read_bytes(vocabulary)
        if looks_like_sentencepiece(model) and is_bpe(model):
            # Classes such as mBART's and ALBERT's take every SentencePiece model for a unigram model.
            spec["model"] = subword_model(model, [token for token, _ in spec["model"]["vocab"]])
    stated = loaded.special_tokens_map
    roles = {key.removesuffix("_token"): token for key, token in stated.items() if isinstance(token, str)}
    return HuggingFaceTokenizer(name, spec, roles)


def _read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the tokenizer's files.") from None
