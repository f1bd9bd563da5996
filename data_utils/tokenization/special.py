"""The special tokens of megalm's own tokenizers, and how to recognise those of others."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence

from data_utils.errors import DataError

# Roles go by the names that Hugging Face gives them. "eos" ends a document.
OWN_ROLES = {"eos": "</s>", "pad": "<pad>", "bos": "<s>", "unk": "<unk>", "mask": "[MASK]"}
UL2_TOKENS = ("<R>", "<S>", "<X>")

# For files that do not say which token plays which role. Of several, the lowest id wins.
USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<eod>", "[EOS]"),
    "pad": ("<pad>", "[PAD]", "<|padding|>"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]"),
    "unk": ("<unk>", "[UNK]"),
    "mask": ("[MASK]", "<mask>"),
    "sep": ("[SEP]",),
    "cls": ("[CLS]",),
}
ADDED_EOD = "<|endoftext|>"
END_OF_TEXT_NAMES = USUAL_NAMES["eos"]

_LANGUAGE = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


def language_tag(lang: str) -> str:
    """The token that stands for a language: `<2de>` for "de"."""
    return f"<2{lang}>"


def is_own_marker(token: str) -> bool:
    """Whether a token is a UL2 token or a language tag."""
    is_tag = token.startswith("<2") and token.endswith(">") and _LANGUAGE.fullmatch(token[2:-1])
    return token in UL2_TOKENS or bool(is_tag)


def any_of(tokens: Iterable[str]) -> str:
    """A regular expression that matches the longest of the tokens at a place. Without tokens it never matches."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def check_langs(langs: Sequence[str]) -> None:
    if isinstance(langs, str):
        raise DataError(f"langs must be a list of languages, such as ['en', 'de'], not the string {langs!r}.")
    for lang in langs:
        if not _LANGUAGE.fullmatch(lang):
            raise DataError(f"{lang!r} cannot name a language. Use a code such as en, pt-BR or zh_Hans.")


def own_special_tokens(langs: Sequence[str]) -> list[str]:
    """The special tokens in the order of their ids. Tags are sorted, so the order of `langs` does not matter."""
    check_langs(langs)
    return [*OWN_ROLES.values(), *UL2_TOKENS, *map(language_tag, sorted(set(langs)))]


def usual_special_tokens(vocab: Mapping[str, int]) -> dict[str, int]:
    """The tokens that are special by their spelling, for files that mark none."""
    usual = {token for tokens in USUAL_NAMES.values() for token in tokens}
    return {token: number for token, number in vocab.items() if token in usual or is_own_marker(token)}


def settle_roles(
    stated: Mapping[str, str], vocab: Mapping[str, int], special: Container[str]
) -> dict[str, str]:
    """Map roles to tokens: as `stated`, or else by their usual names. "eos" may name a token that must be added.

    A usual name counts only among the special tokens: large vocabularies learn "<s>" as plain text.
    """
    roles = {}
    for role, usual in USUAL_NAMES.items():
        if role in stated and stated[role] in vocab:
            roles[role] = stated[role]
        elif found := [token for token in usual if token in special and token in vocab]:
            roles[role] = min(found, key=vocab.__getitem__)
    roles.setdefault("eos", roles.get("sep", ADDED_EOD))
    if "cls" in roles:
        roles.setdefault("bos", roles["cls"])
    return roles
