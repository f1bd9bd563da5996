"""Keys whose default has changed since a release, and how a stored run keeps the value that it had."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True)
class ChangedDefault:
    """Marks a key whose default has changed, as in `Annotated[bool, ChangedDefault(False)] = True`.

    `earlier` is the value that describes a run which was stored before the key existed.
    """

    earlier: Any


def changed_defaults(schema: type[BaseModel]) -> Iterator[tuple[str, str, Any]]:
    """The section, the key and the earlier value of each key that is marked with `ChangedDefault`."""
    for section, section_field in schema.model_fields.items():
        for key, field in getattr(section_field.annotation, "model_fields", {}).items():
            for mark in field.metadata:
                if isinstance(mark, ChangedDefault):
                    yield section, key, mark.earlier


def with_earlier_defaults(stored: Mapping[str, Any], schema: type[BaseModel]) -> dict[str, Any]:
    """A stored config, with the earlier value for each marked key that its release did not have."""
    values = {section: dict(keys) for section, keys in stored.items()}
    for section, key, earlier in changed_defaults(schema):
        values.setdefault(section, {}).setdefault(key, earlier)
    return values
