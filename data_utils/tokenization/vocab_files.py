"""From the older vocabulary files to the contents of a tokenizer.json."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from data_utils.tokenization.files import other_of_pair
from data_utils.tokenization.spec import Spec, byte_level, byte_spellings, make_spec
from data_utils.tokenization.special import USUAL_NAMES, usual_special_tokens

_log = logging.getLogger(__name__)

_USE_JSON = "Give the tokenizer.json of this tokenizer instead."


def bpe_spec(
    vocab: dict[str, Any], vocab_path: Path, merges_path: Path | None, config: Mapping[str, Any]
) -> Spec:
    """vocab.json with merges.txt: byte-level BPE that splits words as GPT-2 does."""
    _check_ids(vocab, vocab_path)
    _check_byte_level(vocab, vocab_path)
    merges_path = merges_path or other_of_pair(vocab_path)
    merges = _read_merges(merges_path, vocab, vocab_path)
    made = {left + right for left, right in merges}
    special = {token: number for token, number in usual_special_tokens(vocab).items() if token not in made}
    for token in vocab:
        # A file that was cut off would still load, and give other ids than the model knows.
        if token not in made and token not in special and _is_two_tokens(token, vocab):
            raise DataError(
                f"{merges_path} has no merge that makes the token {token!r} of {vocab_path}. "
                "It is cut off, or the two are not a pair. Copy both again from their source."
            )
    stage = byte_level(add_prefix_space=config.get("add_prefix_space") is True)
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return make_spec(model, special, pre_tokenizer=stage, decoder=stage)


def _check_ids(vocab: dict[str, Any], path: Path) -> None:
    seen = set()
    for token, number in vocab.items():
        if type(number) is not int or not 0 <= number < len(vocab) or number in seen:
            raise DataError(
                f"{path} gives {token[:40]!r} the id {number!r:.40}. A vocab.json numbers its {len(vocab)} "
                "tokens from 0, each number once, and a tokenizer.json has the key 'model'. Check the file."
            )
        seen.add(number)


def _check_byte_level(vocab: dict[str, Any], path: Path) -> None:
    spellings = byte_spellings()
    if spellings[ord(" ")] not in vocab or any(token.endswith("</w>") for token in vocab):
        raise DataError(f"{path} is not a byte-level vocabulary of GPT-2's kind. {_USE_JSON}")
    # UTF-8 has no use for the bytes left out here.
    missing = [byte for byte in (*range(0xC0), *range(0xC2, 0xF5)) if spellings[byte] not in vocab]
    if missing:
        _log.warning("%s has no token for %d byte values, which are dropped from text.", path, len(missing))


def _read_merges(path: Path, vocab: dict[str, Any], vocab_path: Path) -> list[list[str]]:
    merges: list[list[str]] = []
    for number, line in enumerate(read_text_file(path).split("\n"), 1):
        pair = line.split()
        if not pair or (not merges and pair[0].startswith("#version")):
            continue
        if len(pair) != 2:
            raise DataError(
                f"{path}, line {number}: {line[:40]!r} is not two tokens with a space between. "
                "Copy the file again from its source."
            )
        for token in (*pair, "".join(pair)):
            if token not in vocab:
                raise DataError(
                    f"{path}, line {number}: the token {token[:40]!r} is not in {vocab_path}. "
                    "Check that the two are a pair, and both saved as UTF-8."
                )
        merges.append(pair)
    return merges


def _is_two_tokens(token: str, vocab: dict[str, Any]) -> bool:
    if token[:1] + token[-1:] in ("<>", "[]"):  # Markers were added, not merged.
        return False
    return any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, min(len(token), 256)))


def wordpiece_spec(text: str, path: Path, config: Mapping[str, Any]) -> Spec:
    """vocab.txt: BERT's WordPiece, a token on each line."""
    # Not splitlines or a bare strip: the Unicode line separator is a token of some vocabularies.
    tokens = [line.strip(" \t") for line in text.rstrip("\n \t").split("\n")]
    vocab = {token: number for number, token in enumerate(tokens)}
    unknown = next((token for token in USUAL_NAMES["unk"] if token in vocab), None)
    if unknown is None:
        raise DataError(
            f"{path} is not a tokenizer: it is not JSON, a SentencePiece model, or a WordPiece vocabulary "
            "with [UNK] on a line of its own. Give a tokenizer.json, or train one with `megalm tokenizer`."
        )
    for number, token in enumerate(tokens):
        problem = None
        if not token or " " in token or "\t" in token:
            problem = f"{token[:40]!r} is not one token" if token else "the line is empty"
        elif vocab[token] != number:
            problem = f"{token[:40]!r} comes again on line {vocab[token] + 1}"
        if problem:
            raise DataError(
                f"{path}, line {number + 1}: {problem}. A token's id is its line, so the later ids are in "
                "doubt. Remove the line if it was added by mistake, or else give the tokenizer.json."
            )
    lowercase = config.get("do_lower_case")
    if not isinstance(lowercase, bool):
        words = [token for token in tokens if token.isascii() and token.isalpha()]
        lowercase = all(word.islower() for word in words)
        _log.info("%s is read as %s, going by its tokens.", path, "uncased" if lowercase else "cased")
    model = {
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": vocab,
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": lowercase,
    }
    return make_spec(
        model,
        usual_special_tokens(vocab),
        normalizer=normalizer,
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
