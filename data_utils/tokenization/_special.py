"""The special tokens of megalm's own tokenizers, and how to recognise those of others."""

import re
from collections.abc import Container, Mapping, Sequence

from data_utils.errors import DataError

# Roles go by the names that Hugging Face gives them. "eos" ends a document.
OWN_ROLES = {"eos": "</s>", "pad": "<pad>", "bos": "<s>", "unk": "<unk>", "mask": "[MASK]"}
UL2_TOKENS = ("<R>", "<S>", "<X>")

# For files that do not say which token plays which role. The first that the vocabulary has wins.
USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<eod>", "[EOS]", "[SEP]"),
    "pad": ("<pad>", "[PAD]", "<|padding|>"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "[CLS]"),
    "unk": ("<unk>", "[UNK]"),
    "mask": ("[MASK]", "<mask>"),
    "sep": ("[SEP]",),
    "cls": ("[CLS]",),
}
ADDED_EOD = "<|endoftext|>"

_LANGUAGE = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


def language_tag(lang: str) -> str:
    """The token that stands for a language: `<2de>` for "de"."""
    return f"<2{lang}>"


def is_own_marker(token: str) -> bool:
    """Whether a token is a UL2 token or a language tag."""
    is_tag = token.startswith("<2") and token.endswith(">") and _LANGUAGE.fullmatch(token[2:-1])
    return token in UL2_TOKENS or bool(is_tag)


def own_special_tokens(langs: Sequence[str]) -> list[str]:
    """The special tokens in the order of their ids. Tags are sorted, so the order of `langs` is free."""
    if isinstance(langs, str):
        raise DataError(f"langs must be a list of languages, such as ['en', 'de'], not the string {langs!r}.")
    for lang in langs:
        if not _LANGUAGE.fullmatch(lang):
            raise DataError(f"{lang!r} cannot name a language. Use a code such as en, pt-BR or zh_Hans.")
    return [*OWN_ROLES.values(), *UL2_TOKENS, *map(language_tag, sorted(set(langs)))]


def settle_roles(stated: Mapping[str, str], vocab: Container[str]) -> dict[str, str]:
    """The stated roles, and the others by their usual names. "eos" may name a token that must be added."""
    roles = {}
    for role, usual in USUAL_NAMES.items():
        candidates = [stated[role], *usual] if role in stated else usual
        found = next((token for token in candidates if token in vocab), None)
        if found is not None:
            roles[role] = found
    roles.setdefault("eos", ADDED_EOD)
    return roles
