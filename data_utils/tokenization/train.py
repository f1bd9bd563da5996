"""Training a tokenizer, and telling which language each input is in."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_utils.errors import DataError
from data_utils.readers import find_files
from data_utils.remote import AnyPath
from data_utils.tokenization.base import Tokenizer
from data_utils.tokenization.chat import CHAT_TOKENS
from data_utils.tokenization.huggingface import HuggingFaceTokenizer
from data_utils.tokenization.sample import PASSAGE_CHARS, LanguageSample, draw_sample
from data_utils.tokenization.special import OWN_ROLES, check_langs, own_special_tokens
from data_utils.tokenization.trainers import train_bpe, train_unigram

_log = logging.getLogger(__name__)

_TRAINERS = {"bpe": train_bpe, "unigram": train_unigram}
_MAX_VOCAB_SIZE = 2**24
_MEASURED_PASSAGES = 2000


@dataclass(frozen=True)
class LanguageReport:
    """A language's size, the size of its training sample including repeats, and its compression rate."""

    characters: int
    sampled_characters: int
    tokens_per_character: float


def train_tokenizer(
    texts: Mapping[str, Iterable[str]],
    vocab_size: int,
    *,
    model: str = "bpe",
    langs: Sequence[str] = (),
    sample_chars: int = 50_000_000,
    temperature: float = 5.0,
    seed: int = 0,
    chat_tokens: bool = False,
) -> tuple[Tokenizer, dict[str, LanguageReport]]:
    """Train a BPE or unigram tokenizer. Return it, with a report of the characters sampled from each language.

    `texts` maps each language to its texts. `vocab_size` includes the special tokens and a tag for each of `langs`.
    About `sample_chars` characters are sampled, with each language weighted by size ** (1 / `temperature`).
    `chat_tokens` reserves `<|im_start|>` and `<|im_end|>`, and the tokenizer is then saved with a chat template.
    """
    special = [*own_special_tokens(langs), *(CHAT_TOKENS if chat_tokens else ())]
    if model not in _TRAINERS:
        raise DataError(f"The tokenizer model is {model!r}. Use {' or '.join(_TRAINERS)}.")
    if not 256 + len(special) < vocab_size <= _MAX_VOCAB_SIZE:
        raise DataError(
            f"The vocabulary size is {vocab_size}. It must be above {256 + len(special)}, for the 256 bytes "
            f"and {len(special)} special tokens, and at most {_MAX_VOCAB_SIZE:,}."
        )
    if sample_chars < PASSAGE_CHARS:
        raise DataError(f"The sample size is {sample_chars} characters. Give at least {PASSAGE_CHARS}.")
    if not temperature >= 1:
        raise DataError(f"The temperature is {temperature}. Give 1 to keep the languages' sizes, or more.")
    if not texts:
        raise DataError("There is no text to train a tokenizer on. Give at least one input.")

    samples = draw_sample(texts, sample_chars, temperature, seed)
    passages = [passage for sample in samples.values() for passage in sample.passages]
    _log.info("Training %s on %s characters.", model, f"{sum(map(len, passages)):,}")
    spec = _TRAINERS[model](passages, vocab_size, special)
    tokenizer = HuggingFaceTokenizer(f"{model}-{vocab_size}", spec, OWN_ROLES)
    if tokenizer.vocab_size < vocab_size:
        _log.warning("The text is enough for only %d of the %d tokens.", tokenizer.vocab_size, vocab_size)
    return tokenizer, {lang: _report(tokenizer, sample) for lang, sample in samples.items()}


def _report(tokenizer: Tokenizer, sample: LanguageSample) -> LanguageReport:
    measured = sample.passages[:_MEASURED_PASSAGES]
    tokens = sum(map(len, tokenizer.encode_batch(measured)))
    return LanguageReport(sample.characters, sum(map(len, sample.passages)), tokens / sum(map(len, measured)))


def files_by_language(inputs: Sequence[str | Path], langs: Sequence[str] = ()) -> dict[str, list[AnyPath]]:
    """Group the files of the inputs by language, for `train_tokenizer`.

    "de=PATH" states the language. Otherwise it is the one of `langs` that a file or its folder is named
    after, as in train.de or de/part1.txt. An input that shows no language is a group of its own.
    """
    check_langs(langs)
    groups: dict[str, list[AnyPath]] = {}
    for name in map(str, inputs):
        stated = None if os.path.exists(name) else re.fullmatch(r"([A-Za-z][\w-]*)=(.+)", name)
        if stated and langs and stated[1] not in langs:
            raise DataError(
                f"{name} names a language that is not among {', '.join(langs)}. Add it to --langs."
            )
        for path in find_files([stated[2] if stated else name]):
            lang = stated[1] if stated else _named_language(path, langs)
            groups.setdefault(lang or name, []).append(path)
    if unmatched := [lang for lang in langs if lang not in groups]:
        _log.warning(
            "No file is named after %s. Each still gets its tag; to say which text is whose, write %s=PATH.",
            ", ".join(unmatched),
            unmatched[0],
        )
    return groups


def _named_language(path: AnyPath, langs: Sequence[str]) -> str | None:
    """Return the language that the file's folder and name mention last: train.en-de.en is English."""
    name = f"{path.parent.name}/{path.name}"
    mentions = [
        (match.end(), len(lang), lang)
        for lang in langs
        for match in re.finditer(rf"(?i)(?<![^\W_]){re.escape(lang)}(?![^\W_])", name)
    ]
    return max(mentions)[2] if mentions else None
