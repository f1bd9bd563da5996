"""A corpus on disk whose examples are read by number: their text, and their length in subwords."""

import copy
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from data_utils.errors import DataError
from data_utils.indexed import map_array
from data_utils.sampling import RunningTotal, Selection, integer_weights, stable_assignment
from data_utils.sampling.parts import find_document
from data_utils.sampling.permutation import permute, shuffle_key


class Block(NamedTuple):
    """A block of examples: their texts, their lengths [examples, sides], and the document of each.

    A document is a line or a record of the files, numbered across them all. A blank one makes no example, and
    one that is cut into windows makes several.
    """

    examples: Sequence[Sequence[str]]
    lengths: np.ndarray
    documents: Sequence[int]


def write_lines(folder: Path, blocks: Iterable[Block]) -> dict[str, Any]:
    """Write the examples into `folder`, and return the metadata that `Lines` needs."""
    digest, text_digest, count, size = hashlib.sha256(), hashlib.sha256(), 0, 0
    with (
        open(folder / "texts.bin", "wb") as texts,
        open(folder / "borders.bin", "wb") as borders,
        open(folder / "lengths.bin", "wb") as lengths,
        open(folder / "documents.bin", "wb") as documents,
    ):
        borders.write(bytes(8))
        for block in blocks:
            encoded = [text.encode() for example in block.examples for text in example]
            ends = size + np.cumsum([len(text) for text in encoded], dtype="<i8")
            parts = (b"".join(encoded), ends.tobytes(), block.lengths.astype("<i4").tobytes())
            for file, part in zip((texts, borders, lengths), parts, strict=True):
                file.write(part)
                digest.update(part)
            text_digest.update(parts[0] + parts[1])
            documents.write(np.array(block.documents, "<i8").tobytes())
            count, size = count + len(block.examples), size + len(parts[0])
        for file in (texts, borders, lengths, documents):
            file.flush()
            os.fsync(file.fileno())
    return {
        "examples": count,
        "fingerprint": digest.hexdigest()[:32],
        "text_fingerprint": text_digest.hexdigest()[:32],
    }


class Lines:
    """An indexed corpus of examples, or one part of a split. `open_mono` and `open_parallel` return it.

    Attributes:
        langs: one language for each side.
        blank: the number of blank examples, which were skipped.
        overlong: the number of examples that will be truncated.
        fingerprint: identifies the examples and their lengths.
        text_fingerprint: identifies the examples alone, so it stays the same under another length limit.
        files: what a stable split calls each file, and its number of documents.
        rule, borrowed: how a part of a split was chosen, as for a `CorpusPart`.
    """

    def __init__(
        self,
        name: str,
        langs: Sequence[str],
        folder: Path,
        facts: Mapping[str, Any],
        files: Sequence[tuple[str, int]],
    ) -> None:
        self.name, self.langs, self.files = name, tuple(langs), list(files)
        self.blank: int = facts.get("blank", 0)
        self.overlong: int = facts.get("overlong", 0)
        self.fingerprint = f"{facts['fingerprint']}/{'>'.join(langs)}"
        self.text_fingerprint = f"{facts['text_fingerprint']}/{'>'.join(langs)}"
        self._all_numbers = self._numbers = range(facts["examples"])
        if not self._all_numbers:
            raise DataError(
                f"{name} holds no example: {'every pair has' if langs[1:] else 'it has only'} a blank line."
            )
        self.rule = "tokens"
        self.borrowed: Sequence[tuple[int, int]] = ()
        self._chosen: RunningTotal | None = None
        self._texts = folder / "texts.bin"
        self._borders = map_array(folder / "borders.bin", "<i8")
        self._lengths = map_array(folder / "lengths.bin", "<i4").reshape(-1, len(langs))
        self._documents = map_array(folder / "documents.bin", "<i8")

    def __len__(self) -> int:
        return len(self._numbers)

    def split(
        self, weights: Sequence[float], *, dealt: bool = False, assignment: str = "shuffled"
    ) -> list[Self | None]:
        """Split into one part for each weight, or None for a weight of 0.

        The parts are contiguous ranges. With `dealt` they are scattered, by `assignment` as for `split_corpus`.
        """
        borders = [round(total / sum(weights) * len(self)) for total in accumulate(weights, initial=0)]
        parts = [self._range(start, stop, dealt) for start, stop in pairwise(borders)]
        filled = all(len(part) for weight, part in zip(weights, parts, strict=True) if weight)
        if filled and dealt and assignment == "stable":
            parts = self._stable_parts(integer_weights(weights, "split"))
        if not all(len(part) for weight, part in zip(weights, parts, strict=True) if weight):
            raise DataError(
                f"{self.name} has {len(self):,} examples, too few to split by {list(weights)}. "
                "Raise the smallest weight, or add data."
            )
        return [part if weight else None for weight, part in zip(weights, parts, strict=True)]

    def _part(self, description: str, rule: str) -> Self:
        part = copy.copy(self)
        part.rule = rule
        part.fingerprint += f"/{description}"
        part.text_fingerprint += f"/{description}"
        return part

    def _range(self, start: int, stop: int, dealt: bool) -> Self:
        part = self._part(f"{start}:{stop}/{dealt}", "shuffled" if dealt else "tokens")
        part._numbers = self._numbers[start:stop]
        return part

    def _stable_parts(self, shares: Sequence[int]) -> list[Self]:
        owners, borrowed = stable_assignment(self.files, shares, documents=self._documents)
        key = shuffle_key(str(shares), hashlib.sha256(owners.tobytes()).hexdigest())
        parts = []
        for number in range(len(shares)):
            part = self._part(f"stable-{key}-{number}", "stable")
            part._chosen = RunningTotal(Selection(self._all_numbers, owners == number), np.ones_like)
            part._numbers, part.borrowed = range(part._chosen.total), borrowed
            parts.append(part)
        return parts

    def _stored(self, numbers: np.ndarray) -> np.ndarray:
        """Map this part's example numbers to those of the whole corpus."""
        if self._chosen is not None:
            # In a shuffled order, so that the first few examples of a part are a fair sample of it.
            return self._chosen.locate(permute(numbers, len(self), shuffle_key("split")))[0]
        places = numbers + self._numbers.start
        if self.rule != "shuffled":
            return places
        return permute(places, len(self._all_numbers), shuffle_key("split"))

    def lengths(self, numbers: np.ndarray) -> np.ndarray:
        """Return the lengths [examples, sides] in subwords, after truncation and before noise and tags."""
        return self._lengths[self._stored(numbers)].astype(np.int64)

    def read(self, numbers: np.ndarray) -> list[list[str]]:
        """The text of each side of each example."""
        return self._read_stored(self._stored(numbers))

    def origin(self, number: int) -> tuple[str, int]:
        """The file that an example comes from, and the number from 0 of its line or document in that file."""
        document = int(self._documents[self._stored(np.array([number]))[0]])
        return (self.name, document) if len(self.files) == 1 else find_document(self.files, document)

    def document_text(self, document: int) -> str:
        """The first example of the whole corpus that comes from this document, or "" if it is blank."""
        first = int(np.searchsorted(self._documents, document))
        if first == len(self._all_numbers) or self._documents[first] != document:
            return ""
        return "\n".join(self._read_stored(np.array([first]))[0])

    def _read_stored(self, stored: np.ndarray) -> list[list[str]]:
        places = stored[:, None] * len(self.langs) + np.arange(len(self.langs) + 1)
        with open(self._texts, "rb", buffering=0) as file:
            return [
                [os.pread(file.fileno(), stop - start, start).decode() for start, stop in pairwise(borders)]
                for borders in self._borders[places].tolist()
            ]
