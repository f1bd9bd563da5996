"""Encoding a prompt and its continuation, so that the ids decode to the joined text.

Encoding the two apart is wrong for a tokenizer that marks the start of a text. SentencePiece and Llama's
tokenizer put a space there, and WordPiece begins a new word.
"""

from collections.abc import Sequence

import numpy as np

from data_utils.tokenization.base import Tokenizer

# A private-use character, which merges with nothing. A text that follows it is not at the start.
_ANCHOR = "\ue000"


def encode_continuations(
    tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], *, parse_special: bool = False
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each (prompt, text), return the ids of the prompt and the ids of the text as its continuation.

    The prompt keeps the ids that it has alone, as it will when the model generates from it. The exception is a
    tokenizer that cannot start a token at the boundary: the token that spans the boundary then counts as text.
    """
    prompts = tokenizer.encode_batch([prompt for prompt, _ in pairs], parse_special=parse_special)
    wholes = tokenizer.encode_batch([prompt + text for prompt, text in pairs], parse_special=parse_special)
    encoded = []
    for (_, text), prompt_ids, whole_ids in zip(pairs, prompts, wholes, strict=True):
        if _starts_with(whole_ids, prompt_ids):
            encoded.append((prompt_ids, whole_ids[len(prompt_ids) :]))
        elif (text_ids := _continuation(tokenizer, text, prompt_ids, whole_ids, parse_special)) is not None:
            encoded.append((prompt_ids, text_ids))
        else:
            boundary = _tokens_within_prompt(tokenizer, prompt_ids, whole_ids)
            encoded.append((whole_ids[:boundary], whole_ids[boundary:]))
    return encoded


def _starts_with(ids: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(ids[: len(start)], start)


def _continuation(
    tokenizer: Tokenizer, text: str, prompt_ids: np.ndarray, whole_ids: np.ndarray, parse_special: bool
) -> np.ndarray | None:
    """Ids for `text` that decode, after `prompt_ids`, to the same as `whole_ids`. None if there are none."""
    joined = tokenizer.decode(whole_ids)
    for lead in ("", _ANCHOR):
        lead_ids, ids = tokenizer.encode_batch([lead, lead + text], parse_special=parse_special)
        text_ids = ids[len(lead_ids) :]
        if tokenizer.decode([*prompt_ids, *text_ids]) == joined:
            return text_ids
    return None


def _tokens_within_prompt(tokenizer: Tokenizer, prompt_ids: np.ndarray, whole_ids: np.ndarray) -> int:
    """How many leading tokens of `whole_ids` hold nothing but text of the prompt."""
    prompt = tokenizer.decode(prompt_ids)
    shared = min(len(prompt_ids), len(whole_ids))
    differences = np.flatnonzero(prompt_ids[:shared] != whole_ids[:shared])
    count = int(differences[0]) if len(differences) else shared
    while count < len(whole_ids) and prompt.startswith(tokenizer.decode(whole_ids[: count + 1])):
        count += 1
    return count
