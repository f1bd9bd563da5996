"""Jsonnet, JSON and YAML files in layers, and which of them a key comes from."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from megalm.config import YamlDocument
from megalm.frontends.experiment.registry import ConfigError, Key
from megalm.frontends.experiment.secrets import Secrets, restore_secrets
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra

_ABSENT = object()


def variables() -> dict[str, str]:
    stated = {name: value for name, value in os.environ.items() if name.startswith("APP_")}
    return {"APP_SEED": "12345"} | stated


def merge_patch(base: Any, patch: Any) -> Any:
    """Objects merge, null removes a key, and anything else replaces."""
    if not isinstance(patch, Mapping):
        return patch
    own = dict(base) if isinstance(base, Mapping) else {}
    merged = own | {key: merge_patch(own.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if patch.get(key, _ABSENT) is not None}


class _Loader(yaml.SafeLoader):
    """As YAML 1.2 has it: 1e-3 is a number, and neither `no` nor a date is anything but text."""

    yaml_implicit_resolvers = {
        first: [(tag, form) for tag, form in resolvers if not tag.endswith(("bool", "timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"(?i:true|false)$"), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_plain(path: str) -> dict[str, Any]:
    """A JSON or YAML file."""
    text = read_text_file(path)
    if path.lower().endswith((".yaml", ".yml")):
        YamlDocument(text, path)  # It names the line of a fault, and refuses what is too large.
        try:
            values = json.loads(json.dumps(yaml.load(text, _Loader), allow_nan=False))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"{path} must hold plain values: {str(error).splitlines()[0]}.") from None
    else:
        values = _evaluate(_imported(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold an object with keys such as model and trainer.")
    return restore_secrets(values, variables(), path)


def _imported(path: str) -> str:
    return f"(import {json.dumps(path)})"


def _import(folder: str, name: str) -> tuple[str, bytes]:
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(name)))
    return path, read_text_file(path).encode()


def _evaluate(snippet: str, external: Mapping[str, str] | None = None) -> Any:
    jsonnet = import_extra("_jsonnet", "A Jsonnet or JSON config")
    try:
        return json.loads(
            jsonnet.evaluate_snippet(
                "--configs", snippet, ext_vars=external or variables(), import_callback=_import
            )
        )
    except RuntimeError as error:
        cause, *trace = str(error).strip().split("\n")
        places = [
            line.split("\t")[1]
            for line in trace
            if "\t" in line and not re.search(r"--configs|std.jsonnet|During", line)
        ]
        where = "".join(f"{place}: " for place in places[:1] if place)
        raise UserError(where + re.sub(r"^(STATIC|RUNTIME) ERROR: ", "", cause).rstrip(".") + ".") from None


def _merging(values: Any) -> str:
    """As Jsonnet in which every object adds to the one below it, since JSON and YAML cannot write `+:`."""
    if not isinstance(values, dict):
        return json.dumps(values)
    fields = []
    for key, value in values.items():
        name = json.dumps(key)
        below = f"(if {name} in super && std.isObject(super[{name}]) then super[{name}] else {{}}) + "
        fields.append(f"{name}: {below * isinstance(value, dict)}{_merging(value)}")
    return "{" + ", ".join(fields) + "}"


class Layers:
    """`values` are those of all `files`, left to right, and then of the patches."""

    def __init__(self, files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> None:
        names = os.fspath(files).split(",") if isinstance(files, str | os.PathLike) else files
        self.files = [name for path in names if (name := os.fspath(path).strip())]
        if not self.files:
            raise UserError("No config file was given.")
        for name in self.files:
            if not os.path.isfile(os.path.expanduser(name)):
                raise UserError(f"There is no config file {name}.")
        self._terms = [self._term(os.path.expanduser(name)) for name in self.files]
        self._patches: list[tuple[str, Mapping[str, Any]]] = []
        self.values: dict[str, Any] = self._up_to(len(self.files))
        self.secrets = Secrets(variables(), self.values, self._values_for)

    def _values_for(self, external: Mapping[str, str]) -> Any:
        """The values for other external variables, or None if the files refuse those."""
        with suppress(UserError, DataError):
            return _evaluate(" + ".join(self._terms), external)
        return None

    @staticmethod
    def _term(path: str) -> str:
        if Path(path).suffix.lower() in (".json", ".yaml", ".yml"):
            return _merging(read_plain(path))
        if not _evaluate(f"std.isObject({_imported(path)})"):
            raise UserError(f"{path} must hold an object with keys such as model and trainer.")
        return _imported(path)

    def _up_to(self, count: int, key: Key = ()) -> Any:
        path = "".join(f"[{json.dumps(part)}]" for part in key)
        return _evaluate(f"({' + '.join(self._terms[:count])}){path}")

    def patched(self, origin: str, patch: Mapping[str, Any]) -> "Layers":
        other = copy.copy(self)
        other.values, other._patches = merge_patch(self.values, patch), [*self._patches, (origin, patch)]
        return other

    def origin(self, key: Key) -> str:
        """The last layer that changed `key`, or else the nearest object around it."""
        for name, patch in reversed(self._patches):
            if key and _at(patch, key) is not _ABSENT:
                return name
        values = [_ABSENT]
        for count in range(1, len(self.files) + 1):
            values.append(_ABSENT)
            with suppress(UserError, DataError):  # It may lack the key, or need a later layer.
                values[-1] = self._up_to(count, key)
        if key and values[-1] is _ABSENT:
            return self.origin(key[:-1]) if key[1:] else ", ".join(self.files)
        return self.files[max(n for n in range(len(self.files)) if values[n] != values[n + 1])]

    @contextmanager
    def explained(self) -> Iterator[None]:
        """An error in a key gets the name of its file."""
        try:
            yield
        except ConfigError as error:
            raise UserError(self.secrets.redact(f"{self.origin(error.key)}: {error}")) from None


def _at(values: Any, key: Key) -> Any:
    for part in key:
        values = values.get(part, _ABSENT) if isinstance(values, Mapping) else _ABSENT
    return values
