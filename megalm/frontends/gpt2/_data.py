"""From the data and tokenizer flags to the config's data section."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils import readers
from data_utils.errors import DataError
from data_utils.indexed import is_corpus
from data_utils.tokenization import is_tokenizer, load_tokenizer, train_sentencepiece
from megalm.errors import UserError
from megalm.files import disk_errors, replace_file
from megalm.frontends._flags import Flags

_GPT2 = "openai-community/gpt2"
_SENTENCEPIECE_TYPES = ("bpe", "char", "unigram", "word")
_TEXT_FLAGS = ("train_data", "valid_data", "test_data")
_NPY_FLAGS = ("train_data_path", "val_data_path", "test_data_path")


def data_keys(flags: Flags) -> dict[str, Any]:
    if flags.use_npy_data_loader:
        flags.unused("with --use-npy-data-loader", *_TEXT_FLAGS, "split", "text_key", "eval_text_key")
        folders = [getattr(flags, name) for name in _NPY_FLAGS]
        train, valid, test = (
            [{"path": _shards(folder), "name": Path(folder).name or "npy"}] if folder else []
            for folder in folders
        )
        return {"data.train": train, "data.valid": valid, "data.test": test}
    flags.unused("without --use-npy-data-loader", *_NPY_FLAGS)
    if not (flags.valid_data or flags.test_data):
        flags.unused("without --valid-data or --test-data", "eval_text_key")
    train, valid, test = (
        [_source(flags, name, kind) for name in getattr(flags, kind) or ()] for kind in _TEXT_FLAGS
    )
    if not any("text_key" in source for source in train + valid + test):
        flags.unused("on plain text or prepared corpora", "text_key")
    shares = _split(flags.split)
    shares[1:] = [0 if given else share for share, given in zip(shares[1:], (valid, test), strict=True)]
    split = {"data.split": shares, "data.split_by": "auto"} if train and any(shares[1:]) else {}
    return {"data.train": train, "data.valid": valid, "data.test": test, **split}


def _shards(folder: str) -> list[str]:
    if not (found := sorted(map(str, Path(folder).expanduser().glob("*.npy")))):
        raise UserError(f"{folder} holds no .npy file.")
    return found


def _split(text: str) -> list[float]:
    try:
        shares = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or not all(0 <= share < 1e18 for share in shares) or not shares[0]:
        raise UserError(f"--split is {text!r}. Give up to three weights, such as 949,50,1.")
    rest = [round(1 - sum(shares), 12)] if sum(shares) < 1 else []
    return [*shares, *rest, 0, 0][:3]


def _find(flags: Flags, name: str) -> str:
    if os.path.exists(os.path.expanduser(name)) or is_corpus(name) or not re.fullmatch(r"[\w-]+", name):
        return name
    folder = flags.corpus_dir or os.environ.get("MEGALM_CORPORA")
    if not folder:
        raise UserError(
            f"There is no file {name}. If it names a corpus, give its folder as --corpus-dir or $MEGALM_CORPORA."
        )
    path = os.path.join(os.path.expanduser(folder), name)
    found = [path] if os.path.exists(path) or is_corpus(path) else sorted(glob.glob(f"{glob.escape(path)}.*"))
    if len(found) != 1:
        has = f"several: {', '.join(map(os.path.basename, found))}" if found else "none"
        raise UserError(
            f"The corpus {name} must be one file, folder or prepared corpus in {folder}, which has {has}."
        )
    return found[0]


def _source(flags: Flags, name: str, kind: str) -> dict[str, Any]:
    path = _find(flags, name)
    files = [] if is_corpus(path) else readers.find_files(path)
    keyed = [
        file for file in files if readers.file_format(file, readers.ReadOptions()) not in ("text", "npy")
    ]
    if not keyed:
        return {"path": path}
    key = (flags.eval_text_key if kind != "train_data" else None) or flags.text_key
    stated = key != flags.flags["text_key"].default

    def first(text_key: str) -> readers.Record | None:
        with suppress(DataError):
            return next(
                readers.read_documents(keyed[:1], readers.ReadOptions(text_key, delimiter=flags.delim)), None
            )
        return None

    paired = (record := first("text")) is not None and record.prompt
    return {"path": path, "text_key": "text" if paired or (not stated and first(key) is None) else key}


def tokenizer_name(flags: Flags) -> str:
    kind, path = flags.tokenizer_type, flags.tokenizer_path
    if flags.use_npy_data_loader and "tokenizer_type" not in flags.given:
        kind = "GPT2BPETokenizer"
    used = {"tokenizer_path"}
    if kind == "CharacterLevelTokenizer":
        name, used = kind, set()
    elif kind in ("SentencePieceTokenizer", "ChineseSPTokenizer"):
        name = f"{kind}:{path}"
        used |= {"vocab_size", "tokenizer_model_type"} if kind == "SentencePieceTokenizer" else set()
    elif "tokenizer_path" in flags.given and is_tokenizer(path):
        name = path
    else:
        name = _GPT2 if kind == "GPT2BPETokenizer" else flags.tokenizer_model_type
        name = f"google-bert/{name}" if re.fullmatch(r"bert-(base|large)-[\w-]+", name) else name
        name = _kept_copy(flags.cache_dir, name) if flags.cache_dir else name
        used = {"cache_dir", *(["tokenizer_model_type"] if kind != "GPT2BPETokenizer" else [])}
    flags.unused(
        f"for the tokenizer {name}",
        *sorted({"tokenizer_path", "tokenizer_model_type", "vocab_size", "cache_dir"} - used),
    )
    return name + "+eop" * flags.hierarchical


def _kept_copy(folder: str, name: str) -> str:
    if is_tokenizer(folder):
        return folder
    if not is_tokenizer(copy := Path(folder).expanduser() / name.rpartition("/")[2]):
        load_tokenizer(name).save(copy)
    return str(copy)


def train_missing_tokenizer(flags: Flags, sources: list[Any]) -> None:
    path = Path(flags.tokenizer_path).expanduser()
    if flags.tokenizer_type != "SentencePieceTokenizer" or path.exists() or not sources:
        return
    kind = flags.given.get("tokenizer_model_type", "bpe")
    if kind not in _SENTENCEPIECE_TYPES:
        raise UserError(
            f"--tokenizer-model-type is {kind}. To train {path}, give one of {', '.join(_SENTENCEPIECE_TYPES)}."
        )
    options = [readers.ReadOptions(source.text_key or "text", delimiter=flags.delim) for source in sources]
    texts = (
        text
        for source, own in zip(sources, options, strict=True)
        for text in readers.read_texts(source.path, own)
    )
    model = train_sentencepiece(texts, flags.vocab_size, kind)
    with disk_errors(UserError, f"{path} cannot be written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, model)
