"""A corpus on disk whose examples are read by number: their text, and their length in subwords."""

import copy
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling import permute, shuffle_key

Block = tuple[Sequence[Sequence[str]], np.ndarray]  # Examples, each a text for each side, and their lengths.


def write_lines(folder: Path, blocks: Iterable[Block]) -> dict[str, Any]:
    """Returns the facts that `Lines` needs."""
    digest, count, size = hashlib.sha256(), 0, 0
    with (
        open(folder / "texts.bin", "wb") as texts,
        open(folder / "borders.bin", "wb") as borders,
        open(folder / "lengths.bin", "wb") as lengths,
    ):
        borders.write(bytes(8))
        for examples, sizes in blocks:
            encoded = [text.encode() for example in examples for text in example]
            ends = size + np.cumsum([len(text) for text in encoded], dtype="<i8")
            parts = (b"".join(encoded), ends.tobytes(), sizes.astype("<i4").tobytes())
            for file, part in zip((texts, borders, lengths), parts, strict=True):
                file.write(part)
                digest.update(part)
            count, size = count + len(examples), size + len(parts[0])
        for file in (texts, borders, lengths):
            file.flush()
            os.fsync(file.fileno())
    return {"examples": count, "fingerprint": digest.hexdigest()[:32]}


class Lines:
    """Made by `open_mono` or `open_parallel`. `langs` has one language for each side.

    `blank` examples were left out of the files, and `overlong` ones will be truncated.
    """

    def __init__(self, name: str, langs: Sequence[str], folder: Path, facts: Mapping[str, Any]) -> None:
        self.name, self.langs = name, tuple(langs)
        self.blank: int = facts.get("blank", 0)
        self.overlong: int = facts.get("overlong", 0)
        self.fingerprint = f"{facts['fingerprint']}/{'>'.join(langs)}"
        self._whole = self._own = range(facts["examples"])
        if not self._whole:
            raise DataError(
                f"{name} holds no example: {'every pair has' if langs[1:] else 'it has only'} a blank line."
            )
        self._dealt = False
        self._texts = folder / "texts.bin"
        self._borders = np.asarray(np.memmap(folder / "borders.bin", "<i8", "r"))
        self._lengths = np.asarray(np.memmap(folder / "lengths.bin", "<i4", "r")).reshape(-1, len(langs))

    def __len__(self) -> int:
        return len(self._own)

    def split(self, weights: Sequence[float], *, dealt: bool = False) -> list[Self | None]:
        """A part for each weight above 0: consecutive examples or, if `dealt`, shuffled ones."""
        borders = [round(total / sum(weights) * len(self)) for total in accumulate(weights, initial=0)]
        parts: list[Self | None] = []
        for weight, (start, stop) in zip(weights, pairwise(borders), strict=True):
            if weight and start == stop:
                raise DataError(
                    f"{self.name} has {len(self):,} examples, too few to split by {list(weights)}."
                )
            part = copy.copy(self)
            part._own, part._dealt = self._own[start:stop], dealt
            part.fingerprint += f"/{start}:{stop}/{dealt}"
            parts.append(part if weight else None)
        return parts

    def _stored(self, numbers: np.ndarray) -> np.ndarray:
        places = numbers + self._own.start
        return permute(places, len(self._whole), shuffle_key("split")) if self._dealt else places

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        """[examples, sides], in subwords, after truncation and before noise and tags."""
        return self._lengths[self._stored(numbers)].astype(np.int64)

    def read(self, numbers: np.ndarray) -> list[list[str]]:
        """The text of each side of each example."""
        places = self._stored(numbers)[:, None] * len(self.langs) + np.arange(len(self.langs) + 1)
        with open(self._texts, "rb", buffering=0) as file:
            return [
                [os.pread(file.fileno(), stop - start, start).decode() for start, stop in pairwise(borders)]
                for borders in self._borders[places].tolist()
            ]
