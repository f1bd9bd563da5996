"""The error that bad input raises, and how its message names an option.

One setting has several spellings: `--text-key` for `megalm prepare`, `data.text_key` for `megalm train` and
`text_key` in Python. Some commands have no such option. So a message never spells an option out. It calls
`suggest`, and the command that is running says how it spells that option.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

OptionValue = str | int | bool | None
# From an option's Python name, and optionally a value for it, to what the user types. None if it has no such option.
Spelling = Callable[[str, OptionValue], str | None]


class DataError(ValueError):
    """Raised for a mistake in the user's files or settings. The message says where it is and how to fix it."""


def text_needed(path: object) -> DataError:
    return DataError(f"{path} holds token ids, and text is needed here. Give the text itself.")


def _as_keyword(name: str, value: OptionValue) -> str:
    return name if value is None else f"{name}={value!r}"


def no_options(name: str, value: OptionValue) -> None:
    """A `Spelling` for commands that have no options, so that messages suggest none."""


_spelling: ContextVar[Spelling] = ContextVar("option_spelling", default=_as_keyword)


@contextmanager
def options_spelled_by(spelling: Spelling) -> Iterator[None]:
    """Within the block, messages name options by `spelling`, and not as Python's keyword arguments."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


def option_name(name: str, value: OptionValue = None) -> str:
    """Return the name of an option as the running command spells it."""
    return _spelling.get()(name, value) or name


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise DataError(f"{option_name(name)} is {value!r}; use one of {', '.join(choices)}.")


def suggest(advice: str, name: str, value: OptionValue = None, *, otherwise: str = "") -> str:
    """Return `advice` with the option in place of "{}", or `otherwise` if the running command lacks the option."""
    spelled = _spelling.get()(name, value)
    return otherwise if spelled is None else advice.replace("{}", spelled)
