"""A command-line parser that is built from a table of flags, and records which of them were given."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from megalm.runtime.errors import EXIT_FINISHED, UserError

if TYPE_CHECKING:
    from megalm.config import Config

Table = Mapping[str, Sequence["Flag"]]
Keys = dict[str, Any]  # Config values by dotted key, such as "optim.lr".


@dataclass(frozen=True)
class Flag:
    """One flag. A default of False makes it a switch. Otherwise its value has the type `kind`, or the default's.

    `key` is the config key that takes the value unchanged. An `idle` flag is ignored, and `help` says why.
    A flag that `needs` others has no effect unless one of those is on.
    """

    name: str
    default: Any
    help: str
    key: str | None = None
    kind: Callable[[str], Any] | None = None
    many: bool = False
    choices: Sequence[str] | None = None
    aliases: Sequence[str] = ()
    idle: bool = False
    needs: Sequence[str] = ()

    @property
    def attribute(self) -> str:
        return self.name.lstrip("-").replace("-", "_")


def idle(name: str, reason: str, default: Any = False, kind: Callable[[str], Any] | None = None) -> Flag:
    return Flag(name, default, reason, kind=kind, idle=True)


def needing(switches: str, *flags: Flag) -> list[Flag]:
    return [replace(flag, needs=switches.split()) for flag in flags]


OWN_FLAGS = (
    Flag("--print-config", False, "Print the megalm config that these flags stand for, and exit."),
    Flag("--set", None, "Override keys of that config, as KEY=VALUE.", many=True),
)


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UserError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class Flags:
    """Each flag's value is an attribute, as with argparse. `given` holds those on the command line."""

    def __init__(self, table: Table, arguments: Sequence[str], program: str, description: str) -> None:
        self.flags = {flag.attribute: flag for flags in table.values() for flag in flags}
        parser = Parser(program, f"{program} [FLAG ...]", description, allow_abbrev=False)
        for title, flags in table.items():
            group = parser.add_argument_group(title)
            for flag in flags:
                group.add_argument(flag.name, *flag.aliases, **_options(flag))
        self.given: dict[str, Any] = vars(parser.parse_args(arguments))
        self.notices = [
            f"{self.flags[name].name} has no effect. {self.flags[name].help}"
            for name in self.given
            if self.flags[name].idle
        ]
        for name in [name for name in self.given if not self._applies(name)]:
            needed = " or ".join(self.flags[other].name for other in self.flags[name].needs)
            self.unused(f"without {needed}", name)
            del self.given[name]

    def _applies(self, name: str) -> bool:
        needs = self.flags[name].needs
        return not needs or any(getattr(self, other) and self._applies(other) for other in needs)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("flags", ()):
            raise AttributeError(name)
        return self.given.get(name, self.flags[name].default)

    def keys(self) -> Keys:
        """Return the config keys that flags map to directly, with the flags' values."""
        keyed = [(flag.key, name) for name, flag in self.flags.items() if flag.key and self._applies(name)]
        return {key: getattr(self, name) for key, name in keyed if getattr(self, name) is not None}

    def given_keys(self) -> dict[str, str]:
        """Map config keys to the flags that set them, for the flags on the command line."""
        return {flag.key: flag.name for name, flag in self.flags.items() if flag.key and name in self.given}

    def unused(self, reason: str, *names: str) -> None:
        """Add a notice that each given flag of `names` has no effect. `reason` reads like "without --fp16"."""
        self.notices += [
            f"{self.flags[name].name} has no effect {reason}." for name in names if name in self.given
        ]

    def require_positive(self, *names: str) -> None:
        for name in names:
            if (value := self.given.get(name, 1)) < 1:
                raise UserError(f"{self.flags[name].name} is {value}, but it must be at least 1.")

    @contextmanager
    def own_words(self) -> Iterator[None]:
        """Within the block, add the matching flag after each config key that a UserError names."""
        try:
            yield
        except UserError as error:
            message = str(error).replace("'run.allow_changes=", "--set 'run.allow_changes=")
            for flag in self.flags.values():
                if flag.key:
                    pattern = rf"\b{re.escape(flag.key)}\b(?![=\],])"
                    message = re.sub(pattern, f"{flag.key} [{flag.name}]", message, count=1)
            raise UserError(message) from None


def print_config(config: "Config", flags: Flags) -> int:
    from megalm.config import dump_config

    print(dump_config(config, stated_only=True), end="")
    for notice in flags.notices:
        print(notice, file=sys.stderr)
    return EXIT_FINISHED


def _options(flag: Flag) -> dict[str, Any]:
    default = " ".join(map(str, flag.default)) if flag.many and flag.default else flag.default
    shown = "" if flag.default in (None, "") or flag.default is False else f" Default: {default}."
    text = ("No effect. " if flag.idle else "") + flag.help + shown
    options = {"dest": flag.attribute, "default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    if flag.default is False:
        return {**options, "action": "store_true"}
    example = flag.default[0] if flag.many and flag.default else flag.default
    kind = flag.kind or (str if example is None else type(example))
    metavar = None if flag.choices else {int: "N", float: "X"}.get(kind, "TEXT")  # type: ignore[arg-type]
    several = {"nargs": "+", "action": "extend" if flag.name == "--set" else "store"} if flag.many else {}
    return {**options, **several, "type": kind, "choices": flag.choices, "metavar": metavar}
