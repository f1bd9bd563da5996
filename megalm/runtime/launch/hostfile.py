"""Hostfiles, as DeepSpeed and OpenMPI write them: a line of `[user@]host [slots=N]` for each host."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from data_utils.readers import read_text_file
from megalm.runtime.errors import UserError

# A host name or an IP address, but nothing that ssh could mistake for an option.
_TARGET = re.compile(r"(?:\w[\w.\\@-]*@)?(\w[\w.-]*|[\da-f]*:[\da-f]*:[\da-f:.]*)", re.ASCII | re.IGNORECASE)
_SLOTS = re.compile(r"slots\s*=\s*(\S+)(?:\s+max[_-]slots\s*=\s*\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Host:
    """A line of a hostfile. `target` is the `[user@]host` that ssh is given."""

    target: str
    name: str
    ranks: range

    def __str__(self) -> str:
        return f"{self.target} (ranks {self.ranks[0]} to {self.ranks[-1]})"


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """Return the hosts and their ranks, numbered in the file's order. A host without `slots=N` has one rank."""
    if not os.path.exists(path) or os.path.isdir(path):
        raise UserError(f"There is no hostfile {path}. Give a file with lines such as `node0 slots=8`.")
    hosts: list[Host] = []
    lines: dict[str, int] = {}
    for number, line in enumerate(read_text_file(Path(path)).split("\n"), start=1):
        if not (words := line.partition("#")[0].split()):
            continue
        where, rest = f"{path}, line {number}", " ".join(words[1:])
        if not (target := _TARGET.fullmatch(words[0])):
            raise UserError(f"{where}: {words[0][:80]!r} is no host name. Write `[user@]host slots=N`.")
        if not (slots := _SLOTS.fullmatch(rest or "slots=1")):
            raise UserError(f"{where}: {rest[:80]!r} follows the host, where only `slots=N` may.")
        if not re.fullmatch(r"0*[1-9][0-9]{0,3}", slots[1]):
            raise UserError(
                f"{where}: slots is {slots[1][:80]}, but it must be a whole number from 1 to 9999."
            )
        if (first := lines.setdefault(target[1].lower(), number)) != number:
            raise UserError(
                f"{where}: {target[1]} is on line {first} too. Keep one line, with all its slots."
            )
        start = hosts[-1].ranks.stop if hosts else 0
        hosts.append(Host(words[0], target[1], range(start, start + int(slots[1]))))
    if not hosts:
        raise UserError(f"{path} names no host. Give it lines such as `node0 slots=8`.")
    return hosts
