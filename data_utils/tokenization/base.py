"""The base class of all tokenizers, and the folder format that they are saved in."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from data_utils.errors import DataError
from data_utils.tokenization.chat import CHAT_TEMPLATE_FILE, CHAT_TOKENS, chatml_template
from data_utils.tokenization.files import MANIFEST
from data_utils.tokenization.resampling import Resampler
from data_utils.tokenization.saving import save_files
from data_utils.tokenization.special import OWN_ROLES, USUAL_NAMES, any_of, is_own_marker, language_tag

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tokenization:
    tokenization: list[int]


@dataclass(frozen=True)
class Command:
    name: str
    token: str
    Id: int


class Tokenizer(ABC):
    """Converts text to token ids and back. Get one from `load_tokenizer` or `train_tokenizer`.

    Attributes:
        name: the name or path that it was loaded from.
        model: "byte", "char", "BPE", "Unigram", "WordPiece", "WordLevel" or "SentencePiece".
        vocab_size: the largest id plus one, added tokens included.
        eod_id: the token that ends a document.
        pad_id: the padding token, or `eod_id` where there is none.
        bos_id, unk_id, mask_id: None where the vocabulary has no such token.
    """

    _kind: ClassVar[str]

    def __init__(
        self, name: str, model: str, vocab: dict[str, int], special: Iterable[str], roles: Mapping[str, str]
    ) -> None:
        self.name = name
        self.model = model
        self._vocab = vocab
        self._roles = dict(roles)
        special_in_id_order = sorted({*special, *roles.values()}, key=vocab.__getitem__)
        self._special = {token: vocab[token] for token in special_in_id_order}
        self.vocab_size = max(vocab.values()) + 1
        role_ids = {role: vocab[token] for role, token in roles.items()}
        self.eod_id = role_ids["eos"]
        self.pad_id = role_ids.get("pad", self.eod_id)
        self.bos_id = role_ids.get("bos")
        self.unk_id = role_ids.get("unk")
        self.mask_id = role_ids.get("mask")

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name!r}: {self.model}, {self.vocab_size} tokens>"

    @property
    def vocab(self) -> Mapping[str, int]:
        """A read-only mapping from each token to its id."""
        return MappingProxyType(self._vocab)

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """A read-only mapping from each special token, such as `</s>`, to its id."""
        return MappingProxyType(self._special)

    @cached_property
    def markers(self) -> list[str]:
        """The special tokens that `parse_special=True` recognises in text, such as `<|im_start|>` and `</s>`.

        The unknown token is not one of them. Corpora such as WikiText spell `<unk>` as an ordinary word.
        """
        return [token for token in self._special if len(token) > 1 and token not in USUAL_NAMES["unk"]]

    @property
    def langs(self) -> list[str]:
        """The languages that have a tag token, such as "de" for `<2de>`."""
        return [tag[2:-1] for tag in self._special if is_own_marker(tag) and tag.startswith("<2")]

    def lang_id(self, lang: str) -> int:
        """Return the id of a language's tag: `<2de>` for "de", or a published tag such as "de_DE" itself."""
        for tag in (language_tag(lang), lang):
            if tag in self._special and tag not in self._roles.values():
                return self._special[tag]
        known = self.langs or [tag for tag in self._special if re.fullmatch("[a-z]{2}_[A-Z]{2}", tag)]
        raise DataError(
            f"The tokenizer {self.name} has no tag for the language {lang!r}"
            + (f"; it has {', '.join(known)}" if known else "")
            + ". Train one with `megalm tokenizer --langs`, or use the byte or char tokenizer."
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the token ids. Corpora and checkpoints store it to detect a mismatch."""
        facts = json.dumps([self._kind, self.eod_id, self._rules()], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    @property
    def published_prefix(self) -> list[int]:
        """The ids that transformers would prepend to a text, such as Llama's BOS token. `encode` does not add them."""
        return []

    @property
    def roles(self) -> Mapping[str, str]:
        """A read-only mapping from each role, such as "eos" or "pad", to its special token."""
        return MappingProxyType(self._roles)

    @property
    def default_chat_template(self) -> str | None:
        """ChatML for megalm's own tokenizers, and None for others. One without chat tokens uses `<s>` and `</s>`."""
        if self._roles != OWN_ROLES:
            return None
        return chatml_template(
            *(CHAT_TOKENS if self._has_chat_tokens else (OWN_ROLES["bos"], OWN_ROLES["eos"]))
        )

    @property
    def _has_chat_tokens(self) -> bool:
        return self._roles == OWN_ROLES and all(token in self._special for token in CHAT_TOKENS)

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Return the token ids of a text. No BOS or EOS token is added.

        Text that spells a special token stays text. With `parse_special` it becomes that token, as it does in
        transformers.
        """
        return self.encode_batch([text], parse_special=parse_special)[0].tolist()

    def encode_batch(self, texts: Iterable[str], *, parse_special: bool = False) -> list[np.ndarray]:
        """Encode many texts as `encode` does, and return an int32 array for each."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes a list of texts; use encode for one")
        texts = list(texts)
        try:
            return self._encode_with_special(texts) if parse_special else self._encode_batch(texts)
        except (TypeError, ValueError, RuntimeError):
            # Each library reports half a surrogate pair in an obscure way of its own.
            _refuse_surrogates(texts)
            raise

    def encode_parts(
        self, parts: Sequence[str], spans: Sequence[tuple[int, int]] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode a text that is given as plain text and special tokens in turn, starting and ending with text.

        Return the ids, and for each whether it overlaps one of the `spans` of characters in the joined parts.
        """
        ids, overlaps, position = [], [], 0
        segments = iter(self.encode_batch(parts[::2]))
        for number, part in enumerate(parts):
            own = np.array([self._special[part]], np.int32) if number % 2 else next(segments)
            inside = np.zeros(len(own), bool)
            for start, stop in ((start - position, stop - position) for start, stop in spans):
                if start < len(part) and stop > 0:
                    first = self._tokens_within(part[:start], own) if start > 0 and not number % 2 else 0
                    is_cut = stop < len(part) and not number % 2
                    inside[first : self._tokens_within(part[:stop], own) if is_cut else None] = True
            ids.append(own)
            overlaps.append(inside)
            position += len(part)
        return np.concatenate(ids), np.concatenate(overlaps)

    def _tokens_within(self, prefix: str, ids: np.ndarray) -> int:
        """How many of a text's `ids` are also the first ids of its `prefix`."""
        own = self._encode_batch([prefix])[0][: len(ids)]
        return int(np.cumprod(own == ids[: len(own)]).sum())

    def resampler(self, strength: float, nbest: int) -> Resampler:
        """Return a function that samples a segmentation of a word, for subword regularization.

        `strength` is the BPE dropout probability, or alpha for a unigram model, which samples among the `nbest`
        best.
        """
        raise DataError(
            f"Subword sampling needs a BPE or unigram tokenizer, and {self.name} is {self.model}."
        )

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """Return the text of token ids. Special tokens are included unless `skip_special` is set."""
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < self.vocab_size:
                raise DataError(
                    f"Token id {number} is outside the {self.vocab_size} tokens of {self.name}. "
                    "Use the tokenizer that made these ids."
                )
        if skip_special:
            special = set(self._special.values())
            numbers = [number for number in numbers if number not in special]
        return self._decode(numbers)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the tokenizer in a folder that both `load_tokenizer` and transformers' AutoTokenizer can read.

        Another tokenizer in the folder is replaced only if megalm saved it, it has not been edited since, and it
        does not belong to a model, a run or a corpus.
        """
        save_files(Path(folder), self._saved_files())

    def _saved_files(self) -> dict[str, bytes]:
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": self._kind,
            "fingerprint": self.fingerprint,
            "roles": self._roles,
            **self._settings(),
        }
        for_transformers = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **{f"{role}_token": token for role, token in self._roles.items()},
        }
        files = self._files()
        files["tokenizer_config.json"] = json_bytes(for_transformers, indent=2)
        if self._has_chat_tokens:
            files[CHAT_TEMPLATE_FILE] = chatml_template(*CHAT_TOKENS).encode()
        # The manifest comes last: a folder that has one is complete.
        files[MANIFEST] = json_bytes(manifest, indent=2)
        return files

    @property
    def num_tokens(self) -> int:
        """The same as `vocab_size`, under the early Megatron-LM's name."""
        return self.vocab_size

    def EncodeAsIds(self, text: str) -> Tokenization:
        """Encode a text as the early Megatron-LM does: the ids are in the result's `tokenization` attribute."""
        return Tokenization(self.encode(text))

    def DecodeIds(self, ids: Tokenization | Iterable[int]) -> str:
        """Decode a list of ids or a result of `EncodeAsIds`, as the early Megatron-LM does."""
        return self.decode(ids.tokenization if isinstance(ids, Tokenization) else ids)

    def get_command(self, name: str) -> Command:
        """Look up a special token by its role, such as "eos" or "pad". The result has its `token` and its `Id`."""
        roles = {"pad": self._roles["eos"], "eod": self._roles["eos"], **self._roles}
        if (token := roles.get(name, roles.get(name.lower()))) is None:
            raise DataError(f"{self.name} has no command {name!r}. It has {', '.join(roles)}.")
        return Command(name, token, self._vocab[token])

    @abstractmethod
    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]: ...

    def _encode_with_special(self, texts: list[str]) -> list[np.ndarray]:
        """Split each text at its special tokens, and encode the segments between them separately."""
        pattern = re.compile(f"({any_of(self.markers)})")
        cut_texts = [pattern.split(text) for text in texts]  # Text and special tokens alternate.
        segments = iter(self._encode_batch([segment for parts in cut_texts for segment in parts[::2]]))
        encoded = []
        for parts in cut_texts:
            ids = [next(segments)]
            for token in parts[1::2]:
                ids += [np.array([self._special[token]], np.int32), next(segments)]
            encoded.append(np.concatenate(ids))
        return encoded

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _rules(self) -> Any:
        """What decides the ids, as JSON data. Changing its form changes every stored fingerprint."""

    @abstractmethod
    def _files(self) -> dict[str, bytes]:
        """The vocabulary files to save, by name."""

    def _settings(self) -> dict[str, Any]:
        """What the manifest must hold to load this kind again."""
        return {}


def json_bytes(value: Any, indent: int | None = None) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=indent) + "\n").encode()


def _refuse_surrogates(texts: Sequence[str]) -> None:
    for text in texts:
        try:
            str.encode(text)
        except UnicodeEncodeError as error:
            context = text[max(0, error.start - 20) : error.end]
            raise DataError(
                f"The text {context!a} ends in half a surrogate pair, which is not a character. "
                "Remove it, or check the encoding that the text was read with."
            ) from None
