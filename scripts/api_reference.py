"""Write docs/api.md from the packages' exports: python scripts/api_reference.py"""

import dataclasses
import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from megalm import cli
from megalm.frontends import pretrain_gpt2, pretrain_nmt

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
PACKAGES = ("megalm", "megalm.experiment", "mpu", "fp16", "data_utils")

# What is there for megalm's own use, by its owner. A class that megalm makes has no promised constructor.
MADE_BY_MEGALM = {
    "LanguageModel",
    "Translator",
    "LoadedTrainer",
    "RunResult",
    "StepResult",
    "Request",
    "Tokenizer",
}
NOT_PROMISED = {
    "train": "started",
    "Decoder": "recompute recompute_layers keyed_attention_dropout",
    "forward": "cache notes head extend_view stage received",
    "Experiment": "check",
    "StepResult": "requests at_lowest_scale tallies",
    "LanguageModel": "check_prompts score_ids",
}
NOT_PROMISED |= dict.fromkeys(("EncoderDecoder", "GPT2Model"), NOT_PROMISED["Decoder"])

INTRODUCTION = """\
# The public API

<!-- Written by scripts/api_reference.py. -->

What stands here, the [config's keys](config.md), `python -m megalm.harness`, and the attributes and environment
variables that the other pages describe are
[kept in later releases](compatibility.md#promises). Import each name from the package under which it stands.
Every other module is private, with or without an underscore.
The other pages or `help(name)` tell what each does.
"""


def call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    hidden = ["self", *NOT_PROMISED.get(name.lstrip(" ."), "").split()]
    plain = [
        own.replace(annotation=own.empty) for key, own in signature.parameters.items() if key not in hidden
    ]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return name + re.sub(r"<function (?:\S+\.)?(\S+) at \w+>", r"\1", text)


def is_ours(thing: Any) -> bool:
    return thing.__module__.split(".")[0] in PACKAGES


def fields(kind: type) -> list[str]:
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def entries(name: str, thing: Any) -> Iterator[str]:
    if inspect.isfunction(thing):
        yield call(name, thing)
    elif not (inspect.isclass(thing) and is_ours(thing)) or issubclass(thing, BaseException | BaseModel):
        yield name
    else:
        yield name if name in MADE_BY_MEGALM else call(name, thing)
        if name in MADE_BY_MEGALM:
            yield from (f"    .{key}" for key in fields(thing) if is_promised(thing, key))
        members = {
            key: own for base in thing.__mro__[::-1] if is_ours(base) for key, own in vars(base).items()
        }
        for key, own in members.items():
            if key.startswith("_") or not is_promised(thing, key):
                continue
            if isinstance(own, property | cached_property):
                yield f"    .{key}"
            elif inspect.isroutine(getattr(thing, key)):
                yield call(f"    .{key}", getattr(thing, key))


def is_promised(kind: type, member: str) -> bool:
    if kind.__module__.startswith(
        ("megalm.models", "megalm.runtime.world")
    ):  # Their other methods serve the backends.
        return member in ("build", "forward", "empty_memory", "close")
    return member not in ("extra_repr", "save_best", *NOT_PROMISED.get(kind.__name__, "").split())


def commands() -> Iterator[str]:
    older = {"pretrain-gpt2": pretrain_gpt2.TABLE, "pretrain-nmt": pretrain_nmt.TABLE}
    for name, command in typer.main.get_command(cli._app).commands.items():
        flags = [
            flag for own in command.params for flag in (*own.opts, *own.secondary_opts) if flag[0] == "-"
        ]
        flags += [flag.name for group in older.get(name, {}).values() for flag in group]
        if name != "experiment":
            yield f"- `megalm {name}`: {' '.join(flags)}"
    parser, verbs = cli.experiment.make_parser()
    common = parser._option_string_actions
    yield f"- `megalm experiment`: {' '.join(common)}"
    for verb, own in verbs.items():
        yield f"  - `{verb}`: {' '.join(flag for flag in own._option_string_actions if flag not in common)}"


def page() -> str:
    parts = [INTRODUCTION]
    for package in map(importlib.import_module, PACKAGES):
        lines = [line for name in package.__all__ for line in entries(name, getattr(package, name))]
        parts.append("\n".join([f"## {package.__name__}", "", "```text", *lines, "```", ""]))
    return "\n".join([*parts, "## Commands", "", *commands(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
