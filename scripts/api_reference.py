"""Write docs/api.md from the packages' exports and docstrings: python scripts/api_reference.py

It exits with status 1 and lists the public names that have no docstring. A constant's docstring is the string on
the line after its assignment. scripts/pin_release.py parses the page, so each signature stays on one line.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import typer
from pydantic import BaseModel

from megalm import cli
from megalm.frontends import pretrain_gpt2, pretrain_nmt

REPO = Path(__file__).resolve().parents[1]
PAGE = REPO / "docs" / "api.md"
WIDTH = 100
PACKAGES = ("megalm", "megalm.nn", "megalm.experiment", "mpu", "fp16", "data_utils")

# What is there for megalm's own use, by its owner. A class that megalm makes has no promised constructor.
MADE_BY_MEGALM = {
    "LanguageModel",
    "Translator",
    "LoadedTrainer",
    "RunResult",
    "StepResult",
    "Request",
    "Tokenizer",
    "ModelOutputs",
    "LayerContext",
    "LayerSpec",
    "AttentionMask",
    "AuxOutputs",
}
NOT_PROMISED = {
    "train": "started look_ahead",
    "Decoder": "recompute recompute_layers keyed_attention_dropout",
    "forward": "cache aux head stage",
    "Experiment": "check",
    "StepResult": "requests at_lowest_scale tallies",
    "LanguageModel": "check_prompts score_ids",
    "Family": "read_config refine write_config with_published place",
    "Loss": "key check prepare_model before_loading after_loading before_step shards",
    "ModelOutputs": "run",
    "Sublayer": "add_hook use_fp8",
    "Block": "sublayers sequence_parallel_parameters",
    "LayerContext": "routing aux layer with_attention gathered",
    "AttentionMask": "dense documents window uses_only",
    "AuxOutputs": "add",
    "RunResult": "of",
}
NOT_PROMISED |= dict.fromkeys(("EncoderDecoder", "GPT2Model"), NOT_PROMISED["Decoder"])

INTRODUCTION = """\
# API reference

<!-- Written by scripts/api_reference.py. -->

This page lists every public Python name with its signature and a summary. `help(name)` shows the full docstring.
Import each name from the package that it is listed under. All other modules are private, whether or not their names
start with an underscore.

| Section | Use it to | Guide |
|---|---|---|
| [megalm](#megalm) | Train, load and export models | [training](training.md), [Trainer](trainer.md) |
| [megalm.nn](#megalmnn) | Write layers of your own | [extending](extending.md) |
| [megalm.experiment](#megalmexperiment) | Run and extend experiments | [experiments](experiments.md) |
| [mpu](#mpu) | Build tensor-parallel layers and process groups | [libraries](libraries.md#mpu) |
| [fp16](#fp16) | Train in mixed precision | [libraries](libraries.md#fp16) |
| [data_utils](#data_utils) | Tokenize, index and sample text | [data](data.md), [sampling](sampling.md) |
| [Commands](#commands) | Look up a command's flags | `megalm COMMAND --help` |

A line that starts with a dot is a method or an attribute of the class above it. Where a class is listed without
arguments, its constructor is not described here: most such objects come from a function such as `megalm.load`.

Later releases [keep everything on this page working](compatibility.md#promises). The same holds for the
[config keys](config.md), `python -m megalm.harness`, and the attributes and environment variables that the other
pages describe.
"""


class Entry(NamedTuple):
    """One public name. A member's signature starts with a dot. `summary` is None if a docstring is missing."""

    signature: str
    summary: str | None


def call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    hidden = ["self", *NOT_PROMISED.get(name.lstrip("."), "").split()]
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
    if issubclass(kind, tuple):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def first_paragraph(docstring: str | None) -> str | None:
    """The first paragraph on one line, with Markdown links reduced to their text."""
    paragraph = " ".join(inspect.cleandoc(docstring or "").split("\n\n")[0].split())
    return re.sub(r"\[([^]]+)\]\([^)]+\.md[^)]*\)", r"\1", paragraph) or None


def assignment_docstrings(body: list[ast.stmt]) -> dict[str, str]:
    """The strings that directly follow assignments in a module or a class, by the assigned name."""
    docstrings = {}
    for statement, following in pairwise(body):
        match statement, following:
            case (
                ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                docstrings[name] = text
    return docstrings


@cache
def constant_docstrings(package: str) -> dict[str, str]:
    docstrings = {}
    for path in sorted((REPO / package.split(".")[0]).rglob("*.py")):
        docstrings |= assignment_docstrings(ast.parse(path.read_text(encoding="utf-8")).body)
    return docstrings


def class_entries(name: str, kind: type) -> Iterator[Entry]:
    """The class and its public members. The docstring comes from the source, since a dataclass invents one."""
    definition = ast.parse(inspect.getsource(kind)).body[0]
    summary = first_paragraph(ast.get_docstring(definition))
    if issubclass(kind, BaseException | BaseModel):
        yield Entry(name, summary)
        return
    yield Entry(name if name in MADE_BY_MEGALM else call(name, kind), summary)
    if name in MADE_BY_MEGALM:
        docstrings = assignment_docstrings(definition.body)
        for key in fields(kind):
            if is_promised(kind, key):
                yield Entry(f".{key}", first_paragraph(docstrings.get(key)))
    members = {key: own for base in kind.__mro__[::-1] if is_ours(base) for key, own in vars(base).items()}
    for key, member in members.items():
        if key.startswith("_") or not is_promised(kind, key):
            continue
        if isinstance(member, property | cached_property):
            yield Entry(f".{key}", first_paragraph(member.__doc__))
        elif inspect.isroutine(method := getattr(kind, key)):
            yield Entry(call(f".{key}", method), first_paragraph(method.__doc__))


def entries(package: str, name: str) -> Iterator[Entry]:
    thing = getattr(importlib.import_module(package), name)
    if inspect.isfunction(thing):
        yield Entry(call(name, thing), first_paragraph(thing.__doc__))
    elif not inspect.isclass(thing):
        yield Entry(name, first_paragraph(constant_docstrings(package).get(name)))
    elif is_ours(thing):
        yield from class_entries(name, thing)
    else:
        yield Entry(name, f"An alias of {thing.__module__}.{thing.__name__}.")


def public_names(package: str) -> list[str]:
    return importlib.import_module(package).__all__


def undocumented() -> list[str]:
    """The qualified public names that have no docstring."""
    missing = []
    for package in PACKAGES:
        for name in public_names(package):
            for signature, summary in entries(package, name):
                if summary is None:
                    member = signature.partition("(")[0] if signature.startswith(".") else ""
                    missing.append(f"{package}.{name}{member}")
    return missing


def render(entry: Entry) -> str:
    """The signature with its summary indented below it. A member is indented below its class."""
    indent = "    " if entry.signature.startswith(".") else ""
    summary = textwrap.wrap(entry.summary or "", WIDTH - len(indent) - 4, break_on_hyphens=False)
    return "\n".join([indent + entry.signature, *(f"{indent}    {line}" for line in summary)])


def is_promised(kind: type, member: str) -> bool:
    if kind.__module__.startswith(("megalm.models", "megalm.runtime.world")):
        return member in ("build", "forward", "empty_memory", "close")  # The others serve the backends.
    if kind.__module__.startswith("megalm.nn") and member == "forward":
        return False  # The class's own docstring describes it.
    hidden = [name for base in kind.__mro__ for name in NOT_PROMISED.get(base.__name__, "").split()]
    return member not in ("extra_repr", "save_best", *hidden)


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
    for package in PACKAGES:
        listing = "\n\n".join(
            render(entry) for name in public_names(package) for entry in entries(package, name)
        )
        parts.append(f"## {package}\n\n```text\n{listing}\n```\n")
    return "\n".join([*parts, "## Commands", "", *commands(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    if missing := undocumented():
        sys.exit("These public names need a docstring:\n" + "\n".join(missing))
