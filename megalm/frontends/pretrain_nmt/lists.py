"""Parsing flags whose value is a list in one string, such as en,de or 1-1-2-2."""

import re

from megalm.frontends.flags import Flags
from megalm.runtime.errors import UserError


def items(flags: Flags, name: str) -> list[str]:
    text = getattr(flags, name) or ""
    found = [item.strip() for item in text.split(",")] if text.strip() else []
    if not all(found):
        raise UserError(f"--{name} is {text!r}, which has an empty item.")
    return found


def matched(flags: Flags, *names: str) -> list[tuple[str, ...]]:
    """Zip the lists of several flags, which must be equally long."""
    lists = [items(flags, name) for name in names]
    if len(set(map(len, lists))) > 1:
        counts = ", ".join(f"--{name} has {len(values)}" for name, values in zip(names, lists, strict=True))
        raise UserError(f"These lists must be equally long, but {counts}.")
    return list(zip(*lists, strict=True))


def numbers(flags: Flags, name: str, separator: str) -> list[int]:
    text = getattr(flags, name) or ""
    if text and not re.fullmatch(rf"[0-9]{{1,6}}({separator}[0-9]{{1,6}})*", text):
        raise UserError(f"--{name} is {text!r}. Give numbers, as in {separator.join('1122')}.")
    return [int(number) for number in text.split(separator) if text]


def pairs(flags: Flags, name: str) -> list[tuple[int, int]]:
    found = [re.fullmatch("([1-9][0-9]{0,5})-([1-9][0-9]{0,5})", item) for item in items(flags, name)]
    if not all(found):
        raise UserError(f"--{name} is {getattr(flags, name)!r}. Give pairs of layers from 1, as in 1-2,2-4.")
    return [(int(match[1]), int(match[2])) for match in found if match]


def one_of(flags: Flags, **choices: str) -> str | None:
    """The value of whichever of these switches is on."""
    if len(given := [name for name in choices if getattr(flags, name)]) > 1:
        raise UserError(f"--{given[0]} and --{given[1]} exclude each other. Leave one out.")
    return choices[given[0]] if given else None
