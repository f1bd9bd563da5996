"""A corpus in memory, for the samplers' tests."""

import numpy as np

from data_utils.sampling import PackedWindows


class MemoryCorpus:
    """Documents of the given lengths. Tokens count up from `first`, so each says where it stands."""

    def __init__(self, lengths, prompt_lengths=None, first=1, name="memory"):
        self.name = name
        self.document_starts = np.cumsum([0, *lengths], dtype=np.int64)
        self.tokens = np.arange(first, first + sum(lengths), dtype=np.int32)
        self.prompt_lengths = None if prompt_lengths is None else np.array(prompt_lengths, np.int32)
        self.fingerprint = str((list(lengths), prompt_lengths, first))


def stream_of(part):
    """The tokens of a part of two or more, as its windows show them."""
    row = PackedWindows(part, part.num_tokens).read([0])
    return [*row["tokens"][0, :-1].tolist(), int(row["labels"][0, -2])]
