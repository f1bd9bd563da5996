"""Keeping secrets, such as an access token that a config reads with std.extVar, out of every written file."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megalm.runtime.errors import UserError

_SECRET_NAME = re.compile(r"KEY|TOKEN(?!IZER|S)|SECRET|PASS|PWD|CRED|AUTH|COOKIE|PRIVATE", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"://[^/\s]+@|\b(hf_|sk-|gh[pousr]_|xox[a-z]-|AKIA|eyJ)[\w-]{12}|[A-Za-z0-9+]{32}|-----BEGIN"
)
# Config keys that hold a credential, as against keys such as pad_token or source_seq_key.
_CREDENTIAL_KEY = re.compile(
    r"token|authorization|(.*_)?((auth|access|api|hf|hub)_(token|key)|secret(_key)?|password|credentials?)",
    re.IGNORECASE,
)
_NAMES_THE_RUN = ("APP_SEED", "APP_DIRECTORY", "APP_EXPERIMENT_NAME")
_PLACEHOLDER = re.compile(r"<redacted(?::(APP_\w+))?>")
_REDACTED = "<redacted>"
_SHORTEST_SECRET = 4  # Shorter values are switches and counts, as in APP_USE_AUTH=1.
_SHORTEST_INSIDE_A_WORD = 8


def _is_credential(key: Any) -> bool:
    return bool(_CREDENTIAL_KEY.fullmatch(str(key)))


def _strings(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Every string in nested dictionaries and lists, with the keys that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _strings(item, (*path, key))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Secrets:
    """The secrets among the external `variables`, and the strings that a config's `values` make of them.

    A variable is secret if its name or value looks so, or if the config uses it as a credential. `evaluate` gives the
    config's values for other variables, or None if it cannot. That reveals an encoded secret, such as its base64.
    """

    def __init__(
        self, variables: Mapping[str, str], values: Any, evaluate: Callable[[dict[str, str]], Any]
    ) -> None:
        strings = dict(_strings(values))
        credentials = [text for path, text in strings.items() if any(map(_is_credential, path))]
        self._variables = variables
        self._names = {
            name
            for name, value in variables.items()
            if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value)
        }
        candidates = {
            name: value
            for name, value in variables.items()
            if name not in _NAMES_THE_RUN and len(value.strip()) >= _SHORTEST_SECRET
        }
        self._names |= {
            name for name, value in candidates.items() if any(value.strip() in text for text in credentials)
        }
        secrets = {name: value for name, value in candidates.items() if name in self._names}
        self._placeholders = {value: f"<redacted:{name}>" for name, value in secrets.items()}
        if not secrets:
            return
        decoys = {name: value.swapcase()[::-1] for name, value in secrets.items()}
        with_decoys = dict(_strings(evaluate({**variables, **decoys})))
        for path, text in strings.items():
            if path in with_decoys:
                is_made_of_a_secret = with_decoys[path] != text
            else:  # The config parses a secret, such as JSON credentials, and refused its decoy.
                is_made_of_a_secret = any(text in secret for secret in secrets.values())
            if is_made_of_a_secret and len(text) >= _SHORTEST_SECRET and self._redact_text(text) == text:
                self._placeholders[text] = _REDACTED

    def add(self, other: "Secrets") -> None:
        """Also hide the secrets of another config, such as an analyzer's."""
        self._placeholders |= other._placeholders

    def _redact_text(self, text: str) -> str:
        if not self._placeholders:
            return text
        patterns = [
            re.escape(secret)
            if len(secret) >= _SHORTEST_INSIDE_A_WORD
            else rf"(?<!\w){re.escape(secret)}(?!\w)"
            for secret in sorted(self._placeholders, key=len, reverse=True)
        ]
        return re.sub("|".join(patterns), lambda match: self._placeholders[match[0]], text)

    def redact(self, value: Any) -> Any:
        """A copy of a string or of JSON data, with a placeholder such as <redacted:APP_TOKEN> for each secret."""
        return _map_strings(value, self._redact_text)

    def dotenv(self) -> str:
        """The variables as NAME=VALUE lines."""
        lines = []
        for name, value in sorted(self._variables.items()):
            shown = _REDACTED if name in self._names else self._redact_text(value)
            lines.append(f"{name}={shown if shown.isprintable() else json.dumps(shown)}\n")
        return "".join(lines)

    def for_manifest(self, value: Any) -> Any:
        """Settings as a checkpoint stores them, for `same_setting` to compare on a resume.

        Credentials are left out, since a renewed token changes nothing about the run. Any other string that holds
        a secret is replaced by a checksum.
        """
        return _map_strings(
            without_credentials(value),
            lambda text: text if self._redact_text(text) == text else _checksum(text),
        )


def without_credentials(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_credentials(item) for key, item in value.items() if not _is_credential(key)}
    return [without_credentials(item) for item in value] if isinstance(value, list) else value


def _checksum(text: str) -> str:
    """It has 16 bits: enough to notice a change, and too few to identify the secret."""
    return f"<redacted, checksum {hashlib.sha256(text.encode()).hexdigest()[:4]}>"


def same_setting(stored: Any, now: Any) -> bool:
    """Whether a config's value is the one in a manifest, which may hold strings in clear or as checksums."""
    if isinstance(stored, Mapping) and isinstance(now, Mapping):
        return stored.keys() == now.keys() and all(same_setting(stored[key], now[key]) for key in now)
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) == len(now) and all(map(same_setting, stored, now))
    return stored == now or (isinstance(now, str) and stored == _checksum(now))


def restore_secrets(value: Any, variables: Mapping[str, str], source: str) -> Any:
    """Fill the placeholders from `variables`, so that a written config such as best_config.json can be run."""

    def secret(match: re.Match[str]) -> str:
        if match[1] is None:
            raise UserError(
                f"{source} has {_REDACTED} in place of a value that was made of a secret. Restore it."
            )
        if match[1] not in variables:
            raise UserError(f"{source} has {match[0]} in place of a secret. Set the variable {match[1]}.")
        return variables[match[1]]

    return _map_strings(value, lambda text: _PLACEHOLDER.sub(secret, text))


class RedactingFormatter(logging.Formatter):
    """The format of an experiment's log files."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.redact(super().format(record))
