"""Parts of a tokenizer.json, written out here so that they do not vary with the library's version."""

from collections.abc import Mapping
from typing import Any

Spec = dict[str, Any]


def make_spec(model: Spec, special: Mapping[str, int], **stages: Spec | None) -> Spec:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(token, number) for token, number in special.items()],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": None,
        **stages,
        "model": model,
    }


def added_token(content: str, number: int, *, special: bool = True) -> Spec:
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": number, "content": content, **flags, "special": special}


def byte_level(*, add_prefix_space: bool = False, use_regex: bool = True) -> Spec:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def byte_spellings() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary, such as GPT-2's."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
