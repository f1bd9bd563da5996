"""Keys whose default has changed since a release, and how a stored run keeps the value that it had."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ChangedDefault:
    """Marks a key whose default has changed, as in `Annotated[bool, ChangedDefault(False)] = True`.

    `earlier` is the value that describes a run which was stored before the key existed. If `only_with` names
    another key of the section, it applies only to the runs that set that one.
    """

    earlier: Any
    only_with: str | None = None


def changed_defaults(section: Any) -> Iterator[tuple[str, ChangedDefault]]:
    """Each key of a section's class that is marked with `ChangedDefault`, with its mark."""
    for key, field in getattr(section, "model_fields", {}).items():
        for mark in field.metadata:
            if isinstance(mark, ChangedDefault):
                yield key, mark


def with_earlier_defaults(stored: Mapping[str, Any], section: Any) -> dict[str, Any]:
    """A stored section, with the earlier value for each marked key that its release did not have."""
    earlier = {
        key: mark.earlier
        for key, mark in changed_defaults(section)
        if mark.only_with is None or stored.get(mark.only_with)
    }
    return earlier | dict(stored)
