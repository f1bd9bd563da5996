"""From the data and tokenizer flags to the config's data section."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from data_utils import readers
from data_utils.errors import DataError
from data_utils.indexed import is_corpus
from data_utils.remote import AnyPath
from data_utils.tokenization import is_tokenizer, load_tokenizer, train_sentencepiece
from megalm.config import DataConfig, overridden_keys
from megalm.frontends.flags import Flags, Keys
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, replace_file

_GPT2 = "openai-community/gpt2"
_SENTENCEPIECE_TYPES = ("bpe", "char", "unigram", "word")
_TEXT_FLAGS = ("train_data", "valid_data", "test_data")
_NPY_FLAGS = ("train_data_path", "val_data_path", "test_data_path")
_CHINESE_MODEL = "chinese_sentencepiece/cog-pretrain.model"


def data_keys(flags: Flags, saved: DataConfig | None) -> Keys:
    """Return the data section's keys. `saved` is the data section of the run being resumed, if there is one."""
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
    paths = {kind: [_find(flags, name) for name in getattr(flags, kind) or ()] for kind in _TEXT_FLAGS}
    all_paths = chain(*paths.values())
    raw_files = {path: [] if is_corpus(path) else readers.find_files(path) for path in all_paths}
    data_format = _data_format(flags, raw_files, saved)
    train, valid, test = (
        [_source(flags, path, raw_files[path], kind, data_format) for path in paths[kind]]
        for kind in _TEXT_FLAGS
    )
    if not any("text_key" in source for source in train + valid + test):
        flags.unused("on plain text or prepared corpora", "text_key")
    shares = _split(flags.split)
    shares[1:] = [0 if given else share for share, given in zip(shares[1:], (valid, test), strict=True)]
    split = {"data.split": shares, "data.split_by": "auto"} if train and any(shares[1:]) else {}
    stated_format = {"data.format": data_format} if data_format else {}
    return {"data.train": train, "data.valid": valid, "data.test": test, **split, **stated_format}


def _data_format(flags: Flags, raw_files: dict[str, list[AnyPath]], saved: DataConfig | None) -> str | None:
    """Returns "json" if a file holds JSON and its name does not say so, as is usual for these corpora."""
    if "data.format" in overridden_keys(flags.set or ()):
        return None
    options = readers.ReadOptions()
    not_empty = [file for file in chain(*raw_files.values()) if file.stat().st_size]
    formats = {file: readers.file_format(file, options) for file in not_empty}
    plain = [file for file, kind in formats.items() if kind == "text"]
    unmarked = [file for file in plain if readers.starts_like_json(file, options)]
    if not unmarked:
        return None
    if saved and saved.format is None:
        saved_paths = {path for paths in saved.text_paths() for path in paths}
        if any(unmarked[0] in files for path, files in raw_files.items() if path in saved_paths):
            flags.notices.append(
                f"{unmarked[0]} holds JSON, but the saved run has read it as plain text, and goes on so. "
                "A new run reads its records."
            )
            return None
    if others := [file for file, kind in formats.items() if kind != "json" and file not in unmarked]:
        raise UserError(
            f"{unmarked[0]} holds JSON, and {others[0]} does not. To use both, give the first a name that ends in "
            ".jsonl."
        )
    return "json"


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


def _source(flags: Flags, path: str, files: list[AnyPath], kind: str, data_format: str | None) -> Keys:
    options = readers.ReadOptions(format=data_format)
    keyed = [file for file in files if readers.file_format(file, options) not in ("text", "npy", "tokens")]
    if not keyed:
        return {"path": path}
    key = (flags.eval_text_key if kind != "train_data" else None) or flags.text_key
    stated = key != flags.flags["text_key"].default

    def first_record(text_key: str) -> readers.Record | None:
        with suppress(DataError):
            reading = replace(options, text_key=text_key, delimiter=flags.delim)
            return next(readers.read_documents(keyed[:1], reading), None)
        return None

    record = first_record("text")
    if (record is not None and record.prompt) or (not stated and first_record(key) is None):
        key = "text"
    return {"path": path, "text_key": key}


def tokenizer_name(flags: Flags) -> str:
    kind, path = flags.tokenizer_type, flags.tokenizer_path
    if flags.use_npy_data_loader and "tokenizer_type" not in flags.given:
        kind = "GPT2BPETokenizer"
    used = {"tokenizer_path"}
    if kind == "CharacterLevelTokenizer":
        name, used = kind, set()
    elif kind in ("SentencePieceTokenizer", "ChineseSPTokenizer"):
        name = f"{kind}:{_chinese_model(flags) if kind == 'ChineseSPTokenizer' else path}"
        used |= {"vocab_size", "tokenizer_model_type"} if kind == "SentencePieceTokenizer" else set()
    elif "tokenizer_path" in flags.given and is_tokenizer(path):
        name = path
    else:
        name = _GPT2 if kind == "GPT2BPETokenizer" else flags.tokenizer_model_type
        name = f"google-bert/{name}" if re.fullmatch(r"bert-(base|large)-[\w-]+", name) else name
        name = _cached_tokenizer(flags.cache_dir, name) if flags.cache_dir else name
        used = {"cache_dir", *(["tokenizer_model_type"] if kind != "GPT2BPETokenizer" else [])}
    unused = {"tokenizer_path", "tokenizer_model_type", "vocab_size", "cache_dir"} - used
    flags.unused(f"for the tokenizer {name}", *sorted(unused))
    return f"{name}+eop" if flags.hierarchical else name


def _chinese_model(flags: Flags) -> str:
    """--tokenizer-path if it is given, or else the path that Chinese-Transformer-XL reads, or the flag's default."""
    if "tokenizer_path" in flags.given:
        return flags.tokenizer_path
    for path in (_CHINESE_MODEL, flags.tokenizer_path):
        if os.path.isfile(path):
            return path
    if flags.print_config:  # The config may be meant for another machine.
        return _CHINESE_MODEL
    raise UserError(
        f"--tokenizer-type ChineseSPTokenizer reads {_CHINESE_MODEL}, and {Path.cwd()} has no such file. "
        "Put it there, or name it by --tokenizer-path."
    )


def _cached_tokenizer(folder: str, name: str) -> str:
    if is_tokenizer(folder):
        return folder
    if not is_tokenizer(copy := Path(folder).expanduser() / name.rpartition("/")[2]):
        if copy.exists() and (copy.is_file() or any(copy.iterdir())):
            raise UserError(
                f"--cache-dir would keep the tokenizer in {copy}, which holds something else. Move that, or choose "
                "another --cache-dir."
            )
        load_tokenizer(name).save(copy)
    return str(copy)


def train_missing_tokenizer(flags: Flags, data: DataConfig) -> None:
    path, sources = Path(flags.tokenizer_path).expanduser(), data.train
    if flags.tokenizer_type != "SentencePieceTokenizer" or path.exists() or not (sources and data.tokenizer):
        return
    kind = flags.given.get("tokenizer_model_type", "bpe")
    if kind not in _SENTENCEPIECE_TYPES:
        raise UserError(
            f"--tokenizer-model-type is {kind}. To train {path}, give one of {', '.join(_SENTENCEPIECE_TYPES)}."
        )

    def texts() -> Iterator[str]:
        for source in sources:
            options = readers.ReadOptions(
                source.text_key or "text", delimiter=flags.delim, format=data.format
            )
            yield from readers.read_texts(source.path, options)

    model = train_sentencepiece(texts(), flags.vocab_size, kind)
    with disk_errors(UserError, f"{path} cannot be written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, model)
