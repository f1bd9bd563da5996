"""Whether a resume on changed data would move text between training and the held-out parts of `data.split`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

# A checkpoint describes this many of a source's files, the largest, so that its manifest stays small.
_DESCRIBED_FILES = 32
# A file is recognised by its last documents. Inserting or removing any earlier one moves them all, and with two,
# an edit of one is not mistaken for that.
_LANDMARKS = 2


class _File(NamedTuple):
    name: str
    first_document: int
    documents: int


@dataclass(frozen=True)
class SplitSource:
    """A training source that `data.split` cuts.

    Attributes:
        text: the fingerprint of its training part's text.
        rule: "tokens", "shuffled" or "stable".
        files: the name of each file, and its number of documents.
        borrowed: the (document, part) pairs that a stable split moved to fill an empty part.
        read: gives a document's content, or its start, from its number in the whole source.
    """

    text: str
    rule: str
    files: Sequence[tuple[str, int]]
    borrowed: Sequence[tuple[int, int]]
    read: Callable[[int], str]

    @cached_property
    def _files(self) -> list[_File]:
        """The largest first."""
        firsts = accumulate((count for _, count in self.files), initial=0)
        files = [_File(name, first, count) for (name, count), first in zip(self.files, firsts, strict=False)]
        return sorted((file for file in files if file.documents), key=lambda file: -file.documents)

    def _landmarks(self, file: _File, count: int) -> list[str]:
        """Digests of the last of the first `count` documents of a file."""
        numbers = range(file.first_document, file.first_document + count)[-_LANDMARKS:]
        return [hashlib.sha256(self.read(number).encode()).hexdigest()[:12] for number in numbers]

    @cached_property
    def record(self) -> dict[str, Any]:
        """What a checkpoint stores about this source."""
        files = [
            {"name": file.name, "documents": file.documents, "last": self._landmarks(file, file.documents)}
            for file in self._files[:_DESCRIBED_FILES]
        ]
        borrowed = [
            [file.name, document - file.first_document, part]
            for document, part in self.borrowed
            for file in self._files
            if 0 <= document - file.first_document < file.documents
        ]
        return {"text": self.text, "rule": self.rule, "files": files, "borrowed": borrowed}

    def names_of(self, saved_file: Mapping[str, Any]) -> set[str]:
        """Return the names of the current files that have a saved file's last documents at the same indices."""
        count = saved_file["documents"]
        namesakes = [file for file in self._files if file.name == saved_file["name"]]
        return {
            file.name
            for file in (*namesakes, *self._files[:_DESCRIBED_FILES])
            if file.documents >= count
            and any(map(str.__eq__, self._landmarks(file, count), saved_file["last"]))
        }


def describe_sources(contents: Mapping[str, str], splits: Mapping[str, SplitSource]) -> list[dict[str, Any]]:
    """What a checkpoint keeps of each training source, from their fingerprints and splits by name."""
    return [
        {"name": name, "content": content, "split": splits[name].record if name in splits else None}
        for name, content in contents.items()
    ]


def split_conflict(
    sources: Sequence[Mapping[str, Any]],
    splits: Mapping[str, SplitSource],
    saved_sources: Sequence[Mapping[str, Any]],
) -> str | None:
    """Return why text may have moved between splits since a checkpoint, or None if it has not.

    `sources` and `saved_sources` come from `describe_sources`, now and in the checkpoint.
    """
    changed = [new for new in sources if new["split"] and not any(_same(new, old) for old in saved_sources)]
    replaced = [old for old in saved_sources if not any(_same(new, old) for new in sources)]
    changed_names = {new["name"] for new in changed}
    for new in changed:
        for old in replaced:
            is_namesake = old["name"] == new["name"]
            if is_namesake or old["name"] not in changed_names:
                reason = _why_sides_change(splits[new["name"]], old, is_namesake)
                if reason:
                    return f"{new['name']} has changed, and {reason}"
    return None


def _same(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    same_text = new["split"] and old.get("split") and new["split"]["text"] == old["split"]["text"]
    return bool(same_text) or new["content"] == old["content"]


def _why_sides_change(source: SplitSource, old: Mapping[str, Any], is_namesake: bool) -> str | None:
    """Return why the documents of `old` change splits in `source`. None if they do not, or if it is another corpus."""
    if "split" not in old:  # Version 0.1.0 did not describe the files, so any source may be the old one.
        return "the saved run's split does not keep a document on its side when the data changes"
    if (record := old["split"]) is None:
        return None
    found_as = [source.names_of(file) for file in record["files"]]
    if not is_namesake and not any(found_as):
        return None
    if "tokens" in (record["rule"], source.rule):
        return "a split by tokens moves its border with the size of the data"
    if "shuffled" in (record["rule"], source.rule):
        return "data.split_assignment=shuffled deals all documents anew when the data changes"

    present = {name for name, _ in source.files}
    for file, names in zip(record["files"], found_as, strict=True):
        if file["name"] in names:
            continue
        if file["name"] not in present and names:
            return f"its file {file['name']!r} is now called {min(names)!r}, while a document's side goes by that name"
        if not file["name"] and file["name"] not in present:
            return "the saved run's corpus did not record its files, by which a document's side now goes"
        if file["name"] in present and file["documents"] > 1:
            return f"the documents of its file {file['name']!r} have moved, while their sides go by their indices"
    if record["borrowed"] != source.record["borrowed"]:
        return "it was so small that a part of the split borrowed a document, which now changes sides"
    return None
