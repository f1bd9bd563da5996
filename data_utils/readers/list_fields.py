"""A record's text field where it is a list: of token ids, or of lines."""

from typing import Any

import numpy as np

from data_utils.readers.source import TokenRecord

MASK_KEY = "attention_mask"


def _names_tokens(name: str) -> bool:
    return name.lower().rpartition("_")[2] in ("ids", "tokens")


def joined_lines(name: str, value: Any) -> Any:
    """Join a list of strings into one text, with a newline after each but the last. Return anything else as it is."""
    if not isinstance(value, list) or _names_tokens(name) or not all(isinstance(line, str) for line in value):
        return value
    ended = [line if line.endswith("\n") else f"{line}\n" for line in value[:-1]]
    return "".join(ended + value[-1:])


def token_record(name: str, ids: list[Any], prompt: Any, mask: Any) -> TokenRecord | str:
    """Return the record for a list of token ids, or a string that says what is wrong with it.

    `mask` is the record's attention mask, if it has one. Its zeros mark padding, which is dropped.
    """
    wanted = "not of token ids as integers" if _names_tokens(name) else "neither of strings nor of token ids"
    problem = f"{name!r} is a list, but {wanted}"
    if not set(map(type, ids)) <= {int, float}:
        return problem
    if max(map(abs, ids), default=0) >= 2**53:
        return problem
    numbers = np.array(ids, np.float64)
    if not ((numbers >= 0) & (numbers == np.floor(numbers))).all():
        return problem
    if prompt:
        return f"{name!r} holds token ids, which cannot follow a prompt"
    if mask is not None:
        if not isinstance(mask, list) or len(mask) != len(ids) or mask.count(0) + mask.count(1) != len(ids):
            return f"{MASK_KEY!r} does not have a 0 or a 1 for each token of {name!r}"
        numbers = numbers[np.array(mask, bool)]
    return TokenRecord(numbers.astype(np.int64))
