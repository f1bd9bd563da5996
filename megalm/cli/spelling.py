"""How each command spells the options that messages suggest. See `data_utils.errors`."""

import shlex
from collections.abc import Mapping
from typing import Any

from data_utils.errors import OptionValue, Spelling


def typer_spelling(command: Any) -> Spelling:
    """Spell an option as the command's own flag, or else as a config override if the command takes those."""
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    takes_overrides = any(parameter.name == "overrides" for parameter in command.params)

    def spell(name: str, value: OptionValue) -> str | None:
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        if flag in flags:
            return _with_value(flag, value)
        return _override(name, value) if takes_overrides else None

    return spell


def older_program_spelling(flags: Mapping[str, str]) -> Spelling:
    """Spell an option as another program's flag, looked up in `flags`, or else as --set with a config override."""

    def spell(name: str, value: OptionValue) -> str | None:
        if name in flags:
            return _with_value(flags[name], value)
        override = _override(name, value)
        return override and f"--set {override}"

    return spell


def _with_value(flag: str, value: OptionValue) -> str:
    return flag if value is None or isinstance(value, bool) else f"{flag} {shlex.quote(str(value))}"


def _override(name: str, value: OptionValue) -> str | None:
    from megalm.config import DataConfig

    if name not in DataConfig.model_fields:
        return None
    if value is None:
        return f"data.{name}"
    in_yaml = str(value).lower() if isinstance(value, bool) else str(value) or '""'
    return shlex.quote(f"data.{name}={in_yaml}")
