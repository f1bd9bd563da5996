"""Recognising a validation set on a resume, so that a best score is only compared with scores of the same set."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from megalm.frontends.modules import whole_set
from megalm.runtime import generators

_MOST_EXAMPLES = 1000  # Reading more would make the start as slow as a validation.
_MOST_DEPTH = 8


def fingerprint(loader: DataLoader[Any]) -> str:
    """A hash of the set's size and of examples spread evenly over it. The batch size and order do not matter."""
    dataset: Any = loader.dataset
    digest = hashlib.sha256()
    with generators.preserved():
        generators.seed_host(0)  # For datasets that draw their augmentations.
        examples: Iterable[Any]
        if isinstance(dataset, IterableDataset):
            examples = itertools.islice(dataset, _MOST_EXAMPLES)
        else:
            batches = whole_set(loader) if loader.batch_sampler is not None else [range(len(dataset))]
            indices = sorted(index for batch in batches for index in batch)
            digest.update(str(len(indices)).encode())
            examples = (dataset[index] for index in indices[:: len(indices) // _MOST_EXAMPLES + 1])
        for example in examples:
            for part in _contents(example, _MOST_DEPTH):
                digest.update(part)
    return digest.hexdigest()[:16]


def _contents(value: Any, depth: int) -> Iterator[bytes]:
    """The numbers and text in an example. Unlike a repr or a pickle, they are the same in every process."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu()
        yield dense.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | None):
        yield ascii(value).encode()
    elif depth:
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple | np.ndarray):
            items = list(value)
        else:
            items = list(getattr(value, "__dict__", {}).values())
        for item in items:
            yield from _contents(item, depth - 1)
