"""Whether token ids that come with no record of their tokenizer are in a model's vocabulary.

A tokenizer encodes the text of its own ids to those ids again. Ids of another vocabulary decode to a jumble of
pieces, which it cuts in other places.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

import numpy as np

from data_utils.indexed import IndexedCorpus, check_ids
from data_utils.readers import ReadOptions, TokenRecord, open_source, read_records
from data_utils.remote import AnyPath
from data_utils.tokenization import Tokenizer
from megalm.runtime.errors import UserError

_PASSAGES, _PASSAGE_TOKENS = 32, 256
_EDGE_TOKENS = 4  # A passage may begin or end inside a word.
_FEWEST_PAIRS = 50
# Of the pairs of neighbouring ids, a tokenizer's own corpus keeps nearly all, and another's far fewer.
_LEAST_SHARE = 0.98
# The low ids of some vocabularies are whole words, which follow one another in any order.
_LEAST_SHARE_OF_LOW_IDS = 0.995


def check_corpus_vocabulary(corpus: IndexedCorpus, tokenizer: Tokenizer) -> None:
    if corpus.tokenizer_fingerprint is None:
        _check(corpus.tokens, tokenizer, corpus.prefix)


def check_npy_vocabulary(path: AnyPath, options: ReadOptions, tokenizer: Tokenizer) -> None:
    sample, size = [], 0
    with open_source(path, options, Counter()) as source:
        for record in read_records(source):
            assert isinstance(record, TokenRecord)
            sample += [record.tokens.astype(np.int64), np.array([tokenizer.eod_id])]
            if (size := size + len(record.tokens)) >= _PASSAGES * _PASSAGE_TOKENS:
                break
    if sample:
        _check(np.concatenate(sample), tokenizer, path)


def _check(tokens: np.ndarray, tokenizer: Tokenizer, path: AnyPath) -> None:
    special = set(tokenizer.special_tokens.values())
    pairs = kept = largest_id = 0
    for passage in _passages(tokens):
        check_ids(passage, tokenizer, str(path))
        runs = [
            list(run) for is_special, run in groupby(passage.tolist(), special.__contains__) if not is_special
        ]
        for run in runs:
            encoded_again = set(pairwise(tokenizer.encode(tokenizer.decode(run))))
            inner_pairs = list(pairwise(run[_EDGE_TOKENS:-_EDGE_TOKENS] or run))
            pairs += len(inner_pairs)
            kept += sum(pair in encoded_again for pair in inner_pairs)
            largest_id = max(largest_id, *run)
    least_share = _LEAST_SHARE_OF_LOW_IDS if largest_id < tokenizer.vocab_size / 2 else _LEAST_SHARE
    if pairs >= _FEWEST_PAIRS and kept < least_share * pairs:
        raise UserError(
            f"{path} was made with another vocabulary than the model's: decoding its ids and encoding the text "
            f"again changes {1 - kept / pairs:.1%} of the pairs of neighbouring ids. Train on the text itself, or "
            "prepare it again with the model's tokenizer. If these ids are right, record that by "
            f"`megalm prepare {path} --output NEW --tokenizer {tokenizer.name}`."
        )


def _passages(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Evenly spaced, so that a large corpus costs no more than a small one."""
    stride = max(_PASSAGE_TOKENS, len(tokens) // _PASSAGES)
    for start in islice(range(0, len(tokens), stride), _PASSAGES):
        yield tokens[start : start + _PASSAGE_TOKENS]
